"""Groups each node with the DequantizeLinear nodes before it and the QuantizeLinear ones after."""

from __future__ import annotations

from collections.abc import Collection

from qnn_ep.passes.unit import Unit
from qnn_ep.qnn.tensor import Encoding
from qnn_ep.source import SourceGraph, SourceNode

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


def group_qdq(
    graph: SourceGraph, units: list[Unit], untouchable: Collection[SourceNode]
) -> list[Unit]:
    """The units in order, with the Q and DQ nodes that belong to one moved into it."""
    free = {
        unit.root
        for unit in units
        if unit.steps == (unit.root,)
        and unit.root.op in (QUANTIZE, DEQUANTIZE)
        and unit.root not in untouchable
        and all(graph.values[name].is_constant for name in unit.root.inputs[1:] if name)
    }
    if not free:
        return units

    def widen(unit: Unit) -> Unit:
        sources = dict.fromkeys(graph.producers.get(n) for m in unit.members for n in m.inputs)
        before = tuple(
            node
            for node in sources
            if node and node in free and node.op == DEQUANTIZE
            if graph.sole_reader(node.outputs[0]) in unit.members
        )
        sinks = (graph.sole_reader(name) for name in unit.root.outputs if name)
        after = tuple(node for node in sinks if node and node in free and node.op == QUANTIZE)
        if not before:
            return unit
        fallback = (*map(Unit.of, before), *unit.fallback, *map(Unit.of, after))
        return Unit(
            unit.root,
            (*before, *unit.members, *after),
            (*before, *unit.steps, *after),
            fallback if unit.fallback else (),
        )

    def is_anchor(unit: Unit) -> bool:
        return unit.root.op != DEQUANTIZE and unit.root not in untouchable

    absorbed: set[SourceNode] = set()
    grouped = []
    for unit in units:
        if unit.root not in absorbed:
            grouped.append(widen(unit) if is_anchor(unit) else unit)
            absorbed.update(node for node in grouped[-1].members if node is not unit.root)
    return [unit for unit in grouped if unit.root not in absorbed]


def arrival_encoding(graph: SourceGraph, name: str) -> Encoding | None:
    """The encoding to declare a value with when it enters a partition: that of its readers."""
    found = set()
    for node in graph.readers[name]:
        if node.op != DEQUANTIZE or node.inputs[0] != name:
            return None
        scale, zero = (graph.constant(n) for n in (*node.inputs[1:], "")[:2])
        has_zero = len(node.inputs) > 2 and node.inputs[2]
        if scale is None or scale.size != 1 or (has_zero and zero is None):
            return None
        found.add(Encoding((float(scale.item()),), (0 if zero is None else int(zero.item()),)))
    return found.pop() if len(found) == 1 else None
