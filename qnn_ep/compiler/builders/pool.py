"""Pooling. What QNN's 2-D pools cannot do is done one axis after another."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.maths import (
    at_least,
    divide,
    lp_norm,
    multiply,
    power,
    reduced,
    require_float,
    resized,
    total,
)
from qnn_ep.compiler.toolkit.taps import gather_taps, weighted_taps
from qnn_ep.compiler.toolkit.window import Window
from qnn_ep.ir.ops import OpDef
from qnn_ep.ir.tensor import FLOAT32, HALF_MIN_NORMAL, Array

_AMBIGUOUS_PADDING = "SAME padding with a dilation, or with windows that stop short of the end"
_FEW_TAPS = 8  # Up to here, a few nodes for each tap keep the graph small.


def _window(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    **unknown: Any,
) -> Window:
    require(not unknown, f"attribute '{min(unknown, default='')}' is not supported")
    win = Window.resolve(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    for axis, size in enumerate(win.sizes):
        require(win.inside(axis).any(axis=1).all(), "a window holds nothing but padding")
        if auto_pad.startswith("SAME"):
            # Here ONNX Runtime's CPU provider departs from ONNX, so no answer is safe.
            skipped = size - 1 - win.positions(axis)[-1, -1]
            require(win.dilations[axis] == 1 and skipped <= 0, _AMBIGUOUS_PADDING)
    return win


def _pool(b: Emitter, op: OpDef, x: Tensor, win: Window, **params: Any) -> Tensor:
    """An undilated pool of any rank, as 2-D ones. Maximum and mean both separate by axis."""
    shape = *x.shape[:2], *win.output
    if x.rank == 3:
        return b.reshape(_pool(b, op, b.unsqueeze(x, 2), win.with_unit_height(), **params), shape)
    y, pads = b.moveaxis(x, 1, -1), win.reached_pads()

    def pooled(image: Tensor, axes: Sequence[int | None]) -> Tensor:
        def of(values: Sequence[Any], *defaults: Any) -> list[Any]:
            return [d if a is None else values[a] for a, d in zip(axes, defaults, strict=True)]

        sizes = of(win.output, *image.shape[1:3])
        if of(win.kernel, 1, 1) == [1, 1]:
            steps = 1, *of(win.strides, 1, 1), 1
            ranges = [range(0, n, step) for n, step in zip(image.shape, steps, strict=True)]
            return b.select_ranges(image, ranges)
        return b.emit(
            op,
            image,
            shape=(image.shape[0], *sizes, image.shape[3]),
            filter_size=of(win.kernel, 1, 1),
            stride=of(win.strides, 1, 1),
            pad_amount=of(pads, (0, 0), (0, 0)),
            **params,
        )

    last = len(win.sizes) - 1
    y = pooled(b.reshape(y, (prod(y.shape[:-3]), *y.shape[-3:])), (last - 1, last))
    for axis in reversed(range(last - 1)):
        sizes = x.shape[0] * prod(win.sizes[:axis]), win.sizes[axis], prod(win.output[axis + 1 :])
        y = pooled(b.reshape(y, (*sizes, x.shape[1])), (axis, None))
    return b.moveaxis(b.reshape(y, (x.shape[0], *win.output, x.shape[1])), -1, 1)


def _is_dilated(win: Window) -> bool:
    return any(k > 1 and d > 1 for k, d in zip(win.kernel, win.dilations, strict=True))


@builder("MaxPool", limits="no Indices output")
def max_pool(b: Emitter, x: Tensor, *, storage_order: int = 0, **attributes: Any) -> Tensor:
    require(not b.wants(1), "the Indices output is not supported")
    if not x.is_float:  # Half precision holds every 8-bit integer.
        return b.cast(max_pool(b, b.cast(x, FLOAT32), **attributes), x.dtype)
    win = _window(x, **attributes)
    if not _is_dilated(win):
        return _pool(b, Op.PoolMax2d, x, win)
    for axis, count in enumerate(win.output):
        positions, inside = win.positions(axis), win.inside(axis)
        # A tap in the padding reads one of its window's other elements instead.
        stand_ins = np.where(inside, positions, 0).max(axis=1, keepdims=True)
        taps = gather_taps(b, x, 2 + axis, np.where(inside, positions, stand_ins))
        x = b.reshape(reduced(b, Op.ReduceMax, taps, [2]), resized(x.shape, 2 + axis, count))
    return x


@builder("AveragePool")
def average_pool(b: Emitter, x: Tensor, *, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    require_float(x)
    win = _window(x, **attributes)
    axes = range(len(win.sizes))

    def divisors(axis: int) -> Array:
        """What ceil mode adds beyond the padding is never counted."""
        end = win.sizes[axis] + win.pad_pairs[axis][1]
        counted = win.positions(axis) < end if count_include_pad else win.inside(axis)
        return np.asarray(counted.sum(axis=1))

    if _is_dilated(win):
        for axis in axes:
            weights = win.inside(axis) / divisors(axis)[:, None]
            x = weighted_taps(b, x, 2 + axis, win.positions(axis), weights)
        return x
    counts_padding = bool(count_include_pad) and any(map(any, win.pad_pairs))
    y = _pool(b, Op.PoolAvg2d, x, win, count_pad_for_edges=counts_padding)
    if not counts_padding:
        return y
    correction = reduce(np.multiply.outer, [win.kernel[axis] / divisors(axis) for axis in axes])
    return y if np.all(correction == 1) else multiply(b, y, correction)


@builder("LpPool", since=2)
def lp_pool(b: Emitter, x: Tensor, *, p: int = 2, **attributes: Any) -> Tensor:
    require_float(x)
    require(p > 0, "p must be positive")
    win = _window(x, **attributes)
    for axis, count in enumerate(win.output):
        if win.kernel[axis] <= _FEW_TAPS:
            x = _lp_of_few_taps(b, x, win, axis, p)
            continue
        taps = gather_taps(b, x, 2 + axis, win.positions(axis).clip(0, win.sizes[axis] - 1))
        if not (inside := win.inside(axis)).all():
            taps = multiply(b, taps, inside[..., None])
        x = b.reshape(lp_norm(b, taps, 2, p), resized(x.shape, 2 + axis, count))
    return x


def _lp_of_few_taps(b: Emitter, x: Tensor, win: Window, axis: int, p: int) -> Tensor:
    """As `lp_norm`, with one tensor for each tap. HTP is very slow to reduce a short axis."""
    sizes, taps = b.emit(Op.ElementWiseAbs, b.reshape(x, (-1, *x.shape[2:]))), []
    for at, inside in zip(win.positions(axis).T, win.inside(axis).T, strict=True):
        tap = b.take(sizes, at.clip(0, win.sizes[axis] - 1), 1 + axis)
        mask = inside.reshape(resized([1] * tap.rank, 1 + axis, -1))
        taps.append(tap if inside.all() else multiply(b, tap, mask))
    peak = at_least(b, reduce(partial(b.emit, Op.ElementWiseMaximum), taps), HALF_MIN_NORMAL)
    summed = total(b, (power(b, divide(b, tap, peak), p) for tap in taps))
    y = multiply(b, power(b, summed, 1 / p), peak)
    return b.reshape(y, resized(x.shape, 2 + axis, win.output[axis]))


def _globally(b: Emitter, op: OpDef, x: Tensor) -> Tensor:
    require_float(x)
    require(x.rank > 2, "the input has no spatial axis")
    image = b.reshape(x, (*x.shape[:2], prod(x.shape[2:-1]), x.shape[-1]))
    # With one window the stride means nothing, yet it picks the kernel: an image is up to 13 times
    # faster with the window's size, and a single row 1,000 times slower.
    sides = image.shape[2:]
    win = Window.resolve(sides, sides, sides if min(sides) > 1 else None, None, None, "VALID")
    return b.reshape(_pool(b, op, image, win), x.shape[:2] + (1,) * (x.rank - 2))


@builder("GlobalAveragePool")
def global_average_pool(b: Emitter, x: Tensor) -> Tensor:
    return _globally(b, Op.PoolAvg2d, x)


@builder("GlobalMaxPool")
def global_max_pool(b: Emitter, x: Tensor) -> Tensor:
    return _globally(b, Op.PoolMax2d, x)


@builder("GlobalLpPool", since=2)
def global_lp_pool(b: Emitter, x: Tensor, *, p: int = 2) -> Tensor:
    require_float(x)
    require(p > 0, "p must be positive")
    y = lp_norm(b, b.reshape(x, (*x.shape[:2], prod(x.shape[2:]))), 2, p)
    return b.reshape(y, x.shape[:2] + (1,) * (x.rank - 2))
