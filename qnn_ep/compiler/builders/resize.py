"""Resize and Upsample.

QNN derives the scale from the shapes and knows few modes. Its op is used where it samples the same
positions; anything else is a gather, or a product with the interpolation weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from qnn_ep.compiler.toolkit import Const, Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.sampling import Axis, interpolation, nearest
from qnn_ep.compiler.toolkit.taps import weighted_taps
from qnn_ep.ir.ops import OpDef
from qnn_ep.ir.tensor import Array

_BILINEAR_FLAGS = {
    "half_pixel": {"half_pixel_centers": True},
    "align_corners": {"align_corners": True},
    "asymmetric": {},
}


@builder("Resize", since=11, limits="constant scales, sizes and roi; integers in nearest mode only")
def resize(
    b: Emitter,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Const | None = None,
    sizes: Const | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    axes: Sequence[int] | None = None,
) -> Tensor:
    require(mode in ("nearest", "linear", "cubic"), f"the mode '{mode}' is not known")
    require(x.size, "an empty tensor cannot be resized")
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    require(not crops or (roi and roi.is_constant), "input 'roi' must be a constant")
    chosen = [b.axis(x, axis) for axis in axes or range(x.rank)]
    region = roi.value if roi and crops else None
    plan = _plan(x, chosen, region, scales, sizes, keep_aspect_ratio_policy)
    shape = [axis.count for axis in plan]
    if not all(shape):
        return b.constant(np.zeros(shape, x.dtype))
    # ONNX Runtime's CPU provider copies in these cases, where ONNX would resample.
    copies = tuple(shape) == x.shape
    for axis in plan:
        moves = copies and axis.scale != 1
        cropped = (copies or axis.scale == 1) and (axis.start, axis.end) != (0, 1)
        require(not (moves or cropped), "resampling to the same size has no agreed result")

    where = [
        axis.coordinates("asymmetric" if axis.scale == 1 else coordinate_transformation_mode)
        for axis in plan
    ]
    if mode == "nearest":
        picks = [nearest(at, axis.size, nearest_mode) for at, axis in zip(where, plan, strict=True)]
        y = _picked(b, x, picks)
    else:
        require(x.is_float, "integers are resized in nearest mode only")
        stretches = [max(1, 1 / axis.scale) if antialias else 1 for axis in plan]
        plain = mode == "linear" and max(stretches) == 1 and not (exclude_outside or crops)
        if plain and (native := _bilinear(b, x, where)):
            return native
        y, cubic_a = x, cubic_coeff_a if mode == "cubic" else None
        for i in _shrinking_first(x, shape):
            taps = interpolation(where[i], x.shape[i], cubic_a, stretches[i], bool(exclude_outside))
            y = weighted_taps(b, y, i, *taps)
    return _extrapolated(b, y, x.shape, where, extrapolation_value) if crops else y


def _plan(
    x: Tensor,
    chosen: Sequence[int],
    roi: Array | None,
    scales: Array | None,
    sizes: Array | None,
    policy: str,
) -> list[Axis]:
    old = np.array([x.shape[axis] for axis in chosen], np.float32)
    if sizes is not None and sizes.size:
        require(sizes.shape == old.shape, "the sizes do not fit the axes")
        counts, factors = sizes, sizes.astype(np.float32) / old
        if policy != "stretch":
            factors[:] = factors.min() if policy == "not_larger" else factors.max()
            counts = np.floor(factors * old + 0.5)
    else:
        require(scales is not None and scales.shape == old.shape, "the scales do not fit the axes")
        factors = np.asarray(scales, np.float32)
        require(factors.min() > 0, "the scales must be positive")
        counts = factors * old
    require(roi is None or roi.size == 2 * len(chosen), "the roi does not fit the axes")
    plan = [Axis(size, size, 1.0) for size in x.shape]
    for i, axis in enumerate(chosen):
        region = (0.0, 1.0) if roi is None else roi.reshape(2, -1)[:, i].tolist()
        plan[axis] = Axis(x.shape[axis], int(counts[i]), float(factors[i]), *region)
    return plan


def _shrinking_first(x: Tensor, shape: Sequence[int]) -> list[int]:
    return sorted(range(x.rank), key=lambda axis: shape[axis] / x.shape[axis])


def _image_axis(x: Tensor, samples: Sequence[Array]) -> int | None:
    """The first of two neighbouring axes of an image, if they are all that is resampled."""
    moved = {i for i, at in enumerate(samples) if not np.array_equal(at, np.arange(x.shape[i]))}
    if x.rank != 4 or not x.is_float or x.is_constant or not moved:
        return None
    return next((first for first in (2, 1) if moved <= {first, first + 1}), None)


def _as_image(
    b: Emitter, op: OpDef, x: Tensor, first: int, samples: Sequence[Array], **flags: bool
) -> Tensor:
    channels = 1 if first == 2 else 3
    shape = x.shape[0], len(samples[first]), len(samples[first + 1]), x.shape[channels]
    y = b.emit(op, b.moveaxis(x, channels, 3), shape=shape, dtype=None, **flags)
    return b.moveaxis(y, 3, channels)


def _picked(b: Emitter, x: Tensor, picks: Sequence[Array]) -> Tensor:
    repeats = all(
        np.array_equal(chosen, np.arange(size).repeat(len(chosen) // size))
        for chosen, size in zip(picks, x.shape, strict=True)
    )
    if repeats and (first := _image_axis(x, picks)):
        return _as_image(b, Op.ResizeNearestNeighbor, x, first, picks, half_pixel_centers=True)
    for axis in _shrinking_first(x, [len(chosen) for chosen in picks]):
        positions = picks[axis][:, None]
        x = weighted_taps(b, x, axis, positions, np.ones(positions.shape))
    return x


def _bilinear(b: Emitter, x: Tensor, where: Sequence[Array]) -> Tensor | None:
    def agrees(mode: str, at: Array, size: int) -> bool:
        theirs = Axis(size, len(at), len(at) / size).coordinates(mode)
        return np.allclose(at.clip(0, size - 1), theirs.clip(0, size - 1), rtol=1e-6, atol=1e-5)

    if first := _image_axis(x, where):
        for mode, flags in _BILINEAR_FLAGS.items():
            if all(agrees(mode, where[i], x.shape[i]) for i in (first, first + 1)):
                return _as_image(b, Op.ResizeBilinear, x, first, where, **flags)
    return None


def _extrapolated(
    b: Emitter, y: Tensor, sizes: Sequence[int], where: Sequence[Array], value: float
) -> Tensor:
    inside = [(at >= 0) & (at <= size - 1) for at, size in zip(where, sizes, strict=True)]
    if all(flags.all() for flags in inside):
        return y
    mask = reduce(np.logical_and.outer, [flags[:1] if flags.all() else flags for flags in inside])
    return b.emit(Op.ElementWiseSelect, b.constant(mask), y, b.scalar(value, like=y))


@builder("Resize", since=10)
@builder("Upsample", since=9, limits="constant scales; integers in nearest mode only")
def upsample(b: Emitter, x: Tensor, scales: Const, *, mode: str = "nearest") -> Tensor:
    if mode != "nearest":
        return resize(
            b, x, None, scales, mode="linear", coordinate_transformation_mode="asymmetric"
        )
    require(x.size, "an empty tensor cannot be resized")
    picks = [
        nearest(axis.coordinates("asymmetric"), axis.size, "ceil" if axis.scale < 1 else "floor")
        for axis in _plan(x, range(x.rank), None, scales, None, "stretch")
    ]
    return _picked(b, x, picks)


@builder("Upsample", since=7)
def upsample_by_attribute(
    b: Emitter, x: Tensor, *, scales: Sequence[float], mode: str = "nearest"
) -> Tensor:
    return upsample(b, x, np.array(scales), mode=mode)
