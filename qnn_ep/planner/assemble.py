"""Joins lowered units into one QNN graph, and compiles it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from qnn_ep.options import Options
from qnn_ep.passes.boundary import add_boundary
from qnn_ep.passes.legalize import Legalizer
from qnn_ep.planner.lower import Lowered
from qnn_ep.planner.pipeline import optimize
from qnn_ep.qnn.graph import Graph
from qnn_ep.runtime.compiler import Executable
from qnn_ep.runtime.program import Port, Variant
from qnn_ep.source import SourceGraph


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
    return Graph(inputs, outputs, [node for item in group for node in item.graph.nodes])


def prepare(joined: Graph, legalizer: Legalizer, options: Options) -> Graph:
    """The graph as the backend gets it."""
    live = {name: x for name, x in joined.inputs.items() if not x.is_constant}
    optimized = optimize(Graph(live, joined.outputs, joined.nodes), legalizer, options)
    return add_boundary(optimized, joined.outputs, legalizer)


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
    return Variant(compile(prepared) if prepared.outputs else None, inputs, outputs)


def unportable_values(joined: Graph, prepared: Graph) -> set[str]:
    """The inputs and outputs that need our host's help, which another QNN client would not give."""
    edges = ((joined.inputs, prepared.inputs), (joined.outputs, prepared.outputs))
    converted = {
        name
        for declared, actual in edges
        for name, x in actual.items()
        if x.stored_dtype != declared[name].dtype
    }
    return converted | (joined.outputs.keys() - prepared.outputs.keys())
