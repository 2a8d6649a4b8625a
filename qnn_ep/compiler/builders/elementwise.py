"""Arithmetic, element by element.

Integers of 8 and 16 bits are computed in int32 and cast back, which wraps them around.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from qnn_ep.compiler.emitter import broadcast_shape
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.ir.ops import OpDef
from qnn_ep.ir.tensor import INT32

ONE_TO_ONE = {
    "Ceil": Op.ElementWiseCeil,
    "Exp": Op.ElementWiseExp,
    "Floor": Op.ElementWiseFloor,
    "Log": Op.ElementWiseLog,
    "Round": Op.ElementWiseRound,
    "Sign": Op.ElementWiseSign,
    "Sqrt": Op.ElementWiseSquareRoot,
}
WRAPPING = {
    "Abs": Op.ElementWiseAbs,
    "Add": Op.ElementWiseAdd,
    "Div": Op.ElementWiseDivide,
    "Neg": Op.ElementWiseNeg,
    "Sub": Op.ElementWiseSubtract,
}
_INT32 = np.iinfo(INT32)


def widened(b: Emitter, x: Tensor) -> Tensor:
    return b.cast(x, INT32) if x.dtype.kind in "iub" and x.dtype.itemsize < 4 else x


def one_to_one(op: OpDef) -> Callable[..., Tensor]:
    return lambda b, *inputs: b.emit(op, *inputs)


def _wrapping(op: OpDef) -> Callable[..., Tensor]:
    return lambda b, *xs: b.cast(b.emit(op, *(widened(b, x) for x in xs)), xs[0].dtype)


for _name, _op in ONE_TO_ONE.items():
    builder(_name)(one_to_one(_op))
for _name, _op in WRAPPING.items():
    builder(_name)(_wrapping(_op))


@builder("Mul")
def multiply(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    c = Calc(b)
    if x.dtype == np.uint16:  # The product may pass 2**31, but as int16 it has the same low bits.
        return b.cast(multiply(b, b.cast(x, np.int16), b.cast(y, np.int16)), x.dtype)
    return b.cast(c.mul(widened(b, x), widened(b, y)), x.dtype)


@builder("Reciprocal")
def reciprocal(b: Emitter, x: Tensor) -> Tensor:
    return Calc(b).div(1, x)


@builder("Sum")
def sum_(b: Emitter, *terms: Tensor) -> Tensor:
    return reduce(Calc(b).add, terms)


@builder("Mean")
def mean(b: Emitter, *terms: Tensor) -> Tensor:
    return Calc(b).scaled(sum_(b, *terms), 1 / len(terms))


@builder("Max")
def maximum(b: Emitter, *operands: Tensor) -> Tensor:
    return reduce(Calc(b).max, _without_open_bounds(b, operands, np.maximum, _INT32.min))


@builder("Min")
def minimum(b: Emitter, *operands: Tensor) -> Tensor:
    return reduce(Calc(b).min, _without_open_bounds(b, operands, np.minimum, _INT32.max))


def _without_open_bounds(
    b: Emitter, operands: tuple[Tensor, ...], clamp: np.ufunc, limit: int
) -> list[Tensor]:
    """A 64-bit bound that no run-time value can reach acts just as the 32-bit limit does."""
    if operands[0].dtype != np.int64 or all(x.is_constant for x in operands):
        return list(operands)
    return [b.constant(clamp(x.value, limit)) if x.is_constant else x for x in operands]


@builder("Clip", since=11)
def clip(b: Emitter, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    low, high = low and b.reshape(low, ()), high and b.reshape(high, ())
    if x.is_float and low and high and low.is_constant and high.is_constant:
        largest = float(np.finfo(np.float32).max)
        bottom, top = max(low.value.item(), -largest), min(high.value.item(), largest)
        if bottom < top:
            return Calc(b).clip(x, bottom, top)
    x = maximum(b, x, low) if low else x
    return minimum(b, x, high) if high else x


@builder("Clip")
def clip_by_attribute(
    b: Emitter, x: Tensor, *, min: float = -np.inf, max: float = np.inf
) -> Tensor:
    with np.errstate(over="ignore"):
        return clip(b, x, b.scalar(min, like=x), b.scalar(max, like=x))


@builder("Pow", limits="an integer base needs a whole exponent")
def power(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    c = Calc(b)
    if x.is_constant and y.is_constant:
        return c.apply(Op.ElementWisePower, x, y)
    known = y.value.item() if y.is_constant and y.size == 1 else np.nan
    if known in (0, 1, 2) or (not x.is_float and known in range(32)):
        return b.broadcast_to(_whole_power(b, x, int(known)), broadcast_shape(x, y))
    if not x.is_float:
        whole = not y.is_float or (y.is_constant and (y.value % 1 == 0).all())
        require(whole, "an integer to a fractional power would be rounded twice")
        return b.cast(_integer_power(c, b.cast(x, INT32), b.cast(y, INT32)), x.dtype)
    if known == 0.5:
        return b.reshape(c.sqrt(x), broadcast_shape(x, y))
    return c.apply(Op.ElementWisePower, x, b.cast(y, x.dtype))


def _whole_power(b: Emitter, x: Tensor, exponent: int) -> Tensor:
    if exponent < 2:
        return x if exponent else b.full(x.shape, 1, x.dtype)
    root = _whole_power(b, x, exponent // 2)
    square = multiply(b, root, root)
    return multiply(b, square, x) if exponent % 2 else square


def _integer_power(c: Calc, base: Tensor, exponent: Tensor) -> Tensor:
    """By squaring. Only 0, 1 and -1 have a power past the 31st, and there only parity counts."""
    base = c.where(c.less(exponent, 0), c.where(c.equal(c.abs(base), 1), base, 0), base)
    count = c.abs(exponent)
    count = c.min(count, c.add(c.mod(count, 2), 30))
    factors = []
    for bit in (1, 2, 4, 8, 16):
        factors.append(c.where(c.at_least(c.mod(count, 2 * bit), bit), base, 1))
        base = c.mul(base, base)
    return reduce(c.mul, factors)


@builder(
    "Mod", limits="on HTP a float remainder is as precise as the dividend is in half precision"
)
def modulo(b: Emitter, x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    c = Calc(b)
    if not x.is_float:
        return c.sub(x, c.mul(c.div(x, y), y)) if fmod else c.mod(x, y)
    size = _remainder(c, c.abs(x), c.abs(y))
    rest = c.where(c.less(x, 0), c.neg(size), size)
    if fmod:
        return rest
    return c.where(c.less(c.mul(c.sign(rest), c.sign(y)), 0), c.add(rest, y), rest)


def _remainder(c: Calc, x: Tensor, y: Tensor) -> Tensor:
    """Of operands that are not negative."""
    if not c.b.target.is_htp or (x.is_constant and y.is_constant):
        return c.apply(Op.ElementWiseFmod, x, y)
    rest = x
    for _ in range(2):  # The second round takes up the error of a large quotient.
        rest = c.sub(rest, c.mul(c.round(c.div(rest, y)), y))
    return c.where(c.less(x, y), x, c.where(c.less(rest, 0), c.add(rest, y), rest))
