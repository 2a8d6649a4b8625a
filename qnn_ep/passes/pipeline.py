"""The passes that a whole partition goes through, in order."""

from __future__ import annotations

from qnn_ep.options import Options
from qnn_ep.passes.cleanup import clean_up
from qnn_ep.passes.layout import optimize_layout
from qnn_ep.passes.legalize import Legalizer
from qnn_ep.qnn.graph import Graph


def optimize(graph: Graph, legalizer: Legalizer, options: Options) -> Graph:
    """Every node of `graph` is legal, and so is every node of the result."""
    return clean_up(optimize_layout(clean_up(graph, legalizer), legalizer), legalizer)
