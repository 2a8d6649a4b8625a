"""Normalizations that exporters spell out. Their squares overflow half precision."""

from __future__ import annotations

from qnn_ep.passes.fuse import Match, OneOf, fusion
from qnn_ep.passes.fuse import Pattern as P
from qnn_ep.source import SourceNode

_CENTRED = P("Sub", "x", P("ReduceMean", "x", name="mean"), name="centred")
_VARIANCE = P(
    "ReduceMean", OneOf(P("Pow", _CENTRED, 2.0), P("Mul", _CENTRED, _CENTRED)), name="variance"
)
_NORMALIZED = P("Div", _CENTRED, P("Sqrt", P("Add", _VARIANCE, "epsilon")))


@fusion(P("Add", P("Mul", _NORMALIZED, "scale"), "bias"))
def layer_norm(match: Match) -> list[SourceNode] | None:
    epsilon, rank = match.constant("epsilon"), match.rank("x")
    if epsilon is None or epsilon.size != 1 or rank is None:
        return None
    for name in ("mean", "variance"):
        attributes = match.node(name).attributes
        if attributes.get("axes") not in ((-1,), (rank - 1,)) or not attributes.get("keepdims", 1):
            return None
    inputs = match["x"], match["scale"], match["bias"]
    return [
        SourceNode("LayerNormalization", inputs, match.root.outputs, {"epsilon": epsilon.item()})
    ]
