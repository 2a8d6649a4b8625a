"""Asks HTP's own compiler for more effort, where that pays."""

from __future__ import annotations

from dataclasses import replace

from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.compiler.rule import graph_pass
from qnn_ep.ir.graph import Graph, Node, is_move
from qnn_ep.ir.ops import CONTRACTIONS
from qnn_ep.ir.tensor import Tensor

LONGEST_MODE = 3
# A graph with many weights, and this many for each element that it computes, mostly waits for them.
_MANY_WEIGHTS, _FLOAT_BOUND, _QUANTIZED_BOUND = 2 << 20, 2, 8
_MANY_ROWS = 16
_LEAST_FLOAT_OPS = 16  # With fewer, there is little to put in a better order.


@graph_pass(
    tuned=True,
    condition="`htp_graph_finalization_optimization_mode` is 0, and most products are quantized or "
    "there are 16 ops. Not if the graph mostly waits for its weights, where the mode can cost a "
    "quarter more cycles: from 2 Mi weights not in blocks, and 2 for each element computed (8 if "
    "quantized). Nor with LPBQ weights on 16 rows or more.",
)
def longer_finalize(graph: Graph, rewriter: Rewriter) -> Graph:
    """Finalizes in optimization mode 3, which takes a tenth longer (twice with float blocks)."""
    products = [node for node in graph.nodes if node.op in CONTRACTIONS]
    is_quantized = 2 * sum(bool(node.output.encoding) for node in products) > len(products)
    if not is_quantized and len(graph.nodes) < _LEAST_FLOAT_OPS:
        return graph
    if any(map(_is_lpbq_on_many_rows, products)):
        return graph
    weights = sum(w.size for w in {node.inputs[1] for node in products} if _is_read_as_it_is(w))
    computed = sum(y.size for node in graph.nodes if not is_move(node) for y in node.outputs)
    bound = _QUANTIZED_BOUND if is_quantized else _FLOAT_BOUND
    if weights >= max(_MANY_WEIGHTS, bound * computed):
        return graph
    return replace(graph, optimization_mode=LONGEST_MODE)


def _is_lpbq_on_many_rows(node: Node) -> bool:
    """In a chat model's graph for prompts, the mode costs 60% more cycles."""
    encoding, y = node.inputs[1].encoding, node.output
    return bool(encoding and encoding.blocks and y.encoding and y.size >= _MANY_ROWS * y.shape[-1])


def _is_read_as_it_is(weights: Tensor) -> bool:
    """Blocks are expanded on the chip, and that work gains from a better order."""
    return weights.is_constant and not (weights.encoding and weights.encoding.blocks)
