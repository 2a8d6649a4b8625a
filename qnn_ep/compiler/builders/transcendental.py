"""Erf, and the trigonometric and hyperbolic functions.

The formulas avoid overflow and cancellation, since they must hold in half precision.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from qnn_ep.compiler.builders.elementwise import one_to_one
from qnn_ep.compiler.toolkit import Const, Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.calc import Calc, fit
from qnn_ep.ir.source import FUSED
from qnn_ep.ir.tensor import INT32

_ERF_IS_ONE = 4.0  # From here on, to within float32's rounding.
# Below this, a series is more precise than the logarithm of a number near 1.
_SMALL = 0.25

builder("Atan")(one_to_one(Op.ElementWiseAtan))
builder("Cos")(one_to_one(Op.ElementWiseCos))
builder("Sin")(one_to_one(Op.ElementWiseSin))


def _erf_slope(square: float) -> float:
    return math.atanh(math.erf(math.sqrt(square))) / math.sqrt(square)


def _erf_sensitivity(square: float) -> float:
    return 1 - math.erf(math.sqrt(square)) ** 2


@builder("Erf", limits="floats")
def erf(b: Emitter, x: Tensor) -> Tensor:
    """tanh(x * p(x * x)), for a fitted polynomial p."""
    c = Calc(b)
    x = c.clip(x, -_ERF_IS_ONE, _ERF_IS_ONE)
    slope = fit(_erf_slope, _ERF_IS_ONE**2, 2 if b.target.is_htp else 5, _erf_sensitivity)
    return c.tanh(c.mul(x, c.polynomial(c.mul(x, x), slope)))


def _tan_slope(square: float) -> float:
    return math.tan(math.sqrt(square)) / math.sqrt(square)


@builder("Tan")
def tan(b: Emitter, x: Tensor) -> Tensor:
    c = Calc(b)
    if not b.target.is_htp or x.is_constant:
        return c.div(b.emit(Op.ElementWiseSin, x), b.emit(Op.ElementWiseCos, x))
    # HTP's cosine is too coarse near zero to divide by.
    angle, quarters = c.without_periods(x, math.pi / 2)
    near = c.mul(angle, c.polynomial(c.mul(angle, angle), fit(_tan_slope, 0.8, 3)))
    halves = c.mul(quarters, 0.5)
    return c.where(c.equal(halves, c.floor(halves)), near, c.div(-1, near))


@builder("Asin")
def asin(b: Emitter, x: Tensor) -> Tensor:
    c = Calc(b)
    cosine = c.sqrt(c.mul(c.sub(1, x), c.add(1, x)))
    angle = c.mul(b.emit(Op.ElementWiseAtan, c.bounded_div(x, c.add(cosine, 1))), 2)
    return _series_where_small(c, x, (1, 1 / 6, 3 / 40, 5 / 112), angle)


@builder("Acos")
def acos(b: Emitter, x: Tensor) -> Tensor:
    c = Calc(b)
    size = c.abs(x)
    half = b.emit(Op.ElementWiseAtan, c.sqrt(c.bounded_div(c.sub(1, size), c.add(1, size))))
    acute = c.mul(half, 2)
    return c.where(c.less(x, 0), c.sub(math.pi, acute), acute)


@builder("Cosh")
def cosh(b: Emitter, x: Tensor) -> Tensor:
    c = Calc(b)
    return c.add(c.mul(c.exp(x), 0.5), c.mul(c.exp(c.neg(x)), 0.5))


@builder("Sinh")
def sinh(b: Emitter, x: Tensor) -> Tensor:
    c = Calc(b)
    return c.mul(c.tanh(x), cosh(b, x))


@builder("Asinh")
def asinh(b: Emitter, x: Tensor) -> Tensor:
    """log(|x| + sqrt(x * x + 1)), with max(|x|, 1) taken out of the sum."""
    c = Calc(b)
    size = c.abs(x)
    scale, part = c.max(size, 1), c.min(size, 1)
    ratio = c.bounded_div(part, c.min(scale, 4096))
    result = c.add(c.log(scale), c.log(c.add(part, c.sqrt(c.add(c.mul(ratio, ratio), 1)))))
    return _series_where_small(c, x, (1, -1 / 6, 3 / 40, -5 / 112), c.mul(result, c.sign(x)))


@builder("Acosh")
def acosh(b: Emitter, x: Tensor) -> Tensor:
    c = Calc(b)
    near = c.min(x, 4096)
    root = c.bounded_div(c.mul(c.sqrt(c.sub(near, 1)), c.sqrt(c.add(near, 1))), near)
    return c.add(c.log(x), c.log(c.add(root, 1)))


@builder("Atanh")
def atanh(b: Emitter, x: Tensor) -> Tensor:
    c = Calc(b)
    result = c.mul(c.sub(c.log(c.add(1, x)), c.log(c.sub(1, x))), 0.5)
    return _series_where_small(c, x, (1, 1 / 3, 1 / 5, 1 / 7), result)


def _series_where_small(c: Calc, x: Tensor, odd_terms: tuple[float, ...], other: Tensor) -> Tensor:
    square = c.mul(x, x)
    return c.where(c.less(square, _SMALL**2), c.mul(x, c.polynomial(square, odd_terms)), other)


# A turn, in fixed point. Four products of a byte and half a turn add up within 32 bits.
_TURN = 1 << 22


@builder("Phase", domain=FUSED)
def phase(b: Emitter, positions: Tensor, frequencies: Const, *, factor: float, op: str) -> Tensor:
    """Integer positions times frequencies, less whole turns. Each byte has its own frequency."""
    c, dtype = Calc(b), frequencies.dtype
    with np.errstate(divide="ignore"):
        radians = factor * frequencies.astype(np.float64) ** (-1 if op == "Div" else 1)
    require(np.isfinite(radians).all(), "a frequency is not finite")
    if not b.target.is_htp or positions.is_constant:
        return c.mul(b.cast(positions, dtype), b.constant(radians, dtype))
    rest, terms = b.cast(positions, INT32), []
    for place in range(4):
        turns = radians / math.tau * 256**place
        steps = b.constant(np.rint((turns - np.rint(turns)) * _TURN), INT32)
        if place == 3:
            terms.append(c.mul(rest, steps))  # What is left has the sign.
        else:
            terms.append(c.mul(byte := c.mod(rest, 256), steps))
            rest = c.div(c.sub(rest, byte), 256)
    total = c.mod(c.add(functools.reduce(c.add, terms), _TURN // 2), _TURN)
    # From 2^22 steps to 2^12, which half precision holds exactly about zero.
    coarse = c.sub(c.div(c.add(total, 1 << 9), 1 << 10), 1 << 11)
    return c.mul(b.cast(coarse, dtype), math.tau / (1 << 12))
