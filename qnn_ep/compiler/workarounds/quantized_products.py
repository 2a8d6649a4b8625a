"""HTP's faults in quantized convolutions and matrix products."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.rule import Editor, Outputs, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor, Unsupported, require
from qnn_ep.ir.encodings import (
    INT8,
    Grid,
    bias_constant,
    centred,
    reach_by_channel,
    real,
    symmetric_constant,
)
from qnn_ep.ir.graph import Node
from qnn_ep.ir.ops import CONTRACTIONS, CONVOLUTIONS

# With 16-bit activations, a sum of products is off by up to about this many of its units.
_UNITS_LOST = 400
_LONGEST_WIDE_KERNEL, _LARGE_STRIDE = 8, 4


@rule(
    Op.MatMul, when=on_htp,
    fault="A quantized MatMul ignores its bias, and per-channel weights crash the validator.",
)  # fmt: skip
def quantized_matmul_extras(b: Editor, node: Node) -> None:
    encodings = [x.encoding for x in node.inputs if x.encoding]
    require(len(node.inputs) == 2 or not encodings, "a quantized MatMul cannot have a bias")
    require(all(e.axis is None for e in encodings), "MatMul cannot have per-channel operands")


@rule(
    *CONTRACTIONS, when=on_htp,
    fault="With 16-bit activations a sum loses its low byte, so weights that fill little of "
    "their 8 bits, as int4 ones do, give results that are tens of steps off.",
)  # fmt: skip
def small_weights(b: Editor, node: Node) -> Outputs:
    x, w, *bias = node.inputs
    if not (x.encoding and w.encoding and w.is_constant and node.output.encoding):
        return None
    scales, axis, grid = np.array(w.encoding.scales), w.encoding.axis, Grid.of(x)
    lost = _UNITS_LOST * grid.scale * scales / Grid.of(node.output).scale
    if not grid.is_wide or w.dtype.itemsize > 1 or w.encoding.bits or lost.max() <= 1:
        return None
    reach = reach_by_channel(centred(w), axis)
    factors = np.minimum(127 // np.maximum(reach, 1), np.ceil(8 * lost))
    for c in bias:
        units = reach_by_channel(real(c), None if axis is None else 0) / (grid.scale * scales)
        factors = np.minimum(factors, 2**30 // np.maximum(units, 1))
    factors = np.where((reach > 0) & (lost > 1), factors, 1)
    if factors.max() < 2 or reach.max() > 128:
        return None
    filled = symmetric_constant(w, INT8, scales / np.maximum(factors, 1), axis)
    return b.reemit(node, [x, filled, *bias])


@rule(
    *CONTRACTIONS, when=on_htp,
    fault="With per-channel weights, the bias is read at the scale of the product, whatever "
    "its own.",
)  # fmt: skip
def bias_scale(b: Editor, node: Node) -> Outputs:
    x, w, *bias = node.inputs
    if not (bias and x.encoding and w.encoding and (own := bias[0].encoding)):
        return None
    if w.encoding.axis is None and own.axis is None:
        return None
    scales = Grid.of(x).scale * np.array(w.encoding.scales)
    alike = len(own.scales) == scales.size and not any(own.zero_points)
    if alike and np.abs(own.scales / scales - 1).max() < 1e-6:
        return None
    rescaled = bias_constant(bias[0], scales)
    if rescaled is None:
        raise Unsupported("the bias does not fit int32 at the scale of the product")
    return b.reemit(node, [x, w, rescaled])


@rule(
    Op.DepthWiseConv2d, when=on_htp,
    fault="With 16-bit activations, a 1x1 depthwise convolution is wrong unless its weights are "
    "per channel.",
)  # fmt: skip
def pointwise_depthwise(b: Editor, node: Node) -> Outputs:
    x, w, *bias = node.inputs
    if not (x.encoding and w.encoding and Grid.of(x).is_wide):
        return None
    if w.shape[:2] != (1, 1) or w.encoding.axis is not None:
        return None
    require(w.is_constant, "the weights of a 16-bit 1x1 depthwise convolution must be constant")
    scales = reach_by_channel(real(w), 3) / 127  # Each channel's one weight stays exact.
    scales[scales == 0] = w.encoding.scales[0]
    weights = symmetric_constant(w, INT8, scales, 3)
    return b.reemit(node, [x, weights, *bias])


@rule(
    *CONTRACTIONS, when=on_htp,
    fault="A channel is wrong when its weights are so small that a step of the output is millions "
    "of its products, or 2^16 of them in a 16-bit depthwise convolution.",
)  # fmt: skip
def vanishing_weights(b: Editor, node: Node) -> Outputs:
    """Rounds such weights more coarsely, which the output cannot show."""
    x, w, *bias = node.inputs
    if not (x.encoding and w.encoding and w.is_constant and node.output.encoding):
        return None
    most = 2.0**15 if node.op is Op.DepthWiseConv2d and Grid.of(x).is_wide else 2.0**21
    least = Grid.of(node.output).scale / Grid.of(x).scale / most / 256 ** (w.dtype.itemsize - 1)
    scales = np.array(w.encoding.scales)
    if scales.min() >= least or w.encoding.blocks:
        return None
    signed = np.dtype(f"i{w.dtype.itemsize}")
    coarser = symmetric_constant(
        w, signed, np.where(scales < least, 2 * least, scales), w.encoding.axis
    )
    return b.reemit(node, [x, coarser, *bias])


@rule(
    *CONVOLUTIONS, Op.TransposeConv2d, when=on_htp,
    fault="16-bit weights count as little more than 8 bits in a kernel that is dilated or longer "
    "than 8, unless it has a large stride.",
)  # fmt: skip
def long_wide_kernel(b: Editor, node: Node) -> None:
    """The weights then keep their 8 bits, or the convolution stays in float."""
    w, strides = node.inputs[1], node.params["stride"]
    if w.encoding and w.dtype.itemsize == 2:
        is_short = all(
            taps <= _LONGEST_WIDE_KERNEL * (step if node.op is Op.TransposeConv2d else 1)
            or step >= _LARGE_STRIDE
            for taps, step in zip(w.shape, strides, strict=False)
        )
        is_dense = max(node.params.get("dilation", (1,))) == 1
        require(is_short and is_dense, "HTP has no correct form of this kernel with 16-bit weights")


@rule(
    Op.Conv2d, Op.DepthWiseConv2d, when=on_htp,
    fault="With 16-bit activations and a stride of 2, a kernel longer than 8 is wrong or crashes, "
    "if it is depthwise or has a batch. It stays in float.",
)  # fmt: skip
def long_strided_kernel(b: Editor, node: Node) -> None:
    x, w = node.inputs[:2]
    if x.encoding and Grid.of(x).is_wide and 2 in node.params["stride"]:
        is_plain = node.op is Op.Conv2d and x.shape[0] == 1
        is_short = max(w.shape[:2]) <= _LONGEST_WIDE_KERNEL
        require(is_plain or is_short, "HTP has no correct 16-bit form of this convolution")


@rule(
    Op.FullyConnected, when=on_htp,
    fault="With one input channel and weights by channel, finalizing can hang and use ever more "
    "memory.",
)  # fmt: skip
def one_input_channel(b: Editor, node: Node) -> Outputs:
    """The channel is repeated, and its copy gets weights of zero."""
    x, w, *bias = node.inputs
    if x.shape[-1] > 1 or not (x.encoding and w.is_constant and w.encoding):
        return None
    if w.encoding.axis is None:
        return None
    zeros = np.array(w.encoding.zero_points, w.dtype)[:, None]
    wider = Tensor((w.shape[0], 2), w.dtype, w.encoding, np.hstack([w.value, zeros]))
    return b.reemit(node, [b.concat([x, x], x.rank - 1), wider, *bias])
