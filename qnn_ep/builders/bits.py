"""Bit operations, as integer arithmetic: QNN has none of its own."""

from __future__ import annotations

import numpy as np

from qnn_ep.lowering import Emitter, Op, Tensor, builder, require
from qnn_ep.lowering.calc import Calc
from qnn_ep.qnn.tensor import INT32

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


@builder("BitShift", limits="integers of 8 and 16 bits")
def bit_shift(b: Emitter, x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    require(direction in ("LEFT", "RIGHT"), f"there is no direction '{direction}'")
    require(x.dtype.itemsize < 4, f"the shifted bits of {x.dtype} may not fit QNN's int32")
    c, width, value, count = Calc(b), 8 * x.dtype.itemsize, b.cast(x, INT32), b.cast(y, INT32)
    # A count that is negative, or too large, shifts every bit out.
    count = c.where(c.less(count, 0), width, c.min(count, width))
    powers = 1 << np.arange(width + 1, dtype=INT32)
    if direction == "LEFT":
        return b.cast(c.mul(value, b.onnx.Gather(b.constant(powers % 2**width), count)), x.dtype)
    divisor = b.onnx.Gather(b.constant(powers), count)
    return b.cast(c.div(c.sub(value, c.mod(value, divisor)), divisor), x.dtype)
