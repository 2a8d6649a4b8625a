"""Reductions, and running sums and products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import log, prod
from typing import TypeAlias

import numpy as np

from qnn_ep.compiler.builders.elementwise import widened
from qnn_ep.compiler.toolkit import Const, Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.ir.tensor import HALF_MAX, HALF_MIN_NORMAL

# Reduces the axes to size 1. The input is not empty.
Reduction: TypeAlias = Callable[[Calc, Tensor, tuple[int, ...]], Tensor]


def reduction(
    name: str, *, of_nothing: float | None, floats_only: bool = False
) -> Callable[[Reduction], Reduction]:
    """Register a Reduce operator, for opsets with the axes as an attribute or as an input."""

    def register(function: Reduction) -> Reduction:
        @builder(name, limits="floats" if floats_only else "")
        def build(
            b: Emitter,
            x: Tensor,
            axes_input: Const | None = None,
            *,
            axes: Sequence[int] = (),
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            require(x.is_float or not floats_only, "only float input is supported")
            chosen = b.axes(x, axes if axes_input is None else axes_input)
            if not chosen and not noop_with_empty_axes:
                chosen = tuple(range(x.rank))
            kept = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
            shape = kept if keepdims else [n for axis, n in enumerate(kept) if axis not in chosen]
            if not x.size:
                return _of_empty(b, x, shape, of_nothing)
            return b.reshape(b.cast(function(Calc(b), widened(b, x), chosen), x.dtype), shape)

        return function

    return register


def _of_empty(b: Emitter, x: Tensor, shape: Sequence[int], value: float | None) -> Tensor:
    require(value is not None or 0 in shape, "the mean of no elements is not defined")
    if value is None or x.is_float or np.isfinite(value):
        return b.full(shape, value or 0, x.dtype)
    if x.dtype == bool:
        return b.full(shape, value > 0, bool)
    return b.full(shape, np.iinfo(x.dtype).max if value > 0 else np.iinfo(x.dtype).min, x.dtype)


@reduction("ReduceSum", of_nothing=0)
def total(c: Calc, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return c.reduce(Op.ReduceSum, x, *axes)


@reduction("ReduceMax", of_nothing=-np.inf)
def largest(c: Calc, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return c.reduce(Op.ReduceMax, x, *axes)


@reduction("ReduceMin", of_nothing=np.inf)
def smallest(c: Calc, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return c.reduce(Op.ReduceMin, x, *axes)


@reduction("ReduceProd", of_nothing=1)
def product(c: Calc, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return c.reduce(Op.ReduceProd, x, *axes)


@reduction("ReduceMean", of_nothing=None)
def mean(c: Calc, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if x.is_float:
        return c.reduce(Op.ReduceMean, x, *axes)
    return c.div(total(c, x, axes), prod(x.shape[axis] for axis in axes))


@reduction("ReduceL1", of_nothing=0)
def l1_norm(c: Calc, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return total(c, c.abs(x), axes)


@reduction("ReduceSumSquare", of_nothing=0)
def sum_of_squares(c: Calc, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return total(c, c.mul(x, x), axes)


@reduction("ReduceL2", of_nothing=0, floats_only=True)
def l2_norm(c: Calc, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if not c.b.target.is_htp or x.is_constant:
        return c.sqrt(sum_of_squares(c, x, axes))
    # Squares leave half precision's range long before the norm does.
    scale = c.clip(largest(c, c.abs(x), axes), HALF_MIN_NORMAL, 8192)
    count = prod(x.shape[axis] for axis in axes)
    if count > 4096:
        scale = c.min(c.mul(scale, (count / 4096) ** 0.5), 8192)
    return c.mul(c.sqrt(sum_of_squares(c, c.bounded_div(x, scale), axes)), scale)


@reduction("ReduceLogSum", of_nothing=-np.inf, floats_only=True)
def log_of_sum(c: Calc, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return c.log(total(c, x, axes))


@reduction("ReduceLogSumExp", of_nothing=-np.inf, floats_only=True)
def log_sum_exp(c: Calc, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    bound = float(np.finfo(np.float32).max)
    peak = c.clip(largest(c, x, axes), -bound, bound)  # Infinity minus itself would be NaN.
    terms, count = c.exp(c.sub(x, peak)), prod(x.shape[axis] for axis in axes)
    if count <= HALF_MAX / 2:
        return c.add(log_of_sum(c, terms, axes), peak)
    shrink = 2.0 ** (15 - count.bit_length())  # Keeps the sum within half precision.
    return c.add(c.sub(log_of_sum(c, c.mul(terms, shrink), axes), log(shrink)), peak)


def _running(
    b: Emitter, x: Tensor, axis: int, exclusive: int, reverse: int, *, multiply: bool
) -> Tensor:
    """HTP's own exclusive and reverse sums do not finalize on floats, and round integers."""
    c, axis = Calc(b), b.axis(x, axis)
    if not x.size:
        return x
    x = c.reverse(x, axis) if reverse else x
    x = c.shift(x, axis, 1, int(multiply)) if exclusive else x
    if multiply:
        x = c.scan(Op.ElementWiseMultiply, x, axis, 1)
    elif x.shape[axis] > 1:
        x = b.emit(Op.CumulativeSum, x, axis=axis, exclusive=False, reverse=False)
    return c.reverse(x, axis) if reverse else x


@builder("CumSum")
def cumsum(b: Emitter, x: Tensor, axis: Const, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(b, x, axis.item(), exclusive, reverse, multiply=False)


@builder("CumProd")
def cumprod(b: Emitter, x: Tensor, axis: Const, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(b, x, axis.item(), exclusive, reverse, multiply=True)
