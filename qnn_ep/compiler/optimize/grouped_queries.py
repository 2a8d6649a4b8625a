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
    if not (shared := _unrepeated(b, node.inputs[1])) or shared.shape[1] % y.shape[0]:
        return None
    shared = b.reshape(shared, (y.shape[0], -1, *shared.shape[2:]))
    if x.shape[2] > _FEW_QUERIES:
        heads = [b.slice(shared, 1, h, h + 1) for h in range(shared.shape[1])]
        group = y.shape[1] // len(heads)
        return b.reemit(node, [x, b.concat([head for head in heads for _ in range(group)], 1)])
    stacked = b.reshape(x, (*shared.shape[:2], -1, x.shape[3]))
    like = y.like((*stacked.shape[:3], y.shape[3]))
    return b.reshape(b.remake(node, [stacked, shared], like), y.shape)


def _unrepeated(b: Editor, x: Tensor) -> Tensor | None:
    """The matrices of `x` in a stack, with one of each run of equal ones, if a Tile made those."""
    if x.rank < 3 or not (node := b.sole_producer(x)):
        return None
    source, *others = node.inputs
    if node.op is Op.Tile and source.encoding == x.encoding:
        only_heads = (*x.shape[:-3], 1, *x.shape[-2:]) == source.shape != x.shape
        return b.reshape(source, (1, -1, *x.shape[-2:])) if only_heads else None
    if node.op is Op.Reshape and is_move(node):
        return _unrepeated(b, source) if source.shape[-2:] == x.shape[-2:] else None
    swapped = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    is_swap = node.op is Op.Transpose and node.params["perm"] == swapped
    by_element = node.op.layout is Layout.ELEMENTWISE and source.shape == x.shape
    if not (is_swap or by_element) or not all(c.is_constant and c.size == 1 for c in others):
        return None
    if any(c.rank > 4 for c in others) or not (shared := _unrepeated(b, source)):
        return None
    params = {"perm": _LAST_TWO_SWAPPED} if is_swap else {}
    return b.remake(node, [shared, *others], x.like((*shared.shape[:2], *x.shape[-2:])), **params)
