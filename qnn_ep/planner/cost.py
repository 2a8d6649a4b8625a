"""Finds the work that is better left on the CPU, although the NPU could do it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from qnn_ep.planner.assemble import join
from qnn_ep.planner.lower import Lowered, Lowering
from qnn_ep.qnn.ops import Op
from qnn_ep.source import SourceGraph, SourceNode

# What the NPU is for. A piece that has one of these is always worth it.
_PRODUCTS = {
    Op.Conv2d, Op.Conv3d, Op.DepthWiseConv2d, Op.FullyConnected, Op.MatMul, Op.TransposeConv2d,
    Op.TransposeConv3d,
}  # fmt: skip
_FREE = {Op.Cast, Op.Dequantize, Op.Quantize, Op.Reshape}
# In units of one element through one op on the CPU. These are judgements, not measurements.
_COST_OF_A_CALL = 100_000
_COST_OF_A_CROSSING_ELEMENT = 2


_TOO_LITTLE = "too little work lies here to pay for crossing to the NPU and back"
_DECIDES_A_SHAPE = "it is cheap, and in half precision its rounding could change a shape further on"


def better_on_cpu(lowering: Lowering, groups: Sequence[Sequence[Lowered]]) -> dict[Lowered, str]:
    """Each connected piece of a group is judged by itself."""
    graph = lowering.graph
    reasons: dict[Lowered, str] = {}
    deciding = _ancestors(graph, lowering.shape_operands)
    for piece in (piece for group in groups for piece in _pieces(group)):
        if any(map(_has_product, piece)):
            tail = [item for item in _after_the_last_product(piece) if item.unit.root in deciding]
            if _work(tail) <= _COST_OF_A_CALL and lowering.legalizer.target.is_htp:
                reasons |= dict.fromkeys(tail, _DECIDES_A_SHAPE)
        else:
            joined = join(graph, piece)
            crossing = sum(x.size for x in (*joined.inputs.values(), *joined.outputs.values()))
            if _work(piece) <= _COST_OF_A_CALL + _COST_OF_A_CROSSING_ELEMENT * crossing:
                reasons |= dict.fromkeys(piece, _TOO_LITTLE)
    return reasons


def _has_product(item: Lowered) -> bool:
    return any(n.op in _PRODUCTS or n.op.package != Op.MatMul.package for n in item.graph.nodes)


def _work(units: Sequence[Lowered]) -> int:
    nodes = (node for item in units for node in item.graph.nodes if node.op not in _FREE)
    return sum(max(x.size for x in (*n.inputs, *n.outputs) if not x.is_constant) for n in nodes)


def _ancestors(graph: SourceGraph, values: Collection[str]) -> set[SourceNode]:
    needed, found = set(values), set()
    for node in reversed(graph.nodes if values else ()):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            found.add(node)
    return found


def _after_the_last_product(piece: Sequence[Lowered]) -> list[Lowered]:
    """The units that no product of the piece reads from, directly or not."""
    needed: set[str] = set()
    tail = []
    for item in reversed(piece):
        if _has_product(item) or not needed.isdisjoint(item.graph.outputs):
            needed.update(item.graph.inputs)
        else:
            tail.append(item)
    return tail


def _pieces(group: Sequence[Lowered]) -> list[list[Lowered]]:
    leader = {item: item for item in group}

    def find(item: Lowered) -> Lowered:
        while leader[item] is not item:
            leader[item] = leader[leader[item]]
            item = leader[item]
        return item

    makers = {name: item for item in group for name in item.graph.outputs}
    for item in group:
        for name in item.graph.inputs.keys() & makers.keys():
            leader[find(item)] = find(makers[name])
    pieces: dict[Lowered, list[Lowered]] = {}
    for item in group:
        pieces.setdefault(find(item), []).append(item)
    return list(pieces.values())
