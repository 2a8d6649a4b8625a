"""The passes that a whole partition goes through, in order."""

from __future__ import annotations

from collections.abc import Callable

from qnn_ep import rewrites
from qnn_ep.options import Options
from qnn_ep.passes.cleanup import clean_up
from qnn_ep.passes.conversions import cancel_conversions
from qnn_ep.passes.layout import optimize_layout
from qnn_ep.passes.legalize import Legalizer
from qnn_ep.qnn.graph import Graph


def optimize(graph: Graph, legalizer: Legalizer, options: Options) -> Graph:
    """Every node of `graph` is legal, and so is every node of the result."""
    graph = clean_up(cancel_conversions(graph, legalizer), legalizer)
    passes: list[Callable[[Graph, Legalizer], Graph]] = [optimize_layout]
    if legalizer.target.is_htp:
        passes += rewrites.chosen(options.rewrites)
    for run in passes:
        if (changed := run(graph, legalizer)) is not graph:
            graph = clean_up(changed, legalizer)
    return graph
