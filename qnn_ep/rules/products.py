"""Matrix products that HTP miscomputes."""

from __future__ import annotations

from qnn_ep.lowering import Emitter, Op, Tensor
from qnn_ep.passes.legalize import graph_rule, is_plain, on_htp
from qnn_ep.passes.rewrite import rewrite
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.target import Target


@graph_rule(
    when=on_htp,
    quirk="A float FullyConnected is wrong, or fails to finalize, when its result is reshaped to "
    "[batch, rows, heads, width] with as many heads as batch items or rows, or a tiny width.",
)
def product_split_into_heads(graph: Graph, target: Target) -> Graph:
    """The product becomes a MatMul, which HTP does not merge with the Reshape."""
    readers = graph.readers()

    def is_misread(y: Tensor, rows: int) -> bool:
        shape = y.stored_shape
        if len(shape) >= 4 and y.size != rows * shape[-1]:
            length, heads, width = shape[-3:]
            if length * heads == rows or length == heads or width <= 4:
                return True
        views = (node for node in readers[y] if node.op in (Op.Reshape, Op.Cast))
        return any(is_misread(node.output, rows) for node in views)

    def step(b: Emitter, node: Node) -> Tensor | None:
        if node.op is not Op.FullyConnected or not is_plain(node):
            return None
        x, w, *bias = node.inputs
        if x.rank != 2 or not is_misread(node.output, x.shape[0]):
            return None
        return b.emit_into(Op.MatMul, [x, b.transpose(w, (1, 0)), *bias], node.outputs)[0]

    return rewrite(graph, target, step)
