"""Joins lowered units into one QNN graph, and compiles it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from qnn_ep.backend.executable import Executable
from qnn_ep.backend.program import Port, Variant
from qnn_ep.compiler.partition.lowering import Lowered
from qnn_ep.ir.graph import Graph
from qnn_ep.ir.source import SourceGraph


def join(source: SourceGraph, group: Sequence[Lowered]) -> Graph:
    """The graph whose inputs and outputs are the values that cross the group's edge."""
    members = {node for item in group for node in item.unit.members}
    made = {name: y for item in group for name, y in item.graph.outputs.items()}
    inputs = {
        name: x
        for item in group
        for name, x in item.graph.inputs.items()
        if name not in made and not source.values[name].is_constant
    }
    outputs = {
        name: y
        for name, y in made.items()
        if name in source.output_names or not members.issuperset(source.readers[name])
    }
    nodes = [node for item in group for node in item.graph.nodes]
    return Graph(inputs, outputs, nodes, tuple(each for item in group for each in item.graph.trace))


def make_variant(
    source: SourceGraph, joined: Graph, prepared: Graph, compile: Callable[[Graph], Executable]
) -> Variant:
    inputs = {}
    for name, x in joined.inputs.items():
        reader = source.readers[name][0].label
        inputs[name] = Port(x.shape, x.dtype, f"tensor '{name}' (read by node '{reader}')")
    outputs = {}
    for name, y in joined.outputs.items():
        label = f"tensor '{name}' (made by node '{source.producers[name].label}')"
        fixed = None if name in prepared.outputs else y.value.tobytes()
        outputs[name] = Port(y.shape, y.dtype, label, fixed)
    return Variant(compile(prepared) if prepared.outputs else None, inputs, outputs, prepared.trace)


def unportable_values(joined: Graph, prepared: Graph) -> set[str]:
    """The inputs and outputs that only this provider's host code could feed or read."""
    edges = ((joined.inputs, prepared.inputs), (joined.outputs, prepared.outputs))
    converted = {
        name
        for declared, actual in edges
        for name, x in actual.items()
        if x.stored_dtype != declared[name].dtype
    }
    return converted | (joined.outputs.keys() - prepared.outputs.keys())
