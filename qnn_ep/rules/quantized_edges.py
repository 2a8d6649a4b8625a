"""HTP's faults where a quantized tensor enters or leaves a graph."""

from __future__ import annotations

from qnn_ep.lowering import Emitter, Op, Tensor
from qnn_ep.passes.apart import recomputed
from qnn_ep.passes.conversions import convert
from qnn_ep.passes.legalize import graph_rule, on_htp
from qnn_ep.passes.rewrite import rewrite, without_dead_nodes
from qnn_ep.qnn.encodings import Grid
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.target import Target
from qnn_ep.qnn.tensor import Shape


@graph_rule(
    when=on_htp,
    quirk="With a Reshape between a Convert and the graph's edge, signed values are off by half "
    "their range. An 8-bit input that is widened for a product fails to finalize.",
)
def conversions_at_the_edge(graph: Graph, target: Target) -> Graph:
    if not any(node.op is Op.Convert for node in graph.nodes):
        return graph
    producers = graph.producers()
    inputs, outputs = set(graph.inputs.values()), set(graph.outputs.values())

    def before_reshapes(x: Tensor) -> Tensor:
        while (node := producers.get(x)) and node.op is Op.Reshape:
            x = node.inputs[0]
        return x

    def converted(b: Emitter, x: Tensor, like: Tensor) -> Tensor | None:
        if not (x.encoding and like.encoding):
            return None
        return b.emit_into(Op.Convert, [x], [like.like(x.shape)])[0]

    def step(b: Emitter, node: Node) -> Tensor | None:
        x, y = node.inputs[0], node.output
        if node.op is Op.Convert and x.encoding and y.encoding and before_reshapes(x) in inputs:
            source = before_reshapes(x)
            if x.dtype.itemsize < y.dtype.itemsize:
                return converted(b, _set_apart(b, source, x.shape), y)
            if x is source:
                return None
            early = converted(b, source, y)
            return early and b.emit_into(Op.Reshape, [early], [y])[0]
        if node.op is Op.Reshape and y in outputs and y.dtype.kind == "i":
            last = producers.get(before_reshapes(y))
            if last and last.op is Op.Convert:
                return converted(b, b.reshape(last.inputs[0], y.shape), y)
        return None

    return without_dead_nodes(rewrite(graph, target, step))


def _set_apart(b: Emitter, x: Tensor, shape: Shape) -> Tensor:
    """The same values, from an op that is not merged into the graph's input."""
    return recomputed(b, b.reshape(convert(b, x, Grid.of(x).unsigned()), shape))
