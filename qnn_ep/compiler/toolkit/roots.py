"""Arithmetic on powers that are held as their roots, which need half as many exponents."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import ceil, log, log2

import numpy as np

from qnn_ep.compiler.emitter import Emitter
from qnn_ep.compiler.registry import require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.toolkit.maths import power
from qnn_ep.ir.ops import Op
from qnn_ep.ir.tensor import HALF_MAX, HALF_MIN_NORMAL, Tensor

_LEAST = 2.0**-24  # Half precision's least number above zero.
_LIMIT = 2.0**15
# What a largest element is brought to. Its square fits, and so does a spectrum of 512 samples.
_PEAK = 2.0**7
_GAINS = 2.0 ** np.arange(-9, 13)
_LOG_OF_ZERO = -1000.0  # Below the logarithm of any floor.


@dataclass(frozen=True)
class Root:
    """Stands for `factor * (x / gain) ** degree`, with `bounds` applied to that in order."""

    x: Tensor
    degree: float = 1
    factor: float = 1
    reach: float = 0  # No element of `x` is larger. It is known only with a gain.
    # Add, Max or Min; a number; and the power of both sides that an Add is a sum of.
    bounds: tuple[tuple[str, float, float], ...] = ()

    def times(self, number: float) -> Root:
        bounds = tuple((op, value * number, order) for op, value, order in self.bounds)
        return replace(self, factor=self.factor * number, bounds=bounds)

    def within(self, bounds: Sequence[tuple[str, float]]) -> Root:
        return replace(self, bounds=(*self.bounds, *((op, value, 1) for op, value in bounds)))

    def raised(self, exponent: float) -> Root:
        """The exponent is positive, or there are no bounds."""
        bounds = tuple((op, value**exponent, order / exponent) for op, value, order in self.bounds)
        return Root(self.x, self.degree * exponent, self.factor**exponent, self.reach, bounds)


def log_add_exp(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    c = Calc(b)
    return c.add(c.max(x, y), b.onnx.Softplus(c.neg(c.abs(c.sub(x, y)))))


class Roots:
    """With `signals`, all roots share a gain: a power of two that brings those to a fixed size."""

    def __init__(self, b: Emitter, signals: Sequence[Tensor]) -> None:
        self.b, self.c, self._gain = b, Calc(b), None
        if signals:
            c, dtype = self.c, signals[0].dtype
            peaks = (c.reduce(Op.ReduceMax, c.abs(x), *range(x.rank)) for x in signals)
            peak = reduce(c.max, (b.cast(b.reshape(x, (1,)), dtype) for x in peaks))
            fits = c.less(peak, np.minimum(_PEAK / _GAINS, HALF_MAX))
            gains = c.where(fits, b.constant(_GAINS, dtype), _GAINS[0])
            self._gain = b.reshape(c.reduce(Op.ReduceMax, gains, 0), ())

    def of(self, x: Tensor) -> Root:
        if not self._gain:
            return Root(x)
        return Root(self.c.mul(x, self.b.cast(self._gain, x.dtype)), reach=_PEAK)

    def value(self, root: Root) -> Tensor:
        c, root = self.c, self.bounded(root)
        x, gain = root.x, self._gain and self.b.cast(self._gain, root.x.dtype)
        if gain and 0 < root.degree < 1:
            y = c.bounded_div(power(self.b, x, root.degree), power(self.b, gain, root.degree))
            return c.scaled(y, root.factor)
        x = c.bounded_div(x, gain) if gain else x
        if root.degree == 2:
            return power(self.b, c.scaled(x, root.factor**0.5), 2)
        if root.degree == -1:
            return c.div(root.factor, x)
        return c.scaled(power(self.b, x, root.degree), root.factor)

    def log(self, root: Root) -> Tensor:
        """Bounds apply to the logarithm, where half precision holds any."""
        b, c, x = self.b, self.c, root.x
        offset = b.scalar(log(root.factor) / root.degree, like=x)
        if self._gain:
            offset = c.sub(offset, c.log(b.cast(self._gain, x.dtype)))
        # Without a floor, a zero is more likely rounding's than the model's.
        has_floor = any(op != "Min" for op, *_ in root.bounds)
        y = c.scaled(c.add(c.log(x if has_floor else c.max(x, _LEAST)), offset), root.degree)
        y = c.where(c.greater(x, 0), y, _LOG_OF_ZERO) if has_floor else y
        for op, value, order in root.bounds:
            if op == "Add":
                y = log_add_exp(b, c.scaled(y, order), b.scalar(log(value) * order, like=y))
                y = c.scaled(y, 1 / order)
            else:
                y = getattr(b.onnx, op)(y, b.scalar(log(value), like=y))
        return y

    def bounded(self, root: Root) -> Root:
        """With its bounds applied."""
        b, c, given, root = self.b, self.c, root, replace(root, bounds=())
        for op, value, order in given.bounds:
            size = (value / root.factor) ** (1 / root.degree)
            if self._gain:
                require(op == "Min" or size * _GAINS[-1] <= _LIMIT, "the floor is too large")
                step = max(size**0.5, _LEAST)
                bound = c.mul(c.mul(b.cast(self._gain, root.x.dtype), step), step)
                root = replace(root, reach=_LIMIT)
            else:
                bound = b.scalar(max(size, _LEAST), like=root.x)
            if op == "Add":
                term = root.raised(order)
                root = self.sum([term, replace(term, x=bound)]).raised(1 / order)
            else:
                root = replace(root, x=getattr(b.onnx, op)(root.x, bound))
        return root

    def aligned(self, roots: Sequence[Root]) -> list[Root]:
        """With one factor and one reach, and no bounds."""
        roots = list(map(self.bounded, roots))
        factor = max(root.factor for root in roots)
        pairs = [(root, (root.factor / factor) ** (1 / root.degree)) for root in roots]
        reach = max(root.reach * ratio for root, ratio in pairs)
        return [Root(self.c.scaled(r.x, ratio), r.degree, factor, reach) for r, ratio in pairs]

    def with_room(self, root: Root, growth: float) -> Root:
        """For a step that can make the elements so many times larger. The reach includes that."""
        reach = root.reach * growth
        shrink = 2.0 ** ceil(log2(reach / _LIMIT)) if reach > _LIMIT else 1
        x = self.c.scaled(root.x, 1 / shrink)
        return Root(x, root.degree, root.factor * shrink**root.degree, reach / shrink)

    def sum(self, roots: Sequence[Root]) -> Root:
        """It is held as a mean, which is no larger than its terms."""
        c, roots, count = self.c, self.aligned(roots), len(roots)
        parts = [root.x for root in roots]
        if roots[0].degree == 1:
            x = reduce(c.add, (c.scaled(part, 1 / count) for part in parts))
        else:
            x = self.mean_square(
                parts, reduce(c.max, parts), lambda *xs: c.scaled(reduce(c.add, xs), 1 / count)
            )
        return replace(roots[0], x=x).times(count)

    def mean_square(
        self, parts: Sequence[Tensor], peak: Tensor, mean: Callable[..., Tensor]
    ) -> Tensor:
        """The root of a `mean` of the parts' squares, which are taken relative to their `peak`."""
        c, top = self.c, _PEAK if len(parts) < 4 else _PEAK / len(parts)
        unit = c.max(c.mul(peak, 1 / top), HALF_MIN_NORMAL)
        root = c.sqrt(mean(*(power(self.b, c.bounded_div(x, unit), 2) for x in parts)))
        return c.mul(root, unit if unit.rank == root.rank else self.b.reshape(unit, root.shape))
