"""Shorthand for the arithmetic in decompositions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from qnn_ep.compiler.emitter import Emitter
from qnn_ep.compiler.toolkit.maths import reduced
from qnn_ep.ir.ops import Op, OpDef
from qnn_ep.ir.tensor import INT32, Array, Tensor

Operand: TypeAlias = Tensor | Array | float


def _method(op: OpDef) -> Callable[..., Tensor]:
    def method(self: Calc, *operands: Operand) -> Tensor:
        return self.apply(op, *operands)

    return method


class Calc:
    """Elementwise QNN ops. A number or array takes the type of the tensor beside it."""

    def __init__(self, b: Emitter) -> None:
        self.b = b

    add, sub = _method(Op.ElementWiseAdd), _method(Op.ElementWiseSubtract)
    mul, div = _method(Op.ElementWiseMultiply), _method(Op.ElementWiseDivide)
    bounded_div, mod = _method(Op.BoundedDivide), _method(Op.ElementWiseMod)
    min, max = _method(Op.ElementWiseMinimum), _method(Op.ElementWiseMaximum)
    abs, neg = _method(Op.ElementWiseAbs), _method(Op.ElementWiseNeg)
    floor, round = _method(Op.ElementWiseFloor), _method(Op.ElementWiseRound)
    exp, log = _method(Op.ElementWiseExp), _method(Op.ElementWiseLog)
    sqrt, sign = _method(Op.ElementWiseSquareRoot), _method(Op.ElementWiseSign)
    tanh, sigmoid = _method(Op.Tanh), _method(Op.Sigmoid)
    equal, differ = _method(Op.ElementWiseEqual), _method(Op.ElementWiseNotEqual)
    less, greater = _method(Op.ElementWiseLess), _method(Op.ElementWiseGreater)
    at_least = _method(Op.ElementWiseGreaterEqual)
    both, either = _method(Op.ElementWiseAnd), _method(Op.ElementWiseOr)

    def apply(self, op: OpDef, *operands: Operand) -> Tensor:
        return self.b.emit(op, *self._tensors(operands))

    def where(self, condition: Tensor, chosen: Operand, other: Operand) -> Tensor:
        """The result is int32 if neither value is a tensor."""
        return self.b.emit(Op.ElementWiseSelect, condition, *self._tensors((chosen, other)))

    def scaled(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self.mul(x, factor)

    def clip(self, x: Tensor, low: float, high: float) -> Tensor:
        if x.is_float:
            return self.b.emit(Op.ReluMinMax, x, min_value=low, max_value=high)
        return self.min(self.max(x, low), high)

    def polynomial(self, x: Tensor, coefficients: Sequence[float]) -> Tensor:
        """Of degree 1 or more, with the constant term first."""
        y = self.add(self.mul(x, coefficients[-1]), coefficients[-2])
        for coefficient in reversed(coefficients[:-2]):
            y = self.add(self.mul(y, x), coefficient)
        return y

    def iota(self, size: int, trailing_axes: int = 0) -> Tensor:
        return self.b.constant(np.arange(size, dtype=INT32).reshape(size, *[1] * trailing_axes))

    def reduce(self, op: OpDef, x: Tensor, *axes: int) -> Tensor:
        """The axes stay, with size 1."""
        return reduced(self.b, op, x, axes)

    def reverse(self, x: Tensor, axis: int) -> Tensor:
        return self.b.slice(x, axis, -1, None, -1)

    def shift(self, x: Tensor, axis: int, distance: int, filler: float) -> Tensor:
        """Move elements towards the end of an axis."""
        gap = self.b.full((*x.shape[:axis], distance, *x.shape[axis + 1 :]), filler, x.dtype)
        return self.b.concat([gap, self.b.slice(x, axis, 0, -distance)], axis)

    def without_periods(self, x: Tensor, period: float) -> tuple[Tensor, Tensor]:
        """What is left of `x` after the nearest whole number of periods, and that number.

        The period is split so that, for multiples of pi, the larger product is exact in half
        precision up to 81 periods.
        """
        count = self.round(self.mul(x, 1 / period))
        fraction, exponent = math.frexp(period)
        coarse = math.ldexp(round(fraction * 32), exponent - 5)
        rest = self.sub(x, self.mul(count, coarse))
        return self.sub(rest, self.mul(count, period - coarse)), count

    def fold(self, op: OpDef, x: Tensor, axes: Sequence[int]) -> Tensor:
        """A sum or product over axes, which stay, by combining halves."""
        b = self.b
        for axis in axes:
            while (size := x.shape[axis]) > 1:
                half = size // 2
                pairs = self.apply(op, b.slice(x, axis, 0, half), b.slice(x, axis, half, 2 * half))
                x = b.concat([pairs, b.slice(x, axis, 2 * half, size)], axis)
        return x

    def scan(self, op: OpDef, x: Tensor, axis: int, identity: float) -> Tensor:
        """A running sum or product, in steps that double in length."""
        for step in range((x.shape[axis] - 1).bit_length()):
            x = self.apply(op, x, self.shift(x, axis, 1 << step, identity))
        return x

    def _tensors(self, operands: Sequence[Operand]) -> list[Tensor]:
        dtype = next((x.dtype for x in operands if isinstance(x, Tensor)), INT32)
        return [x if isinstance(x, Tensor) else self.b.constant(x, dtype) for x in operands]


@cache
def fit(
    function: Callable[[float], float],
    end: float,
    degree: int,
    weight: Callable[[float], float] = lambda x: 1,
) -> tuple[float, ...]:
    """The coefficients of a polynomial that is close to `function` between 0 and `end`."""
    points = (1 - np.cos(np.pi * (np.arange(128) + 0.5) / 128)) * end / 2
    values, weights = list(map(function, points)), list(map(weight, points))
    return tuple(np.polyfit(points, values, degree, w=weights)[::-1].tolist())
