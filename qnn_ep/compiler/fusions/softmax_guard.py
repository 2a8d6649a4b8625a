"""The test for NaN that exporters put after the Softmax of attention."""

from __future__ import annotations

from qnn_ep.compiler.fusions.matcher import Match, OnnxPattern, fusion
from qnn_ep.ir.source import SourceNode


@fusion(OnnxPattern("IsNaN", "x"))
def nan_after_softmax(match: Match) -> list[SourceNode] | None:
    """A probability is never infinite or large, so on any backend only NaN differs from itself."""
    producer, result = match.graph.producers.get(match["x"]), match.root.outputs[0]
    if producer is None or producer.op != "Softmax":
        return None
    same = f"{result}/same"
    return [SourceNode("Equal", (match["x"],) * 2, (same,)), SourceNode("Not", (same,), (result,))]
