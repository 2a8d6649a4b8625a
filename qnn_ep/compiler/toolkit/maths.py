"""Float arithmetic that the decompositions of several operators share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from math import prod

from numpy.typing import ArrayLike

from qnn_ep.compiler.emitter import Emitter
from qnn_ep.compiler.registry import require
from qnn_ep.ir.ops import Op, OpDef
from qnn_ep.ir.tensor import HALF_MIN_NORMAL, Tensor


def require_float(x: Tensor) -> None:
    require(x.is_float, f"only float operands are supported, not {x.dtype}")


def _operand(b: Emitter, value: Tensor | ArrayLike, like: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else b.constant(value, like.dtype)


def _is_number(value: object, number: float) -> bool:
    return isinstance(value, int | float) and value == number


def add(b: Emitter, x: Tensor, y: Tensor | ArrayLike | None) -> Tensor:
    """An absent term, or the number 0, adds no node."""
    if y is None or _is_number(y, 0):
        return x
    return b.emit(Op.ElementWiseAdd, x, _operand(b, y, x))


def subtract(b: Emitter, x: Tensor, y: Tensor | ArrayLike) -> Tensor:
    return b.emit(Op.ElementWiseSubtract, x, _operand(b, y, x))


def multiply(b: Emitter, x: Tensor, y: Tensor | ArrayLike | None) -> Tensor:
    """An absent factor, or the number 1, adds no node."""
    if y is None or _is_number(y, 1):
        return x
    return b.emit(Op.ElementWiseMultiply, x, _operand(b, y, x))


def divide(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    return b.emit(Op.ElementWiseDivide, x, y)


def total(b: Emitter, terms: Iterable[Tensor]) -> Tensor:
    return reduce(lambda x, y: add(b, x, y), terms)


def at_least(b: Emitter, x: Tensor, floor: float) -> Tensor:
    return b.emit(Op.ElementWiseMaximum, x, b.scalar(floor, like=x))


def power(b: Emitter, x: Tensor, exponent: float) -> Tensor:
    """For `x` that is not negative."""
    if exponent == 1:
        return x
    if exponent == 2:
        return multiply(b, x, x)
    if exponent == 0.5:
        return b.emit(Op.ElementWiseSquareRoot, x)
    return b.emit(Op.ElementWisePower, x, b.scalar(exponent, like=x))


def reduced(b: Emitter, op: OpDef, x: Tensor, axes: Sequence[int]) -> Tensor:
    """The reduced axes are kept, with size 1."""
    wanted = sorted(axis for axis in {b.axis(x, a) for a in axes} if x.shape[axis] != 1)
    if not wanted:
        return x
    shape = [1 if axis in wanted else size for axis, size in enumerate(x.shape)]
    return b.emit(op, x, shape=shape, axes=wanted, keep_dims=True)


def around(b: Emitter, x: Tensor, axis: int) -> Tensor:
    """`x` as [everything before the axis, the axis, everything after it]."""
    return b.reshape(x, (prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :])))


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def lp_norm(b: Emitter, x: Tensor, axis: int, p: float) -> Tensor:
    """The powers are taken of fractions of the largest element, so that they cannot overflow."""
    sizes = b.emit(Op.ElementWiseAbs, x)
    if p == 1:
        return reduced(b, Op.ReduceSum, sizes, [axis])
    peak = at_least(b, reduced(b, Op.ReduceMax, sizes, [axis]), HALF_MIN_NORMAL)
    powers = power(b, divide(b, sizes, peak), p)
    return multiply(b, power(b, reduced(b, Op.ReduceSum, powers, [axis]), 1 / p), peak)


def padded(b: Emitter, x: Tensor, pairs: Sequence[Sequence[int]], value: float = 0) -> Tensor:
    """`pairs` gives the padding before and after each axis. A negative amount crops."""
    kept = [
        range(size)[max(0, -before) : max(0, size + min(0, after))]
        for size, (before, after) in zip(x.shape, pairs, strict=True)
    ]
    shape = [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]
    x = b.select_ranges(x, kept)
    if not x.size:
        return b.full(shape, value, x.dtype)
    amounts = [[max(0, amount) for amount in pair] for pair in pairs]
    if not any(map(any, amounts)):
        return x
    return b.emit(Op.Pad, x, shape=shape, scheme=0, pad_amount=amounts, pad_constant_value=value)


def padded_on(
    b: Emitter, x: Tensor, axis: int, before: int, after: int, value: float = 0
) -> Tensor:
    pairs = [(0, 0)] * x.rank
    pairs[axis] = before, after
    return padded(b, x, pairs, value)
