"""Moving a quantized tensor from one grid to another, and cancelling moves that undo each other."""

from __future__ import annotations

from qnn_ep.lowering import Emitter, Op
from qnn_ep.passes.legalize import Legalizer
from qnn_ep.passes.rewrite import rewrite, without_dead_nodes
from qnn_ep.qnn.encodings import Grid
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.tensor import Tensor


def convert(b: Emitter, x: Tensor, grid: Grid) -> Tensor:
    """The real values of the quantized `x`, rounded to `grid`."""
    if (x.dtype, x.encoding) == (grid.dtype, grid.encoding):
        return x
    if x.is_constant:
        return grid.constant(x)
    return b.emit_into(Op.Convert, [x], [grid.tensor(x.shape)])[0]


def cancel_conversions(graph: Graph, legalizer: Legalizer) -> Graph:
    """Each unit computes unsigned and converts at its edges; between units, that cancels."""
    if not any(node.op is Op.Convert for node in graph.nodes):
        return graph
    originals: dict[Tensor, Tensor] = {}  # What a tensor was converted from, with nothing lost.

    def step(b: Emitter, node: Node) -> Tensor | None:
        x, y = node.inputs[0], node.output
        if node.op is not Op.Convert or x.is_constant or not (x.encoding and y.encoding):
            return None
        source = originals.get(x, x)
        if Grid.of(source) == Grid.of(y):
            return source
        if Grid.of(y).holds(Grid.of(source)):
            originals[y] = source
        if source is x or not legalizer.accepts(Node(Op.Convert, (source,), (y,), {})):
            return None
        return b.emit_into(Op.Convert, [source], [y])[0]

    return without_dead_nodes(rewrite(graph, legalizer.target, step))
