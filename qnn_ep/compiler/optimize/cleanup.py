"""Drops what a partition does not need: repeated nodes, chains of moves, and dead code."""

from __future__ import annotations

from typing import Any

from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.compiler.rule import graph_pass
from qnn_ep.compiler.toolkit import Op, Tensor
from qnn_ep.ir.graph import Graph, Node, is_move


@graph_pass()
def clean_up(graph: Graph, rewriter: Rewriter) -> Graph:
    replacements: dict[Tensor, Tensor] = {}
    moves: dict[Tensor, Node] = {}
    seen: dict[tuple[Any, ...], Node] = {}
    for original in graph.nodes:
        node = original.substituted(replacements)
        if is_move(node):
            merged = _merged(moves.get(node.inputs[0]), node)
            if _is_identity(merged):
                replacements[node.output] = merged.inputs[0]
                continue
            if merged is not node and rewriter.accepts(merged):
                node = merged
            moves[node.output] = node
        key = node.op, node.inputs, tuple(node.params.items()), tuple(map(_kind, node.outputs))
        if (first := seen.setdefault(key, node)) is not node:
            replacements.update(zip(node.outputs, first.outputs, strict=True))
    return graph.rebuilt(list(seen.values()), replacements)


def _merged(earlier: Node | None, node: Node) -> Node:
    """Two reshapes, or two transposes, as one."""
    if earlier is None or earlier.op is not node.op:
        return node
    params = node.params
    if node.op is Op.Transpose:
        params = {"perm": tuple(earlier.params["perm"][axis] for axis in params["perm"])}
    return Node(node.op, earlier.inputs, node.outputs, params, node.origin)


def _is_identity(move: Node) -> bool:
    x, y = move.inputs[0], move.output
    perm = list(move.params.get("perm", ()))
    return perm == sorted(perm) and x.shape == y.shape


def _kind(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stored_dtype, x.encoding
