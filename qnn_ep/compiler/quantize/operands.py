"""Puts the weights and biases of products and norms into the forms that HTP has kernels for."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qnn_ep.compiler.quantize import StaysFloat
from qnn_ep.compiler.quantize.conversions import convert
from qnn_ep.compiler.quantize.kinds import channel_axis
from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.compiler.toolkit import Emitter, Op
from qnn_ep.ir import constants
from qnn_ep.ir.encodings import (
    INT8,
    INT16,
    MAX_WEIGHT16,
    UINT8,
    UINT16,
    Grid,
    bias_constant,
    centred,
    exact_grid,
    reach_by_channel,
    real,
    symmetric_constant,
)
from qnn_ep.ir.graph import Node
from qnn_ep.ir.tensor import INT32, Tensor

# Up to these numbers of multiplications, 16-bit operands cost a product no more cycles than 8-bit
# ones. The last is for weights that come with 8-bit activations, which must be widened too.
_SMALL_CONVOLUTION, _SMALL_PRODUCT, _TINY_PRODUCT = 1 << 20, 1 << 14, 1 << 12
_MAX_BIAS = 2.0**28


class Needs(NamedTuple):
    wide: bool  # The result has 16 bits.
    wide_weights: bool  # The chip can multiply two 16-bit operands.
    exact: bool  # Use that to keep HTP from rounding 8-bit weights afresh, where it is cheap.


def has_wide_weights(rewriter: Rewriter) -> bool:
    """Chips before v73 have no such kernels."""
    x, w = (Grid(dtype, 1.0, 0).tensor((32, 32)) for dtype in (UINT16, INT16))
    return rewriter.validate(Node(Op.MatMul, (x, w), (x,), {})) is None


def as_convolution(b: Emitter, node: Node, x: Tensor) -> Node:
    """A Batchnorm of the quantized `x`. With a scale for each channel, 8 bits hold its gains."""
    image, gain, *bias = node.inputs
    kernel = b.reshape(gain, (1, 1, 1, -1))
    steps = _rounded_weights(kernel, 3, 127, Grid.of(x).widened(), bias)
    inputs = image, replace(kernel, quantized=steps), *bias
    params = {"stride": (1, 1), "pad_amount": ((0, 0), (0, 0))}
    return Node(Op.DepthWiseConv2d, inputs, node.outputs, params, node.origin)


def product_operands(b: Emitter, node: Node, inputs: list[Tensor], needs: Needs) -> list[Tensor]:
    """`inputs` are quantized, but for constants, which may be real."""
    x, w, *bias = inputs
    axis, grid = channel_axis(node), Grid.of(x)
    if bias and (axis is None or not bias[0].is_constant or bias[0].rank != 1):
        raise StaysFloat("only a constant vector can be the bias of a quantized product")
    wide, wide_weights = needs.wide or grid.is_wide, needs.wide_weights
    # HTP rounds 8-bit weights afresh if they lie more than 127 steps from their zero point.
    has_window = node.op is Op.Conv2d and w.shape[:2] != (1, 1)
    small = _SMALL_CONVOLUTION if has_window else _SMALL_PRODUCT
    cheap = multiplications(node) <= (small if wide else _TINY_PRODUCT)
    exact = wide_weights and needs.exact and cheap and (wide or w.is_constant)
    if not w.is_constant:
        w = _live_weights(b, w, exact, wide_weights)
    elif narrow := _narrow_weights(w, axis, exact):
        w = narrow if exact or not wide else _centred_by_channel(narrow, axis)
    elif wide_weights:
        w = _rounded_weights(w, axis, MAX_WEIGHT16, grid.widened(), bias)
    elif w.encoding:
        w = _rounded_weights(w, axis, 127, grid.widened() if wide else grid, bias)
    else:
        raise StaysFloat("the weights do not fit 8 bits")
    x = convert(b, x, grid.widened() if wide or w.dtype.itemsize == 2 else grid.unsigned())
    w = replace(w, blocks=blocks) if (blocks := inputs[1].blocks) else w
    return [x, w, *(_product_bias(x, w, c) for c in bias)]


def multiplications(node: Node) -> int:
    x, w = node.inputs[:2]
    axis = channel_axis(node)
    return node.output.size * (x.shape[-1] if axis is None else w.size // w.shape[axis])


def _live_weights(b: Emitter, w: Tensor, exact: bool, wide_weights: bool) -> Tensor:
    grid = Grid.of(w)
    if not grid.is_wide and (grid.is_centred or not exact):
        return w
    return convert(b, w, Grid.symmetric(grid.reach, INT16 if wide_weights else INT8))


def _narrow_weights(w: Tensor, axis: int | None, exact: bool) -> Tensor | None:
    """The same values in 8 bits, if they fit."""
    if w.encoding is None or w.encoding.axis not in (None, axis) or w.dtype.itemsize > 1:
        grid = exact_grid(real(w))
        if grid is None:
            return None
        w = grid.constant(w)
    encoding = w.encoding
    assert encoding
    if w.dtype == INT8 and not any(encoding.zero_points):
        return w
    if encoding.axis is None and not exact:
        return w
    steps = centred(w)
    if steps.min() < -128 or steps.max() > 127:
        return None
    signed = constants.deferred(w.shape, INT8, lambda: centred(w))
    return replace(signed, encoding=replace(encoding, zero_points=(0,) * len(encoding.scales)))


def _centred_by_channel(w: Tensor, axis: int | None) -> Tensor:
    """HTP would round all of these 8-bit weights afresh. Here, only channels that need it are."""
    assert w.encoding
    if axis is None or w.encoding.axis is not None or Grid.of(w).is_centred or w.shape[axis] == 1:
        return w
    stored, others = w.value, tuple(i for i in range(w.rank) if i != axis)
    _, scale, zero_point = Grid.of(w)
    above = stored.max(others).astype(int) - zero_point
    below = zero_point - stored.min(others).astype(int)
    stretch = np.maximum(1, np.maximum(above / 127, below / 128))
    return symmetric_constant(w, INT8, scale * stretch, axis)


def _rounded_weights(
    w: Tensor, axis: int | None, steps: int, x: Grid, bias: list[Tensor]
) -> Tensor:
    axis = axis if axis is not None and w.shape[axis] > 1 else None
    scales = reach_by_channel(real(w), axis) / steps
    for c in bias:  # The bias shares the product's scale, and must fit int32.
        scales = np.maximum(
            scales, reach_by_channel(real(c), None if axis is None else 0) / (x.scale * _MAX_BIAS)
        )
    scales[scales == 0] = scales.max() or 1.0
    return symmetric_constant(w, INT16 if steps > 127 else INT8, scales, axis)


def _product_bias(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    if bias.dtype == INT32:
        return bias  # A rule rescales it where HTP needs that.
    assert w.encoding
    if scaled := bias_constant(bias, Grid.of(x).scale * np.array(w.encoding.scales)):
        return scaled
    return _own_scale(bias)


def _own_scale(bias: Tensor) -> Tensor:
    reach = reach_by_channel(real(bias), None)
    scaled = bias_constant(bias, reach / _MAX_BIAS if reach else np.ones(1))
    if scaled is None:
        raise StaysFloat("the bias is not finite")
    return scaled


def norm_operands(b: Emitter, inputs: list[Tensor], needs: Needs) -> list[Tensor]:
    """The gain is unsigned, and symmetric if it has 16 bits. The bias is int32."""
    x, *parameters = inputs
    wide = needs.wide or Grid.of(x).is_wide
    if not all(p.is_constant for p in parameters):
        raise StaysFloat("the gain and bias of a quantized norm must be constants")
    if parameters:
        gain = parameters[0]
        if gain.dtype.itemsize == 1 and gain.encoding and gain.encoding.axis is None:
            grid = Grid.of(gain).unsigned()
        else:
            values = real(gain)
            if wide or needs.wide_weights:
                rounded = Grid.symmetric(float(np.abs(values).max()), UINT16)
            else:
                rounded = Grid.covering(float(values.min()), float(values.max()), UINT8)
            grid = exact_grid(values) or rounded
        wide, parameters[0] = wide or grid.is_wide, convert(b, gain, grid)
    for bias in parameters[1:]:
        if not (bias.dtype == INT32 and bias.encoding and bias.encoding.axis is None):
            parameters[1] = _own_scale(bias)
    return [convert(b, x, Grid.of(x).widened() if wide else Grid.of(x).unsigned()), *parameters]
