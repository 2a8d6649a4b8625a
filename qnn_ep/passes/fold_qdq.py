"""Turns Dequantize, float op, Quantize into one quantized op.

Builders see only real values. Whatever does not fold here stays in float, which is still right.
"""

from __future__ import annotations

from qnn_ep.errors import Unsupported
from qnn_ep.lowering import Emitter, Op
from qnn_ep.passes.legalize import Legalizer
from qnn_ep.passes.rewrite import rewrite, without_dead_nodes
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.tensor import Tensor

_MOVES = (Op.Reshape, Op.Transpose)


def fold_qdq(graph: Graph, legalizer: Legalizer) -> Graph:
    """`graph` is the lowering of one unit."""
    if not any(node.op is Op.Quantize for node in graph.nodes):
        return graph
    producers = graph.producers()

    def stored(b: Emitter, x: Tensor) -> Tensor | None:
        """`x` as the quantized tensor that it was dequantized from."""
        if not x.is_float or x.quantized:
            return x.quantized or x
        node = producers.get(x)
        if node and node.op is Op.Dequantize:
            return node.inputs[0]
        if node and node.op in _MOVES and (source := stored(b, node.inputs[0])):
            return b.emit(node.op, source, shape=x.shape, **node.params)
        return None

    def quantized(b: Emitter, y: Tensor, like: Tensor) -> Tensor | None:
        """`y`, computed straight into the encoding of `like`."""
        node = producers.get(y)
        if node is None or len(node.outputs) > 1:
            return None
        if node.op is Op.Dequantize:
            same = (node.inputs[0].dtype, node.inputs[0].encoding) == (like.dtype, like.encoding)
            if same:
                return node.inputs[0]
            return b.emit_into(Op.Convert, node.inputs, [like.like(y.shape)])[0]
        if node.op in _MOVES:
            inputs = [quantized(b, node.inputs[0], like)]
        else:
            inputs = [stored(b, x) for x in node.inputs]
        present = [x for x in inputs if x is not None]
        if len(present) < len(inputs):
            return None
        return b.emit_into(node.op, present, [like.like(y.shape)], **node.params)[0]

    def step(b: Emitter, node: Node) -> Tensor | None:
        return quantized(b, node.inputs[0], node.output) if node.op is Op.Quantize else None

    try:
        return legalizer.legalize(without_dead_nodes(rewrite(graph, legalizer.target, step)))
    except Unsupported:
        return graph
