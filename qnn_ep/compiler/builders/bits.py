"""Bit operations, as integer arithmetic: QNN has none of its own."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.toolkit.positions import gather_at
from qnn_ep.ir.tensor import INT32, Array

_LIMITS = "int32, and integers of 8 and 16 bits"
_SIGN = -(2**31)


def _as_int32(b: Emitter, x: Tensor) -> Tensor:
    """Bit patterns tend to fill their type, so a wider one is not assumed to fit."""
    require(np.can_cast(x.dtype, INT32), f"the bits of {x.dtype} do not fit QNN's int32")
    return b.cast(x, INT32)


def _common_bits(c: Calc, x: Tensor, y: Tensor, width: int) -> Tensor:
    """The lowest `width` bits that are set in both, for a width of at most 30."""
    weights = 1 << np.arange(width)
    set_in = [c.at_least(c.mod(c.b.unsqueeze(v, -1), 2 * weights), weights) for v in (x, y)]
    return c.b.squeeze(c.reduce(Op.ReduceSum, c.where(c.both(*set_in), weights, 0), -1), -1)


@builder("BitwiseAnd", limits=_LIMITS)
def bitwise_and(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    if x.is_constant and y.is_constant:
        return b.constant(x.value & y.value)
    c, pair = Calc(b), (_as_int32(b, x), _as_int32(b, y))
    if x.dtype != INT32:
        return b.cast(_common_bits(c, *pair, 8 * x.dtype.itemsize), x.dtype)
    negative = [c.less(v, 0) for v in pair]
    unsigned = [c.sub(v, c.where(sign, _SIGN, 0)) for v, sign in zip(pair, negative, strict=True)]
    highest = c.where(c.at_least(c.min(*unsigned), 2**30), 2**30, 0)
    return c.add(c.add(_common_bits(c, *pair, 30), highest), c.where(c.both(*negative), _SIGN, 0))


@builder("BitwiseOr", limits=_LIMITS)
def bitwise_or(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    c = Calc(b)
    return c.add(c.sub(x, bitwise_and(b, x, y)), y)


@builder("BitwiseXor", limits=_LIMITS)
def bitwise_xor(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    c, common = Calc(b), bitwise_and(b, x, y)
    return c.add(c.sub(x, common), c.sub(y, common))


@builder("BitwiseNot", limits="not of uint32 or uint64")
def bitwise_not(b: Emitter, x: Tensor) -> Tensor:
    return Calc(b).sub(~np.zeros((), x.dtype), x)


@builder("BitShift", limits=_LIMITS)
def bit_shift(b: Emitter, x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    require(direction in ("LEFT", "RIGHT"), f"there is no direction '{direction}'")
    c, value, count = Calc(b), _as_int32(b, x), _as_int32(b, y)
    # A count that is negative, or too large, shifts every bit out.
    count = c.where(c.less(count, 0), 32, c.min(count, 32))

    def power_of_two(exponents: Array) -> Tensor:
        """`exponents` has an entry for each count. The largest power in int32 is the 30th."""
        return gather_at(b, b.constant(1 << exponents.clip(0, 30), INT32), count)

    counts = np.arange(33)
    if direction == "RIGHT":
        shifted = _floor_divide(c, value, power_of_two(counts))
        return b.cast(_floor_divide(c, shifted, power_of_two(counts - 30)), x.dtype)
    new_sign = power_of_two(31 - counts)
    sign = c.mul(c.mod(_floor_divide(c, value, new_sign), 2), _SIGN)
    shifted = c.add(c.mul(c.mod(value, new_sign), power_of_two(counts)), sign)
    shifted = c.where(c.equal(count, 0), value, c.where(c.equal(count, 32), 0, shifted))
    return b.cast(shifted, x.dtype)


def _floor_divide(c: Calc, x: Tensor, divisor: Tensor) -> Tensor:
    return c.div(c.sub(x, c.mod(x, divisor)), divisor)
