"""Where Resize samples an axis, and with what weights.

Coordinates are float32, as in ONNX Runtime, so that nearest-neighbour ties fall the same way.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import numpy as np

from qnn_ep.errors import Unsupported
from qnn_ep.ir.tensor import Array

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(eq=False)
class Axis:
    size: int
    count: int  # The output's size.
    scale: float  # Need not be count / size.
    start: float = 0.0
    end: float = 1.0

    def coordinates(self, mode: str) -> Array:
        """For each output index, its position in the input."""
        f = np.float32
        index, scale, last = np.arange(self.count, dtype=f), f(self.scale), f(self.size - 1)
        centres, steps = (index + f(0.5)) / scale, f(max(1, self.count - 1))
        start, end = f(self.start), f(self.end)
        match mode:
            case "asymmetric":
                return index / scale
            case "align_corners":
                return index * last / steps
            case "pytorch_half_pixel" if self.count == 1:
                return index
            case "half_pixel" | "pytorch_half_pixel":
                return centres - f(0.5)
            case "half_pixel_symmetric":
                offset = f(self.size / 2) * (1 - f(self.count) / (scale * f(self.size)))
                return np.asarray(offset + (index.astype(float) + 0.5) / scale - 0.5, f)
            case "tf_half_pixel_for_nn":
                return centres
            case "tf_crop_and_resize" if self.count == 1:
                return index + f(0.5) * (start + end) * last
            case "tf_crop_and_resize":
                return start * last + index * (end - start) * last / steps
        raise Unsupported(f"the coordinate transformation '{mode}' is not known")


def nearest(coordinates: Array, size: int, rounding: str) -> Array:
    if rounding not in _ROUNDINGS:
        raise Unsupported(f"the nearest mode '{rounding}' is not known")
    return _ROUNDINGS[rounding](coordinates.astype(float)).clip(0, size - 1).astype(np.int64)


def cubic_kernel(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def interpolation(
    coordinates: Array, size: int, cubic_a: float | None, stretch: float, exclude_outside: bool
) -> tuple[Array, Array]:
    """Positions and weights, each [output, tap]. Linear without `cubic_a`.

    `stretch` widens the kernel, for antialiasing.
    """
    reach = ceil((1 if cubic_a is None else 2) * stretch)
    positions = np.floor(coordinates).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(positions - coordinates.astype(float)[:, None]) / stretch
    weights = np.maximum(0, 1 - distance) if cubic_a is None else cubic_kernel(distance, cubic_a)
    if exclude_outside:
        weights = weights * ((positions >= 0) & (positions < size))
    sums = weights.sum(axis=1, keepdims=True)
    return positions, weights / np.where(sums == 0, 1, sums)
