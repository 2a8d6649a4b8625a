"""The backends' faults where a quantized tensor enters or leaves a graph."""

from __future__ import annotations

from qnn_ep.compiler.quantize.conversions import convert
from qnn_ep.compiler.rule import FINAL, Editor, Outputs, on_cpu, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.workarounds.barriers import fusion_barrier
from qnn_ep.ir.encodings import Grid
from qnn_ep.ir.graph import Node
from qnn_ep.ir.tensor import FLOAT32


@rule(
    Op.Convert,
    Op.Reshape,
    stage=FINAL,
    where=lambda node: node.inputs[0].encoding and node.output.encoding,
    when=on_htp,
    fault="With a Reshape between a Convert and the graph's edge, signed values are off by half "
    "their range. An 8-bit input that is widened for a product fails to finalize.",
)
def conversions_at_the_edge(b: Editor, node: Node) -> Outputs:
    x, y = node.inputs[0], node.output
    source = x
    while (maker := b.producers.get(source)) and maker.op is Op.Reshape:
        source = maker.inputs[0]
    if node.op is Op.Reshape:
        is_signed_output = y.dtype.kind == "i" and y in b.graph.outputs.values()
        if is_signed_output and maker and maker.op is Op.Convert and maker.inputs[0].encoding:
            return _converted(b, b.reshape(maker.inputs[0], y.shape), y)
    elif source.encoding and source in b.graph.inputs.values():
        if x.dtype.itemsize < y.dtype.itemsize:
            unsigned = convert(b, source, Grid.of(source).unsigned())
            return _converted(b, fusion_barrier(b, b.reshape(unsigned, x.shape)), y)
        if x is not source:
            return b.emit_into(Op.Reshape, [_converted(b, source, y)], [y])
    return None


@rule(
    Op.Dequantize,
    stage=FINAL,
    where=lambda node: not node.inputs[0].is_constant,
    when=on_cpu,
    fault="Dequantize computes only in the first run, and then repeats that result.",
)
def dequantize_every_run(b: Editor, node: Node) -> Outputs:
    """Convert does compute, though it adds the zero point where it should subtract it."""
    x, c = node.inputs[0], Calc(b)
    grid = Grid.of(x)
    steps = b.emit(Op.ElementWiseRound, c.div(b.emit(Op.Convert, x, dtype=FLOAT32), grid.scale))
    return b.cast(c.mul(c.sub(steps, 2 * grid.zero_point), grid.scale), node.output.dtype)


def _converted(b: Editor, x: Tensor, like: Tensor) -> Tensor:
    return b.emit_into(Op.Convert, [x], [like.like(x.shape)])[0]
