"""Bounds on the tensors inside a decomposition, which no calibration has seen.

They follow from the bounds of the inputs, so they always hold. They may be loose, which costs
precision, so each comes with a bound on the rounding error that has built up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, isfinite, prod, sqrt
from typing import NamedTuple, TypeAlias

import numpy as np

from qnn_ep.compiler.quantize import kinds
from qnn_ep.ir.encodings import real
from qnn_ep.ir.folding import FOLDS
from qnn_ep.ir.graph import Node
from qnn_ep.ir.ops import CONTRACTIONS, NORMS, ROUNDINGS, Layout, Op, OpDef


class Span(NamedTuple):
    low: float
    high: float
    error: float = 0.0

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_known(self) -> bool:
        return all(map(isfinite, self))


Spans: TypeAlias = Sequence[Span]
_UNKNOWN = Span(-inf, inf, inf)


def estimate(node: Node, inputs: Spans) -> Span:
    """The span of a float node's output, given those of its float inputs."""
    if kinds.commutes_with_rounding(node) and node.op not in (Op.Relu, Op.ReluMinMax):
        return _choice(node, inputs)
    if node.op in _ESTIMATES:
        return _ESTIMATES[node.op](node, inputs)
    if node.op in FOLDS and node.op.layout is Layout.ELEMENTWISE and len(node.inputs) == 1:
        return _function(node, inputs[0])
    return _UNKNOWN


def _choice(node: Node, inputs: Spans) -> Span:
    lows, highs, errors = map(list, zip(*inputs, strict=True))
    if kinds.pads_with_constant(node):
        fill = node.params.get("pad_constant_value", 0.0)
        lows, highs = [*lows, fill], [*highs, fill]
    low = max(lows) if node.op is Op.ElementWiseMaximum else min(lows)
    high = min(highs) if node.op is Op.ElementWiseMinimum else max(highs)
    return Span(low, high, max(errors))


def _function(node: Node, x: Span) -> Span:
    points = np.append(np.linspace(x.low, x.high, 4097), np.clip(0, x.low, x.high))
    with np.errstate(all="ignore"):
        y, below, above = (
            FOLDS[node.op](np.clip(points + shift, x.low, x.high), **node.params)
            for shift in (0, -x.error, x.error)
        )
        error = np.maximum(np.abs(below - y), np.abs(above - y)).max()
    if x.error and node.op in _STEPS:  # A jump may lie between the points.
        error = max(error, 1.0)
    return Span(float(y.min()), float(y.max()), float(error))


def _add(x: Span, y: Span) -> Span:
    return Span(x.low + y.low, x.high + y.high, x.error + y.error)


def _multiply(x: Span, y: Span) -> Span:
    corners = [p * q for p in x[:2] for q in y[:2]]
    return Span(min(corners), max(corners), x.error * y.reach + y.error * x.reach)


def _times(x: Span, factor: float) -> Span:
    return _multiply(x, Span(factor, factor))


def _product(node: Node, inputs: Spans) -> Span:
    y = _multiply(*inputs)
    return y._replace(low=max(y.low, 0.0)) if node.inputs[0] is node.inputs[1] else y


def _quotient(node: Node, inputs: Spans) -> Span:
    x, y = inputs
    least = max(y.low, -y.high) - y.error
    if least <= 0:
        return _UNKNOWN
    return _multiply(x, Span(1 / y.high, 1 / y.low, y.error / least**2))


def _prelu(node: Node, inputs: Spans) -> Span:
    x, slope = inputs
    return _choice(node, [x, _multiply(Span(min(x.low, 0.0), 0.0, x.error), slope)])


def _average(node: Node, inputs: Spans) -> Span:
    x = inputs[0]
    return Span(min(x.low, 0.0), max(x.high, 0.0), x.error)  # Padding counts as zero.


def _ramp(node: Node, inputs: Spans) -> Span:
    """Gelu and HardSwish, which dip a little below zero and are a little steeper than 1."""
    x = inputs[0]
    return Span(-0.375, max(x.high, 0.0), 1.5 * x.error)


def _weighted_sum(node: Node, inputs: Spans) -> Span:
    x, w, *bias = inputs
    weights, axis = node.inputs[1], kinds.channel_axis(node)
    if axis is None:
        depth = node.inputs[0].shape[-2 if node.params.get("transpose_in0") else -1]
        y = _times(_multiply(x, w), depth)
    elif weights.is_constant:
        others = tuple(i for i in range(weights.rank) if i != axis)
        gain = float(np.abs(real(weights)).sum(others).max())
        y = _multiply(x, Span(-gain, gain))
    else:
        y = _times(_multiply(_average(node, inputs), w), weights.size / weights.shape[axis])
    return _add(y, bias[0]) if bias else y


def _normalized(node: Node, inputs: Spans) -> Span:
    x, *parameters = inputs
    if node.op is not Op.Batchnorm:
        shape = node.inputs[0].shape
        if "axes" in node.params:
            count = prod(shape[axis] for axis in node.params["axes"])
        else:
            count = prod(shape[1:]) // node.params.get("group", shape[-1])
        x = Span(-sqrt(count), sqrt(count), inf if x.error else 0.0)
    y = _multiply(x, parameters[0]) if parameters else x
    return _add(y, parameters[1]) if parameters[1:] else y


_STEPS = (*ROUNDINGS, Op.ElementWiseSign)
_ESTIMATES: dict[OpDef, Callable[[Node, Spans], Span]] = {
    Op.ElementWiseAdd: lambda node, xs: _add(*xs),
    Op.BoundedDivide: _quotient,
    Op.ElementWiseDivide: _quotient,
    Op.ElementWiseMultiply: _product,
    Op.ElementWiseSubtract: lambda node, xs: _add(xs[0], _times(xs[1], -1)),
    Op.Gelu: _ramp,
    Op.HardSwish: _ramp,
    Op.PoolAvg2d: _average,
    Op.PoolAvg3d: _average,
    Op.Prelu: _prelu,
    Op.ReduceMean: lambda node, xs: xs[0],
    Op.ReduceSum: lambda node, xs: _times(xs[0], node.inputs[0].size / node.output.size),
    Op.ResizeBilinear: lambda node, xs: xs[0],
    Op.Softmax: lambda node, xs: Span(0.0, 1.0, xs[0].error * abs(node.params.get("beta", 1.0))),
    **dict.fromkeys(CONTRACTIONS, _weighted_sum),
    **dict.fromkeys(NORMS, _normalized),
}
