"""Finds the work that is too little to pay for crossing to the NPU and back."""

from __future__ import annotations

from collections.abc import Sequence

from qnn_ep.compiler.partition.assemble import join
from qnn_ep.compiler.partition.lowering import Lowered
from qnn_ep.ir.ops import CONTRACTIONS, Op
from qnn_ep.ir.source import SourceGraph

_FREE = {Op.Cast, Op.Dequantize, Op.Quantize, Op.Reshape}
# In units of one element through one op on the CPU. These are judgements, not measurements.
COST_OF_A_CALL, _COST_OF_A_CROSSING_ELEMENT = 100_000, 2
_REASON = "too little work lies here to pay for crossing to the NPU and back"


def not_worth_crossing(
    graph: SourceGraph, pieces: Sequence[Sequence[Lowered]]
) -> dict[Lowered, str]:
    reasons: dict[Lowered, str] = {}
    for piece in pieces:
        if not any(map(is_heavy, piece)):
            joined = join(graph, piece)
            crossing = sum(x.size for x in (*joined.inputs.values(), *joined.outputs.values()))
            if work(piece) <= COST_OF_A_CALL + _COST_OF_A_CROSSING_ELEMENT * crossing:
                reasons |= dict.fromkeys(piece, _REASON)
    return reasons


def is_heavy(item: Lowered) -> bool:
    """Contractions are what the NPU is for, and so are the ops of a user's package."""
    return any(n.op in CONTRACTIONS or n.op.package != Op.MatMul.package for n in item.graph.nodes)


def work(units: Sequence[Lowered]) -> int:
    nodes = (node for item in units for node in item.graph.nodes if node.op not in _FREE)
    return sum(max(x.size for x in (*n.inputs, *n.outputs) if not x.is_constant) for n in nodes)
