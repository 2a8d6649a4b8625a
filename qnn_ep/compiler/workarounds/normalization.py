"""Normalizations that a backend rejects or miscomputes."""

from __future__ import annotations

from qnn_ep.compiler.rule import Editor, Outputs, on_cpu, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.toolkit.maths import add, multiply, power, reduced
from qnn_ep.ir.chips import TILE_DEPTH
from qnn_ep.ir.graph import Node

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
    fault="RmsNorm on a last axis of up to 32 is wrong for many shapes of more than two axes.",
)  # fmt: skip
def rms_norm_of_heads(b: Editor, node: Node) -> Outputs:
    (x, *parameters), y = node.inputs, node.output
    if x.shape[-1] > TILE_DEPTH or x.size == x.width * x.shape[-1]:
        return None
    rows = b.reshape(x, (-1, x.shape[-1]))
    return b.reshape(b.remake(node, [rows, *parameters], y.like(rows.shape), axes=[1]), y.shape)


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
