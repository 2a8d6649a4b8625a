"""Finds cheap nodes whose result decides a shape, which half precision could tip over."""

from __future__ import annotations

from collections.abc import Sequence

from qnn_ep.compiler.partition.cost import COST_OF_A_CALL, is_heavy, work
from qnn_ep.compiler.partition.lowering import Lowered, Lowering
from qnn_ep.ir.source.slicing import needed_for

_REASON = "it is cheap, and in half precision its rounding could change a shape further on"


def deciding_a_shape(lowering: Lowering, pieces: Sequence[Sequence[Lowered]]) -> dict[Lowered, str]:
    reasons: dict[Lowered, str] = {}
    deciding = set(needed_for(lowering.shape_operands, lowering.graph.nodes))
    for piece in pieces:
        if lowering.rewriter.target.is_htp and any(map(is_heavy, piece)):
            tail = [item for item in _light_tail(piece) if item.unit.root in deciding]
            if work(tail) <= COST_OF_A_CALL:
                reasons |= dict.fromkeys(tail, _REASON)
    return reasons


def _light_tail(piece: Sequence[Lowered]) -> list[Lowered]:
    """The units that no heavy unit of the piece reads from, directly or not."""
    needed: set[str] = set()
    tail = []
    for item in reversed(piece):
        if is_heavy(item) or not needed.isdisjoint(item.graph.outputs):
            needed.update(item.graph.inputs)
        else:
            tail.append(item)
    return tail
