"""Drops what a partition does not need: repeated nodes, chains of reshapes, and dead code."""

from __future__ import annotations

from typing import Any

from qnn_ep.lowering import Emitter, Op
from qnn_ep.passes.legalize import Legalizer
from qnn_ep.passes.rewrite import rewrite, without_dead_nodes
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.tensor import Tensor


def clean_up(graph: Graph, legalizer: Legalizer) -> Graph:
    reshaped_from: dict[Tensor, Tensor] = {}
    seen: dict[tuple[Any, ...], tuple[Tensor, ...]] = {}

    def step(b: Emitter, node: Node) -> tuple[Tensor, ...] | None:
        inputs = node.inputs
        if node.op is Op.Reshape and _kind(inputs[0])[1:] == _kind(node.output)[1:]:
            inputs = (reshaped_from.get(inputs[0], inputs[0]),)
            if inputs[0].shape == node.output.shape:
                return inputs
            reshaped_from[node.output] = inputs[0]
        key = node.op, inputs, tuple(node.params.items()), tuple(map(_kind, node.outputs))
        if key in seen:
            return seen[key]
        seen[key] = node.outputs
        if inputs == node.inputs:
            return None
        return b.emit_into(node.op, inputs, node.outputs, **node.params)

    return without_dead_nodes(rewrite(graph, legalizer.target, step))


def _kind(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stored_dtype, x.encoding
