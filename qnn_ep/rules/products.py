"""Matrix products that HTP miscomputes."""

from __future__ import annotations

from collections.abc import Iterator

from qnn_ep.lowering import Emitter, Op, Tensor
from qnn_ep.passes.apart import recomputed
from qnn_ep.passes.legalize import graph_rule, is_plain, on_htp
from qnn_ep.passes.rewrite import rewrite
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.target import Target

_VIEWS = (Op.Reshape, Op.Cast)


def _is_misread(view: Tensor, matrix: Tensor) -> bool:
    """Whether HTP can take this view of a matrix for an image of the same rows."""
    shape = view.stored_shape
    if len(shape) == 1:
        return matrix.shape[0] > 1 and matrix.shape[1] > 1
    if len(shape) < 4 or shape[-1] == matrix.shape[1]:
        return False
    length, heads, width = shape[-3:]
    is_split = width > 4 and matrix.shape[1] % width == 0
    return length * heads == matrix.shape[0] or length == heads or not is_split


@graph_rule(
    when=on_htp,
    quirk="A float FullyConnected is wrong, or fails to finalize, when its input or result is "
    "reshaped as [batch, rows, heads, width] with as many heads as batch items or rows, or with a "
    "width that is tiny or does not divide its own, or as a vector.",
)
def product_split_into_heads(graph: Graph, target: Target) -> Graph:
    """The product becomes a MatMul, which HTP does not merge with a Reshape after it."""
    producers, readers = graph.producers(), graph.readers()

    def earlier_views(x: Tensor) -> Iterator[Tensor]:
        while (node := producers.get(x)) and node.op in _VIEWS:
            yield (x := node.inputs[0])

    def later_views(y: Tensor) -> Iterator[Tensor]:
        for node in readers[y]:
            if node.op in _VIEWS:
                yield node.output
                yield from later_views(node.output)

    def step(b: Emitter, node: Node) -> Tensor | None:
        if node.op is not Op.FullyConnected or not is_plain(node):
            return None
        x, w, *bias = node.inputs
        if x.rank != 2:
            return None
        after = list(later_views(node.output))
        has_rows = x.shape[0] > 1 or any(view.shape[-1:] == (1,) for view in after)
        before = has_rows and any(_is_misread(view, x) for view in earlier_views(x))
        if not before and not any(_is_misread(view, node.output) for view in after):
            return None
        x = recomputed(b, x) if before else x
        return b.emit_into(Op.MatMul, [x, b.transpose(w, (1, 0)), *bias], node.outputs)[0]

    return rewrite(graph, target, step)
