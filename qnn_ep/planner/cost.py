"""Finds the work that is cheaper to leave on the CPU than to send to the NPU and back."""

from __future__ import annotations

from collections.abc import Sequence

from qnn_ep.planner.assemble import join
from qnn_ep.planner.lower import Lowered
from qnn_ep.qnn.ops import Op
from qnn_ep.source import SourceGraph

# What the NPU is for. A piece that has one of these is always worth it.
_PRODUCTS = {
    Op.Conv2d, Op.Conv3d, Op.DepthWiseConv2d, Op.FullyConnected, Op.MatMul, Op.TransposeConv2d,
    Op.TransposeConv3d,
}  # fmt: skip
_FREE = {Op.Cast, Op.Dequantize, Op.Quantize, Op.Reshape}
# In units of one element through one op on the CPU. These are judgements, not measurements.
_COST_OF_A_CALL = 100_000
_COST_OF_A_CROSSING_ELEMENT = 2


def cheap_units(graph: SourceGraph, group: Sequence[Lowered]) -> list[Lowered]:
    """Each connected piece of the group is judged by itself."""
    return [item for piece in _pieces(group) if _is_cheap(graph, piece) for item in piece]


def _is_cheap(graph: SourceGraph, piece: Sequence[Lowered]) -> bool:
    nodes = [node for item in piece for node in item.graph.nodes]
    if any(node.op in _PRODUCTS or node.op.package != Op.MatMul.package for node in nodes):
        return False
    work = sum(
        max(x.size for x in (*node.inputs, *node.outputs) if not x.is_constant)
        for node in nodes
        if node.op not in _FREE
    )
    joined = join(graph, piece)
    crossing = sum(x.size for x in (*joined.inputs.values(), *joined.outputs.values()))
    return work <= _COST_OF_A_CALL + _COST_OF_A_CROSSING_ELEMENT * crossing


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
