"""Grouped-query attention, without repeating the keys and values that heads share."""

from __future__ import annotations

from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, rule
from qnn_ep.compiler.toolkit import Op, Tensor
from qnn_ep.ir.graph import Node, is_move
from qnn_ep.ir.ops import Layout

_LAST_TWO_SWAPPED = (0, 1, 3, 2)
_FEW_QUERIES = 16  # With more, regrouping the scores costs more than repeating the keys.


@rule(
    Op.MatMul, stage=OPTIMIZE, tuned=True,
    condition="A Tile repeats each head of the keys or values. Past 16 queries, a Concat takes "
    "its place.",
)  # fmt: skip
def grouped_queries(b: Editor, node: Node) -> Outputs:
    """Stacks the queries that share keys or values, instead of repeating those."""
    x, y = node.inputs[0], node.output
    if len(node.inputs) != 2 or any(node.params.values()) or y.rank != 4:
        return None
    if x.shape[:2] != y.shape[:2] or node.inputs[1].shape[:2] != y.shape[:2]:
        return None
    if not (shared := _unrepeated(b, node.inputs[1])):
        return None
    if x.shape[2] > _FEW_QUERIES:
        heads = [b.slice(shared, 1, h, h + 1) for h in range(shared.shape[1])]
        group = y.shape[1] // len(heads)
        return b.reemit(node, [x, b.concat([head for head in heads for _ in range(group)], 1)])
    stacked = b.reshape(x, (*shared.shape[:2], -1, x.shape[3]))
    like = y.like((*stacked.shape[:3], y.shape[3]))
    return b.reshape(b.remake(node, [stacked, shared], like), y.shape)


def _unrepeated(b: Editor, x: Tensor) -> Tensor | None:
    """`x` with one head of each run of equal ones, if a Tile made them.

    It has the axes batch, heads (or groups and heads in a group), rows and columns.
    """
    if not (node := b.sole_producer(x)):
        return None
    source, *others = node.inputs
    if node.op is Op.Tile and source.encoding == x.encoding:
        only_heads = (*x.shape[:-3], 1, *x.shape[-2:]) == source.shape != x.shape
        return b.reshape(source, (x.shape[0], -1, *x.shape[-2:])) if only_heads else None
    if node.op is Op.Reshape and is_move(node):
        keeps_heads = source.rank == 5 and (source.shape[0], *source.shape[3:]) == (
            x.shape[0], *x.shape[2:],
        )  # fmt: skip
        return _unrepeated(b, source) if keeps_heads and x.rank == 4 else None
    is_swap = node.op is Op.Transpose and node.params["perm"] == _LAST_TWO_SWAPPED
    by_element = node.op.layout is Layout.ELEMENTWISE and source.shape == x.shape
    if not (is_swap or by_element) or not all(c.is_constant and c.size == 1 for c in others):
        return None
    if any(c.rank > 4 for c in others) or not (shared := _unrepeated(b, source)):
        return None
    return b.remake(node, [shared, *others], x.like((*shared.shape[:2], *x.shape[-2:])))
