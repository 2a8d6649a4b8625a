"""Folds a gain or an offset for each channel into the weights of the op before it."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.optimize.constant_arithmetic import with_constant, would_vanish
from qnn_ep.compiler.quantize.kinds import channel_axis
from qnn_ep.compiler.quantize.operands import Needs, norm_operands
from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, rule
from qnn_ep.compiler.toolkit import Op, Tensor
from qnn_ep.ir import constants
from qnn_ep.ir.encodings import (
    INT8,
    Grid,
    bias_constant,
    centred,
    reach_by_channel,
    real,
    symmetric_constant,
)
from qnn_ep.ir.graph import Node, is_move, on_floats
from qnn_ep.ir.ops import NORMS
from qnn_ep.ir.tensor import FLOAT32, HALF_MAX, Array

# Each takes an input, weights, and a bias on the last axis of its output.
_WEIGHTED = (
    Op.FullyConnected, Op.Conv2d, Op.DepthWiseConv2d, Op.Batchnorm, Op.GroupNorm, Op.InstanceNorm,
    Op.LayerNorm,
)  # fmt: skip
# Of a product's range. It bounds the change to a result that the product would have saturated.
_MOST_OVERSHOOT = 1 / 8


@rule(
    Op.ElementWiseAdd, Op.ElementWiseMultiply, Op.Batchnorm, stage=OPTIMIZE, where=on_floats,
    tuned=True,
    condition="Float; only Reshapes lie between, and the weights stay normal in half precision.",
)  # fmt: skip
def fold_affine(b: Editor, node: Node) -> Outputs:
    """Moves a gain or an offset for each channel into the product or norm before it."""
    if not (found := _gain_and_offset(node)):
        return None
    x, gain, offset = found
    maker, channels = _maker(b, x), x.shape[-1]
    if not maker or maker.op not in _WEIGHTED:
        return None
    source, w, *bias = maker.inputs
    if not source.is_float:
        return None
    old_bias = bias[0].value.astype(np.float32) if bias else np.zeros(channels, np.float32)
    new_bias = old_bias * (1 if gain is None else gain) + offset
    scaled = w if gain is None else _scaled(w, gain, 0 if maker.op is Op.FullyConnected else -1)
    if not scaled or not np.abs(new_bias).max() <= HALF_MAX:
        return None
    return _merged(b, maker, node, [source, scaled, b.constant(new_bias, x.dtype)])


@rule(
    Op.ElementWiseAdd, Op.ElementWiseMultiply, stage=OPTIMIZE, tuned=True,
    where=lambda node: node.output.encoding,
    condition="The tensor between, which is then neither rounded nor saturated, has a range on "
    "both sides of zero. After a product, the result's range exceeds it by an eighth at most, "
    "and a gain needs 16 bits.",
)  # fmt: skip
def fold_quantized_affine(b: Editor, node: Node) -> Outputs:
    """Moves a gain or an offset for each channel into the quantized product or norm before it."""
    if not (found := _gain_and_offset(node)) or not (maker := _maker(b, found[0])):
        return None
    (x, gain, offset), (source, w, *bias) = found, maker.inputs
    low, high = Grid.of(x).bounds
    if not source.encoding or x.dtype != node.output.dtype or min(-low, high) < (high - low) / 16:
        return None  # A range that ends near zero stands for a Relu.
    new_bias = b.constant((real(bias[0]) if bias else 0) * (1 if gain is None else gain) + offset)
    if maker.op in NORMS:
        if gain is not None and np.ptp(real(w)):
            return None  # With a gain of its own, it is no norm that was spelled out.
        if maker.op is Op.RmsNorm and offset.any():
            return None
        scaled = w if gain is None else b.constant(real(w) * gain)
        needs = Needs(wide=False, wide_weights=False, exact=False)
        operands = norm_operands(b, [source, scaled, new_bias], needs)
        return _merged(b, maker, node, operands) if operands[0] is source else None
    if gain is not None:
        if x.dtype.itemsize == 1:
            return None  # Scales by channel cost an 8-bit product more than the Mul does.
        ends = np.outer((low, high), gain)
        low, high = ends.min(), ends.max()
        if not (with_gain := _quantized_scaled(w, gain, channel_axis(maker))):
            return None
        w = with_gain
    least, most = Grid.of(node.output).bounds
    overshoot = max(most - high - offset.min(), low + offset.max() - least)
    if overshoot > _MOST_OVERSHOOT * (high - low):
        return None
    assert w.encoding
    steps = bias_constant(new_bias, Grid.of(source).scale * np.array(w.encoding.scales))
    return steps and _merged(b, maker, node, [source, w, steps])


def _quantized_scaled(w: Tensor, gain: Array, axis: int | None) -> Tensor | None:
    """The gain's size goes into each channel's scale, and its sign into the integers."""
    if axis is None or w.dtype.itemsize > 1 or w.blocks or not w.encoding or w.encoding.bits:
        return None
    if w.shape[axis] != gain.size:
        return None
    shape = [-1 if each == axis else 1 for each in range(w.rank)]
    scaled = constants.deferred(w.shape, FLOAT32, lambda: real(w) * gain.reshape(shape), w)
    # A channel that reaches beyond 127 steps is rounded afresh, as HTP would do.
    stretch = np.maximum(1, reach_by_channel(centred(w), axis) / 127)
    scales = np.array(w.encoding.scales) * stretch * np.where(gain == 0, 1, np.abs(gain))
    return symmetric_constant(scaled, INT8, scales, axis)


def _maker(b: Editor, x: Tensor) -> Node | None:
    """The op with constant weights that makes the channels of `x`, for nothing else."""
    maker = b.sole_producer(x)
    while maker and maker.op is Op.Reshape and is_move(maker):
        maker = b.sole_producer(maker.inputs[0])
    if not maker or maker.op not in (*_WEIGHTED, Op.RmsNorm) or len(maker.inputs) < 2:
        return None
    fits = maker.output.shape[-1] == x.shape[-1] and all(c.is_constant for c in maker.inputs[1:])
    return maker if fits else None


def _merged(b: Editor, maker: Node, node: Node, inputs: list[Tensor]) -> Tensor:
    b.origin = tuple(dict.fromkeys((*maker.origin, *node.origin)))
    folded = b.remake(maker, inputs, node.output.like(maker.output.shape))
    return b.reshape(folded, node.output.shape)


def _gain_and_offset(node: Node) -> tuple[Tensor, Array | None, Array] | None:
    """The node as `x * gain + offset`, with vectors along the last axis."""
    if node.op is Op.Batchnorm:
        x, *parameters = node.inputs
        if len(parameters) != 2 or not all(p.is_constant for p in parameters):
            return None
        return x, parameters[0].value.astype(np.float32), parameters[1].value
    if not (operands := with_constant(node)):
        return None
    x, c = operands
    if not x.rank or not c.rank or not c.size == c.shape[-1] == x.shape[-1]:
        return None
    vector = real(c).astype(np.float32).reshape(-1)
    return (x, None, vector) if node.op is Op.ElementWiseAdd else (x, vector, np.zeros_like(vector))


def _scaled(w: Tensor, gain: Array, axis: int) -> Tensor | None:
    """None if half precision would not hold the weights."""
    sizes = np.abs(gain)
    if w.encoding or would_vanish(w, float(np.median(sizes))):
        return None
    if sizes.max() > 1 and not float(np.abs(w.value).max()) * float(sizes.max()) <= HALF_MAX:
        return None
    factors = gain[:, None] if axis == 0 else gain
    return constants.deferred(w.shape, w.dtype, lambda: w.value * factors, w)
