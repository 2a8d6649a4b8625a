"""Operators that never mix one row with another."""

from __future__ import annotations

from qnn_ep.compiler.padding.padder import Padder
from qnn_ep.compiler.padding.rules.table import (
    aligned,
    broadcast,
    pads,
    repeating,
    row_by_row,
    with_leading,
    within,
)
from qnn_ep.compiler.registry import require
from qnn_ep.ir.source import SourceNode


@pads(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh BiasGelu BitShift BitwiseAnd BitwiseNot "
    "BitwiseOr BitwiseXor Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp FastGelu Floor Gelu "
    "Greater GreaterOrEqual HardSigmoid HardSwish IsInf LeakyRelu Less LessOrEqual Log Max Mean "
    "Min Mish Mod Mul Neg Not Or Pow PRelu QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid "
    "QLinearWhere QuickGelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus "
    "Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Xor"
)
def elementwise(p: Padder, node: SourceNode) -> None:
    layouts = broadcast(p, node.reads, list(map(p.layouts, node.reads)))
    p.keep(node, [aligned(p, name, layouts) for name in node.inputs], layouts)


@pads("Where")
def where(p: Padder, node: SourceNode) -> None:
    """As the guard against NaN after a Softmax, it keeps that Softmax's zeros."""
    elementwise(p, node)
    y = p.results[node.outputs[0]]
    for kept, other in (node.inputs[1:], node.inputs[:0:-1]):
        x = p.results.get(kept)
        if x and x.ends_in_zeros and x.layouts == y.layouts and _is_zero(p, other):
            p.results[node.outputs[0]] = x._replace(name=y.name)


def _is_zero(p: Padder, name: str) -> bool:
    return p.is_on_host(name) and p.is_fixed(name) and not p.pinned(name).any()


@pads("Cast CastLike DequantizeLinear Dropout Identity IsNaN QuantizeLinear")
def conversion(p: Padder, node: SourceNode) -> None:
    """Zeros stay zeros. Quantized, they are the zero point."""
    x = p.operand(node.inputs[0])
    others = p.operands(node.inputs[1:]) if node.op == "CastLike" else p.unpadded(node.inputs[1:])
    if node.op.endswith("Linear") and others[0] and p.bucket.shape(others[0].layouts) > (1,):
        is_blocked = len(others[0].layouts) > 1
        padded = {axis - len(x.layouts) for axis in p.padded_axes(node.inputs[0])}
        axis = node.attributes.get("axis", 1) % len(x.layouts) - len(x.layouts)
        require(not padded if is_blocked else axis not in padded, "a changing axis has scales")
    y = p.keep(node, [x, *others], x.layouts)
    if node.op == "DequantizeLinear" or p.dtype(node.inputs[0]).kind == "f":
        p.results[node.outputs[0]] = x._replace(name=y.name)


@pads("DynamicQuantizeLinear")
def dynamic_quantization(p: Padder, node: SourceNode) -> None:
    """The padding must not widen the range."""
    x = p.operand(node.inputs[0])
    x = x if x.is_plain else repeating(p, node.inputs[0], p.padded_axes(node.inputs[0]))
    p.keep(node, [x], x.layouts, ())


@pads("BatchNormalization")
def batch_norm(p: Padder, node: SourceNode) -> None:
    x = p.operand(node.inputs[0])
    p.keep(node, [x, *p.unpadded(node.inputs[1:])], x.layouts)


@pads("LayerNormalization LpNormalization RMSNormalization SimplifiedLayerNormalization")
def norm(p: Padder, node: SourceNode) -> None:
    row_by_row(p, node, node.attributes.get("axis", -1))


@pads("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def skip_norm(p: Padder, node: SourceNode) -> None:
    x = p.operand(node.inputs[0])
    skip = p.operand(node.inputs[1], within(p.layouts(node.inputs[1]), x.layouts))
    outputs = (with_leading(p, y, x.layouts[:-1]) if y else () for y in node.outputs)
    p.keep(node, [x, skip, *p.unpadded(node.inputs[2:])], *outputs)


@pads("DynamicQuantizeMatMul MatMulInteger MatMulIntegerToFloat MatMulNBits QLinearMatMul")
def by_weights(p: Padder, node: SourceNode) -> None:
    """The rows of the first operand times one matrix."""
    ranks = [len(p.layouts(name)) for name in (node.inputs[0], node.outputs[0])]
    require(ranks[0] == ranks[1], "the weights have a batch")
    row_by_row(p, node, -1)


@pads(
    "ConvInteger DepthToSpace GlobalLpPool GroupNormalization LpPool LRN QLinearAveragePool "
    "QLinearConv QLinearGlobalAveragePool SpaceToDepth"
)
def image_by_image(p: Padder, node: SourceNode) -> None:
    row_by_row(p, node, 1)
