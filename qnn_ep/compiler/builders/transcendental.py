"""Erf, and the trigonometric and hyperbolic functions.

The formulas avoid overflow and cancellation, since they must hold in half precision.
"""

from __future__ import annotations

import math

from qnn_ep.compiler.builders.elementwise import one_to_one
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder
from qnn_ep.compiler.toolkit.calc import Calc, fit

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
