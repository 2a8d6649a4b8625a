"""Things in a model that run without complaint, and give wrong or slow results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from qnn_ep._util.text import count
from qnn_ep.compiler.optimize.low_bit import MANY_WEIGHTS
from qnn_ep.ir.source import PACKED, SourceNode
from qnn_ep.ir.source.kinds import PRODUCTS
from qnn_ep.ir.source.slicing import backward_slice
from qnn_ep.tools.diagnose.placement import NodeMap
from qnn_ep.tools.model.arithmetic import MOVEMENT, QUANTIZATION
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode
from qnn_ep.tools.results import quoted

_LEAST_MASK = 1000.0  # No score is this far below zero unless it has been masked.
_COARSE_SCORES = 0.1  # A step that moves a Softmax's results by a tenth.
_LOOK_BACK = 40  # Nodes to search for a mask's constant.
_MANY_PARTITIONS = 4


@dataclass(frozen=True, slots=True)
class Trap:
    kind: str
    message: str
    nodes: tuple[str, ...]


def find_traps(graph: OnnxGraph, placement: NodeMap) -> list[Trap]:
    checks = (_mask_in_range, _quantized_in_float, _expanded_weights, _many_partitions)
    return [trap for check in checks for trap in check(graph, placement)]


def _mask_in_range(graph: OnnxGraph, placement: NodeMap) -> Iterator[Trap]:
    found = []
    for node in graph.nodes:
        if node.op == "QuantizeLinear" and (scale_and_low := _range_of(graph, node)):
            scale, low = scale_and_low
            if low < -_LEAST_MASK and scale > _COARSE_SCORES and _feeds_softmax(graph, node):
                found.append((graph.producers.get(node.reads[0], node), scale, low))
    if found:
        node, scale, low = found[0]
        names = tuple(node.label for node, _, _ in found)
        mask = _mask_constant(graph, node)
        yield Trap(
            "mask_in_range",
            f"A mask constant{mask} has swallowed the quantization range of {quoted(names)}: it "
            f"reaches {low:.3g}, so the scores before Softmax move in steps of {scale:.3g}. "
            "Change the constant to about -100 and quantize again.",
            names,
        )


def _range_of(graph: OnnxGraph, node: OnnxNode) -> tuple[float, float] | None:
    """The step and the lowest value of a QuantizeLinear with one constant scale."""
    scale = graph.constant(node.reads[1])
    zero = graph.constant(node.reads[2]) if len(node.reads) > 2 else None
    if scale is None or zero is None or scale.size != 1 or zero.dtype.kind not in "iu":
        return None
    return float(scale.item()), float(scale.item()) * (np.iinfo(zero.dtype).min - int(zero.item()))


def _feeds_softmax(graph: OnnxGraph, node: OnnxNode) -> bool:
    pending = [node]
    for each in pending:
        for reader in graph.readers[each.outputs[0]]:
            if reader.op in ("Softmax", "LogSoftmax"):
                return True
            if reader.op in MOVEMENT and reader.op != "QuantizeLinear" and reader not in pending:
                pending.append(reader)
            elif reader.op == "QuantizeLinear" and each.op not in QUANTIZATION:
                pending.append(reader)  # The same range again, after a Reshape.
    return False


def _mask_constant(graph: OnnxGraph, node: OnnxNode) -> str:
    for each in backward_slice([node], graph.producers)[:_LOOK_BACK]:
        for name in each.reads[:1] if each.op in QUANTIZATION else each.reads:
            value = graph.constant(name)
            if value is not None and value.dtype.kind == "f" and (value < -_LEAST_MASK).any():
                return f" ('{name}', {value.min():.3g})"
    return ""


def _quantized_in_float(graph: OnnxGraph, placement: NodeMap) -> Iterator[Trap]:
    def is_in_float(node: SourceNode) -> bool:
        readers = [reader for y in node.outputs for reader in placement.readers[y]]
        source = placement.producers.get(node.inputs[0]) if node.inputs else None
        return (
            node.op not in QUANTIZATION
            and source is not None
            and source.node.op == "DequantizeLinear"
            and {reader.op for reader in readers} == {"QuantizeLinear"}
            and any("Quantize" in placement.qnn_ops[each.label] for each in (node, *readers))
        )

    names = tuple(p.name for p in placement.nodes if p.partition and is_in_float(p.node))
    if names:
        yield Trap(
            "quantized_in_float",
            f"Although quantized, {quoted(names)} will be computed in float, between a Dequantize "
            "and a Quantize. `qnn-ep profile` shows the cost.",
            names,
        )


def _expanded_weights(graph: OnnxGraph, placement: NodeMap) -> Iterator[Trap]:
    def low_bit_count(node: SourceNode) -> int:
        if node.op == "MatMulNBits":
            return int(node.attributes["K"] * node.attributes["N"])
        source = placement.producers.get(node.inputs[1]) if node.op in PRODUCTS else None
        if source is None or source.node.op != "DequantizeLinear":
            return 0
        stored = placement.values[source.node.inputs[0]]
        is_low_bit = stored.element_type in PACKED or source.node.attributes.get("block_size")
        return prod(stored.static_shape or ()) if is_low_bit else 0

    kept = {firing.node for firing in placement.trace if firing.rule == "low_bit_weights"}
    compiled = (p for p in placement.nodes if p.partition and placement.qnn_ops[p.node.label])
    expanded = (p for p in compiled if p.node.label not in kept)
    names = tuple(p.name for p in expanded if low_bit_count(p.node) >= MANY_WEIGHTS)
    if names:
        yield Trap(
            "expanded_weights",
            f"The low-bit weights of {quoted(names)} are expanded to 8 or 16 bits, since the "
            "backend has no form for them or, for many rows, a slower one. "
            "low_bit_weights=smallest takes that too.",
            names,
        )


def _many_partitions(graph: OnnxGraph, placement: NodeMap) -> Iterator[Trap]:
    partitions = {placed.partition for placed in placement.nodes} - {None}
    if len(partitions) >= _MANY_PARTITIONS:
        yield Trap(
            "many_partitions",
            f"Each of the {count(len(partitions), 'partition')} is a round trip to the NPU, so "
            "even a cause with little arithmetic costs time.",
            (),
        )
