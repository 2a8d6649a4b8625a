"""What exporters spell out around a Softmax: its normalizer, and a test for NaN."""

from __future__ import annotations

from qnn_ep.compiler.fusions.matcher import Match, OneOf, fusion
from qnn_ep.compiler.fusions.matcher import OnnxPattern as P
from qnn_ep.ir.source import SourceNode

_TERMS = P("Exp", "x")
_SUM = OneOf(P("ReduceSum", _TERMS, name="sum"), P("ReduceSum", _TERMS, "axes", name="sum"))


@fusion(P("Log", _SUM))
def log_sum_exp(match: Match) -> list[SourceNode]:
    """Spelled out, it overflows half precision."""
    total = match.node("sum")
    inputs = (match["x"], *total.inputs[1:])
    return [SourceNode("ReduceLogSumExp", inputs, match.root.outputs, total.attributes)]


@fusion(P("IsNaN", "x"))
def nan_after_softmax(match: Match) -> list[SourceNode] | None:
    """A probability is never infinite or large, so on any backend only NaN differs from itself."""
    producer, result = match.graph.producers.get(match["x"]), match.root.outputs[0]
    if producer is None or producer.op != "Softmax":
        return None
    same = f"{result}/same"
    return [SourceNode("Equal", (match["x"],) * 2, (same,)), SourceNode("Not", (same,), (result,))]
