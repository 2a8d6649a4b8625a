"""Asks HTP's own compiler for more effort, where that pays."""

from __future__ import annotations

from dataclasses import replace

from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.compiler.rule import graph_pass
from qnn_ep.ir.graph import Graph
from qnn_ep.ir.ops import CONTRACTIONS

_LONGEST_MODE = 3


@graph_pass(
    tuned=True,
    condition="Most products are quantized, and `htp_graph_finalization_optimization_mode` is 0. "
    "In float the mode can cost a quarter more cycles.",
)
def longer_finalize(graph: Graph, rewriter: Rewriter) -> Graph:
    """Finalizes in optimization mode 3, which takes about a tenth more time to open."""
    quantized = [bool(node.output.encoding) for node in graph.nodes if node.op in CONTRACTIONS]
    is_quantized = 2 * sum(quantized) > len(quantized)
    return replace(graph, optimization_mode=_LONGEST_MODE) if is_quantized else graph
