"""Activations that exporters spell out."""

from __future__ import annotations

from math import sqrt

from qnn_ep.passes.fuse import Match, OneOf, Operand, fusion
from qnn_ep.passes.fuse import Pattern as P
from qnn_ep.source import SourceNode


def _half_x_times(factor: Operand) -> tuple[P, ...]:
    return (
        P("Mul", P("Mul", "x", factor), 0.5),
        P("Mul", P("Mul", "x", 0.5), factor),
        P("Mul", "x", P("Mul", factor, 0.5)),
    )


_ERF = P("Erf", OneOf(P("Div", "x", sqrt(2)), P("Mul", "x", sqrt(0.5))))


@fusion(*_half_x_times(P("Add", _ERF, 1.0)))
def gelu(match: Match) -> list[SourceNode]:
    return [SourceNode("Gelu", (match["x"],), match.root.outputs)]
