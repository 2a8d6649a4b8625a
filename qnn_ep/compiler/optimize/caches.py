"""Attention on a cache and its new rows, without putting the two together."""

from __future__ import annotations

from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, rule
from qnn_ep.compiler.toolkit import Op
from qnn_ep.ir.graph import Node

_FEW_QUERIES, _LONG_CACHE = 16, 256  # Outside these, the estimate shows no gain.
_LEAST_FACTOR = 1 / 32  # A smaller one could take queries below the range of half precision.


@rule(Op.MatMul, stage=OPTIMIZE, part_of="cache_in_place")
def scaled_queries(b: Editor, node: Node) -> Outputs:
    """Scales a few queries instead of a long cache, which may be transposed before or after."""
    x, y = node.inputs[0], node.output
    if len(node.inputs) != 2 or not y.is_float or x.rank < 2:
        return None
    if x.shape[-2] > _FEW_QUERIES or y.shape[-1] < _LONG_CACHE:
        return None
    scaling, move = b.sole_producer(node.inputs[1]), None
    if scaling and scaling.op is Op.Transpose:
        scaling, move = b.sole_producer(scaling.inputs[0]), scaling
    if not scaling or scaling.op is not Op.ElementWiseMultiply:
        return None
    keys, factor = scaling.inputs
    if keys.shape != scaling.output.shape or not factor.is_constant or factor.size != 1:
        return None
    if not _LEAST_FACTOR <= factor.value.item() <= 1:
        return None
    keys = b.remake(move, [keys], move.output) if move else keys
    return b.reemit(node, [b.emit(Op.ElementWiseMultiply, x, b.reshape(factor, ())), keys])


@rule(
    Op.MatMul, stage=OPTIMIZE, tuned=True,
    condition="Float; up to 16 queries, and a cache from 256 rows whose Concat nothing else reads.",
)  # fmt: skip
def cache_in_place(b: Editor, node: Node) -> Outputs:
    """Multiplies by a cache and by its new rows apart, so that the cache is not copied."""
    x, y = node.inputs[0], node.output
    if len(node.inputs) != 2 or node.params.get("transpose_in0") or not y.is_float:
        return None
    if x.rank < 2 or x.shape[-2] > _FEW_QUERIES:
        return None
    operand, maker = node.inputs[1], b.sole_producer(node.inputs[1])
    while maker and maker.op is Op.Reshape and maker.inputs[0].shape[-2:] == operand.shape[-2:]:
        maker = b.sole_producer(maker.inputs[0])
    if not maker or maker.op is not Op.Concat or len(maker.inputs) != 2:
        return None
    if maker.params["axis"] != maker.output.rank - 2 or maker.inputs[0].shape[-2] < _LONG_CACHE:
        return None
    parts = [b.reshape(part, (*operand.shape[:-2], *part.shape[-2:])) for part in maker.inputs]
    if node.params.get("transpose_in1"):
        likes = (y.like((*y.shape[:-1], part.shape[-2])) for part in parts)
        scores = [b.remake(node, [x, part], like) for part, like in zip(parts, likes, strict=True)]
        return b.concat(scores, y.rank - 1)
    rows = parts[0].shape[-2]
    weights = b.slice(x, -1, 0, rows), b.slice(x, -1, rows, None)
    terms = (b.remake(node, pair, y) for pair in zip(weights, parts, strict=True))
    return b.emit(Op.ElementWiseAdd, *terms)
