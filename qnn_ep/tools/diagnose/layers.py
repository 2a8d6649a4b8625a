"""Cuts the user's model into layers: the pieces that the provider computes as one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qnn_ep.ir.tensor import Array
from qnn_ep.tools.diagnose.placement import NodeMap, PlacedNode
from qnn_ep.tools.model.arithmetic import QUANTIZATION, naming_rank
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode

_GLUE = {"Cast", "Convert", "Dequantize", "Quantize", "Reshape", "Transpose"}  # QNN's ops.


@dataclass(frozen=True, slots=True, eq=False)
class QuantizationSteps:
    """How a quantized tensor stands for real values."""

    scale: Array
    zero_point: Array
    axis: int

    def real(self, array: Array) -> Array:
        shape = [-1 if i == self.axis % max(array.ndim, 1) else 1 for i in range(array.ndim)]
        steps = array.astype(np.float64) - self.zero_point.reshape(shape)
        return np.asarray(steps * self.scale.reshape(shape))


@dataclass(frozen=True, slots=True, eq=False)
class Piece:
    """The nodes that make one tensor from the tensors of earlier pieces."""

    tensor: str
    aliases: tuple[str, ...]  # The names of its float forms. The first is shown.
    grid: QuantizationSteps | None
    nodes: tuple[OnnxNode, ...]  # With those that prepare its weights.
    main: OnnxNode
    op: str  # That of `main`, or the one that a spelled-out pattern was fused to.
    placed: tuple[PlacedNode, ...]  # The same nodes, as the provider saw them.

    @property
    def partition(self) -> str | None:
        return next((placed.partition for placed in self.placed if placed.partition), None)

    def real(self, array: Array) -> Array:
        return self.grid.real(array) if self.grid else array


def cut_into_pieces(graph: OnnxGraph, placement: NodeMap) -> list[Piece]:
    """The cuts are at the tensors that neither ONNX Runtime nor the provider fuses away."""
    tensors = dict.fromkeys(_edges(graph, placement))
    stops = {*tensors, *graph.from_shapes}
    pieces = []
    for tensor in tensors:
        nodes = graph.upstream(tensor, stops)
        live = [node for node in nodes if not graph.static.issuperset(node.outputs)]
        main = max(reversed(live), key=lambda node: naming_rank(node.op))
        placed = placement.upstream(tensor, stops)
        op = main.op
        if sum(naming_rank(node.op) >= naming_rank(op) for node in live) > 1:
            made = {kind for each in placed for kind in placement.qnn_ops[each.node.label]} - _GLUE
            op = made.pop() if len(made) == 1 else op
        aliases, grid = _float_forms(graph, tensor)
        pieces.append(Piece(tensor, aliases, grid, tuple(nodes), main, op, placed))
    return pieces


def _edges(graph: OnnxGraph, placement: NodeMap) -> Iterator[str]:
    inner = {
        name
        for unit in placement.units
        for node in unit
        for name in node.outputs
        if placement.readers[name] and all(reader in unit for reader in placement.readers[name])
    }
    for name in placement.producers:
        node = graph.producers.get(name)
        if node is None or name in graph.static or placement.values[name].dtype is None:
            continue
        readers = {reader.op for reader in graph.readers[name]}
        is_between_q_and_dq = node.op == "DequantizeLinear" or readers == {"QuantizeLinear"}
        if (
            name in graph.outputs
            or node.is_random
            or (readers and name not in inner and not is_between_q_and_dq)
        ):
            yield name


def _float_forms(graph: OnnxGraph, tensor: str) -> tuple[tuple[str, ...], QuantizationSteps | None]:
    maker = graph.producers[tensor]
    quantizers = [maker] if maker.op == "QuantizeLinear" else []
    readers = (node for node in graph.readers[tensor] if node.reads[0] == tensor)
    dequantizers = [node for node in readers if node.op == "DequantizeLinear"]
    for node in (*quantizers, *dequantizers):
        if grid := steps_of(graph, node):
            names = [*(q.reads[0] for q in quantizers), *(dq.outputs[0] for dq in dequantizers)]
            return tuple(sorted(names, key=lambda name: name not in graph.outputs)), grid
    return (tensor,), None


def steps_of(graph: OnnxGraph, node: OnnxNode) -> QuantizationSteps | None:
    """Of a QuantizeLinear or DequantizeLinear that has constant scales, and no blocks."""
    if node.op not in QUANTIZATION:
        return None
    scale = graph.constant(node.reads[1])
    zero = graph.constant(node.reads[2]) if len(node.reads) > 2 else np.zeros(())
    if scale is None or zero is None or node.attributes.get("block_size"):
        return None
    return QuantizationSteps(
        scale.astype("f8"), np.asarray(zero, "f8"), node.attributes.get("axis", 1)
    )
