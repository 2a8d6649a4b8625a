"""Matrix products that HTP miscomputes."""

from __future__ import annotations

from collections.abc import Iterator

from qnn_ep.compiler.rule import FINAL, Editor, Outputs, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor
from qnn_ep.compiler.workarounds.barriers import fusion_barrier
from qnn_ep.ir.graph import Node, is_unquantized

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


@rule(
    Op.FullyConnected,
    stage=FINAL,
    where=lambda node: is_unquantized(node) and node.inputs[0].rank == 2,
    when=on_htp,
    fault="A float FullyConnected is wrong, or fails to finalize, when its input or result is "
    "reshaped as [batch, rows, heads, width] with as many heads as batch items or rows, or with a "
    "width that is tiny or does not divide its own, or as a vector.",
)
def product_split_into_heads(b: Editor, node: Node) -> Outputs:
    """It becomes a MatMul, which HTP does not merge with a Reshape after it."""
    x, w, *bias = node.inputs
    after = list(_later_views(b, node.output))
    has_rows = x.shape[0] > 1 or any(view.shape[-1:] == (1,) for view in after)
    before = has_rows and any(_is_misread(view, x) for view in _earlier_views(b, x))
    if not before and not any(_is_misread(view, node.output) for view in after):
        return None
    x = fusion_barrier(b, x) if before else x
    return b.emit_into(Op.MatMul, [x, b.transpose(w, (1, 0)), *bias], node.outputs)


def _earlier_views(b: Editor, x: Tensor) -> Iterator[Tensor]:
    while (node := b.producers.get(x)) and node.op in _VIEWS:
        yield (x := node.inputs[0])


def _later_views(b: Editor, y: Tensor) -> Iterator[Tensor]:
    for node in b.readers(y):
        if node.op in _VIEWS:
            yield node.output
            yield from _later_views(b, node.output)
