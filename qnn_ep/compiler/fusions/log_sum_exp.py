"""The logarithm of a sum of exponentials, which overflows half precision when spelled out."""

from __future__ import annotations

from qnn_ep.compiler.fusions.matcher import Match, OneOf, fusion
from qnn_ep.compiler.fusions.matcher import OnnxPattern as P
from qnn_ep.ir.source import SourceNode

_TERMS = P("Exp", "x")
_SUM = OneOf(P("ReduceSum", _TERMS, name="sum"), P("ReduceSum", _TERMS, "axes", name="sum"))


@fusion(P("Log", _SUM))
def log_sum_exp(match: Match) -> list[SourceNode]:
    total = match.node("sum")
    inputs = (match["x"], *total.inputs[1:])
    return [SourceNode("ReduceLogSumExp", inputs, match.root.outputs, total.attributes)]
