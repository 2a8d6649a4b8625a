"""Interpolating an image at positions that may be known only at run time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import TypeAlias

import numpy as np

from qnn_ep.compiler.emitter import Emitter
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.toolkit.maths import add, multiply, subtract, total
from qnn_ep.ir.ops import Op
from qnn_ep.ir.tensor import INT32, Tensor

MAX_SIDE = 1024  # Half precision holds whole positions, and their reflections, up to here.
Tap: TypeAlias = tuple[Tensor, Tensor | None]  # A whole position, as a float, and its weight.


def taps_at(b: Emitter, position: Tensor, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(b.onnx.Round(position), None)]
    floor = b.onnx.Floor(position)
    ahead = subtract(b, position, floor)
    behind = subtract(b, b.scalar(1, like=ahead), ahead)
    if mode == "linear":
        return [(floor, behind), (add(b, floor, 1), ahead)]

    def near(t: Tensor) -> Tensor:
        return add(b, multiply(b, multiply(b, t, t), add(b, multiply(b, t, 1.25), -2.25)), 1)

    def far(t: Tensor, rest: Tensor) -> Tensor:
        return multiply(b, multiply(b, multiply(b, rest, rest), t), -0.75)

    weights = far(ahead, behind), near(ahead), near(behind), far(behind, ahead)
    return [(add(b, floor, step), weight) for step, weight in enumerate(weights, -1)]


def moved_inside(b: Emitter, tap: Tap, size: int, padding: str, aligned: bool = False) -> Tap:
    """The same tap, moved into the image."""
    position, weight = tap
    period = 2 * (size - aligned)
    if padding == "reflection" and period:
        turns = b.onnx.Floor(multiply(b, add(b, position, 0.5), 1 / period))
        phase = subtract(b, position, multiply(b, turns, period))
        mirrored = subtract(b, b.scalar(period - 1 + aligned, like=phase), phase)
        position = b.emit(Op.ElementWiseMinimum, phase, mirrored)
    clipped = Calc(b).clip(position, 0, size - 1)
    if padding == "zeros":
        unmoved = b.cast(b.emit(Op.ElementWiseEqual, clipped, position), position.dtype)
        weight = multiply(b, unmoved, weight)
    return clipped, weight


def sampled(
    b: Emitter, images: Tensor, taps: Sequence[Sequence[Tap]], which: Tensor | None = None
) -> Tensor:
    """From [batch, channels, ...], and taps of [batch, points] for each axis, to channels last.

    `which` gives the image that each point lies in, where that is not its row's.
    """
    batch, channels, *sizes = images.shape
    rows = b.reshape(b.moveaxis(images, 1, -1), (-1, channels))
    first = multiply(b, b.cast(which or b.constant(np.arange(batch)[:, None]), INT32), prod(sizes))
    steps = [
        [(multiply(b, b.cast(at, INT32), prod(sizes[axis + 1 :])), weight) for at, weight in own]
        for axis, own in enumerate(taps)
    ]

    def corner(choice: Sequence[Tap]) -> Tensor:
        index = total(b, [*(offset for offset, _ in choice), first])
        values = b.emit(Op.Gather, rows, index, shape=(*index.shape, channels), axis=0)
        weights = [weight for _, weight in choice if weight]
        if not weights:
            return values
        weight = b.cast(reduce(partial(multiply, b), weights), images.dtype)
        return multiply(b, values, b.unsqueeze(weight, -1))

    return total(b, map(corner, itertools.product(*steps)))
