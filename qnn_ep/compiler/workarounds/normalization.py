"""Normalizations that a backend rejects or miscomputes."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.rule import FINAL, Editor, Outputs, on_cpu, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.toolkit.maths import add, multiply, power, reduced
from qnn_ep.ir import constants
from qnn_ep.ir.chips import TILE_DEPTH, TILE_HEIGHT
from qnn_ep.ir.encodings import Grid, real
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.tensor import FLOAT16, HALF_MAX

_NEGLIGIBLE_GAP = 32  # exp(-32) is lost in a sum that holds exp(0), also in float32.


@rule(Op.RmsNorm, when=on_cpu, fault="RmsNorm adds its epsilon after the square root.")
def rms_norm_epsilon(b: Editor, node: Node) -> Tensor:
    x, scale, *bias = node.inputs
    require(x.is_float, "the CPU backend has no correct quantized RmsNorm")
    mean = reduced(b, Op.ReduceMean, power(b, x, 2), node.params["axes"])
    inverse = b.emit(Op.ElementWiseRsqrt, add(b, mean, node.params["epsilon"]))
    return add(b, multiply(b, multiply(b, x, inverse), scale), next(iter(bias), None))


@rule(
    Op.RmsNorm, when=on_htp,
    fault="RmsNorm on a last axis of up to 32 is wrong for many shapes of more than two axes. On "
    "a longer one, it is wrong if the third axis from the end has 9 to 12 elements.",
)  # fmt: skip
def rms_norm_of_heads(b: Editor, node: Node) -> Outputs:
    (x, *parameters), y = node.inputs, node.output
    is_narrow = x.shape[-1] <= TILE_DEPTH and x.size > x.width * x.shape[-1]
    if not (is_narrow or 9 <= x.height <= 12):
        return None
    rows = b.reshape(x, (-1, x.shape[-1]))
    return b.reshape(b.remake(node, [rows, *parameters], y.like(rows.shape), axes=[1]), y.shape)


@rule(
    Op.GroupNorm, stage=FINAL, when=on_htp, where=lambda node: node.output.encoding,
    fault="In a graph with a depthwise convolution or an AveragePool, a quantized GroupNorm of a "
    "low image with over 32 channels can read what an earlier graph left in memory.",
)  # fmt: skip
def group_norm_with_depthwise(b: Editor, node: Node) -> Outputs:
    """One group is a LayerNorm of the image. More are right in half precision."""
    (x, *parameters), y = node.inputs, node.output
    if x.height > TILE_HEIGHT or x.shape[-1] <= TILE_DEPTH or not b.analysis(_has_depthwise):
        return None
    if node.params["group"] == 1:
        channel_of = np.tile(np.arange(x.shape[-1]), x.height * x.width)
        spread = [b.reshape(constants.taken(p, channel_of, 0), x.shape[1:]) for p in parameters]
        axes = range(1, x.rank)
        return b.emit_into(
            Op.LayerNorm, [x, *spread], [y], axes=axes, epsilon=node.params["epsilon"]
        )
    require(Grid.of(x).reach <= HALF_MAX, "the GroupNorm's input is beyond half precision")
    halves = [b.constant(real(each), FLOAT16) for each in parameters]
    image = b.emit(Op.Dequantize, x, dtype=FLOAT16)
    return b.emit_into(Op.Quantize, [b.remake(node, [image, *halves], image)], [y])


def _has_depthwise(graph: Graph) -> bool:
    return any(node.op in (Op.DepthWiseConv2d, Op.PoolAvg2d) for node in graph.nodes)


@rule(Op.LogSoftmax, when=on_htp, fault="LogSoftmax over a single element is not 0.")
def log_softmax_of_one(b: Editor, node: Node) -> Outputs:
    x = node.inputs[0]
    if x.shape[node.params["axis"]] > 1 or not x.is_float:
        return None
    return multiply(b, x, 0)


@rule(
    Op.LogSoftmax, when=on_htp,
    fault="LogSoftmax is wrong for elements that are more than 88 below the largest, and quantized "
    "for a narrow range too.",
)  # fmt: skip
def log_softmax_underflow(b: Editor, node: Node) -> Outputs:
    """What lies too far down to count in the sum is added on afterwards."""
    c, x, axis = Calc(b), node.inputs[0], node.params["axis"]
    require(x.is_float, "HTP has no correct quantized LogSoftmax")
    gaps = c.sub(x, c.reduce(Op.ReduceMax, x, axis))
    near = c.clip(gaps, -_NEGLIGIBLE_GAP, 0)
    return c.add(b.emit(Op.BoundedLogSoftmax, near, axis=axis), c.sub(gaps, near))


@rule(
    Op.GroupNorm, Op.InstanceNorm, Op.LayerNorm, when=on_cpu,
    fault="A normalization whose scale or bias comes at run time can crash the process.",
)  # fmt: skip
def run_time_norm_parameters(b: Editor, node: Node) -> Outputs:
    x, scale, bias = (*node.inputs, None)[:3]
    if not (x and scale) or all(parameter.is_constant for parameter in node.inputs[1:]):
        return None
    require(x.is_float, "the CPU backend needs a quantized normalization's parameters constant")
    ones, zeros = (b.full(scale.shape, value, x.dtype) for value in (1, 0))
    y = b.emit(node.op, x, ones, zeros, shape=x.shape, **node.params)
    return add(b, multiply(b, y, scale), bias)
