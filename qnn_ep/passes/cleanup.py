"""Drops what a partition does not need: repeated nodes, chains of moves, and dead code."""

from __future__ import annotations

from typing import Any

from qnn_ep.lowering import Op
from qnn_ep.passes.legalize import Legalizer
from qnn_ep.passes.rewrite import is_move, substituted, without_dead_nodes
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.tensor import Tensor


def clean_up(graph: Graph, legalizer: Legalizer) -> Graph:
    replacements: dict[Tensor, Tensor] = {}
    moves: dict[Tensor, Node] = {}
    seen: dict[tuple[Any, ...], Node] = {}
    for original in graph.nodes:
        node = substituted(original, replacements)
        if is_move(node):
            merged = _merged(moves.get(node.inputs[0]), node)
            if _is_identity(merged):
                replacements[node.output] = merged.inputs[0]
                continue
            if merged is not node and legalizer.accepts(merged):
                node = merged
            moves[node.output] = node
        key = node.op, node.inputs, tuple(node.params.items()), tuple(map(_kind, node.outputs))
        if (first := seen.setdefault(key, node)) is not node:
            replacements.update(zip(node.outputs, first.outputs, strict=True))
    outputs = {name: replacements.get(y, y) for name, y in graph.outputs.items()}
    return without_dead_nodes(Graph(graph.inputs, outputs, list(seen.values())))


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
    in_order = list(perm := move.params.get("perm", ())) == sorted(perm)
    return in_order and x.shape == y.shape


def _kind(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stored_dtype, x.encoding
