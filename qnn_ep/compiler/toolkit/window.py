"""The arithmetic of sliding windows, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qnn_ep.compiler.registry import require
from qnn_ep.ir.tensor import Array

_AUTO_PADS = ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def span(taps: int, dilation: int) -> int:
    """How many elements a window reaches over."""
    return (taps - 1) * dilation + 1


def split_padding(amount: int, auto_pad: str) -> tuple[int, int]:
    before = amount // 2 if auto_pad == "SAME_UPPER" else amount - amount // 2
    return before, amount - before


def per_axis(values: Sequence[int] | None, rank: int, default: int, name: str) -> tuple[int, ...]:
    require(not values or len(values) == rank, f"'{name}' does not fit the input's rank")
    return tuple(values or [default] * rank)


@dataclass(eq=False)
class Window:
    sizes: tuple[int, ...]  # The input's.
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pad_pairs: tuple[tuple[int, int], ...]
    output: tuple[int, ...]

    @classmethod
    def resolve(
        cls,
        sizes: Sequence[int],
        kernel: Sequence[int],
        strides: Sequence[int] | None,
        dilations: Sequence[int] | None,
        pads: Sequence[int] | None,
        auto_pad: str,
        ceil_mode: int = 0,
    ) -> Window:
        rank = len(sizes)
        require(rank and len(kernel) == rank, "the kernel does not fit the input's rank")
        require(auto_pad in _AUTO_PADS, f"auto_pad '{auto_pad}' is not known")
        strides = per_axis(strides, rank, 1, "strides")
        dilations = per_axis(dilations, rank, 1, "dilations")
        pads = per_axis(None if auto_pad == "VALID" else pads, 2 * rank, 0, "pads")
        require(min(*kernel, *strides, *dilations) > 0, "the window's sizes must be positive")
        require(min(pads) >= 0, "the padding is negative")
        pairs, output = [], []
        for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
            reach, pair = span(kernel[axis], dilations[axis]), (pads[axis], pads[rank + axis])
            if auto_pad.startswith("SAME"):
                pair = split_padding(max(0, (size - 1) // stride * stride + reach - size), auto_pad)
            room = size + sum(pair) - reach
            count = (-(-room // stride) if ceil_mode else room // stride) + 1
            if ceil_mode and (count - 1) * stride >= size + pair[0]:
                count -= 1  # No window starts in the padding at the end.
            require(count > 0, "the window is larger than the padded input")
            pairs.append(pair)
            output.append(count)
        return cls(tuple(sizes), tuple(kernel), strides, dilations, tuple(pairs), tuple(output))

    def with_unit_height(self) -> Window:
        """A 1-D window as a 2-D one. With time as the width, HTP is nine times as fast."""
        return Window(
            (1, *self.sizes),
            (1, *self.kernel),
            (1, *self.strides),
            (1, *self.dilations),
            ((0, 0), *self.pad_pairs),
            (1, *self.output),
        )

    def positions(self, axis: int) -> Array:
        """[output, tap]: the input index that each tap reads. Padding is out of range."""
        starts = np.arange(self.output[axis]) * self.strides[axis] - self.pad_pairs[axis][0]
        return starts[:, None] + np.arange(self.kernel[axis]) * self.dilations[axis]

    def inside(self, axis: int) -> Array:
        """[output, tap]: whether the tap reads the input, rather than padding."""
        positions = self.positions(axis)
        return np.asarray((positions >= 0) & (positions < self.sizes[axis]))

    def reached_pads(self) -> tuple[tuple[int, int], ...]:
        """The padding that the windows touch. In ceil mode that may be more than was asked for."""
        return tuple(
            (before, max(0, int(self.positions(axis)[-1, -1]) + 1 - self.sizes[axis]))
            for axis, (before, _) in enumerate(self.pad_pairs)
        )
