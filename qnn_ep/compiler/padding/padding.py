"""A padded run as three ONNX graphs: the host's before, the padded one, and the host's after."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from qnn_ep.compiler.padding.host import HOST_NODES, after_checks
from qnn_ep.ir.source import SourceGraph, SourceNode, Value, array_value
from qnn_ep.ir.source.builder import GraphBuilder
from qnn_ep.ir.source.cpu import CpuGraph
from qnn_ep.ir.tensor import Array, Shape


@dataclass(eq=False)
class Padding:
    """`before` and `after` share their names, and the source's inputs keep theirs.

    `before` fails on sizes that `graph` does not serve. Either may fail on an index out of range.
    """

    shapes: Mapping[str, tuple[Shape, Shape]]  # The least and the most of each input.
    before: SourceGraph
    graph: SourceGraph
    after: SourceGraph
    host_names: Mapping[str, str]  # For the inputs and outputs of `graph`.
    outputs: Mapping[str, str]  # For each of the source's, the host's value.
    checks: tuple[str, ...]  # The host's values that are only there to fail, and else are 0.

    @property
    def has_open_sizes(self) -> bool:
        return any(least != most for least, most in self.shapes.values())

    def start(self, values: Mapping[str, Value]) -> tuple[dict[str, Value], dict[str, Value]]:
        """On the CPU provider: the host's values so far, and those that `graph` reads."""
        host = _with_results(self.before, {**self.before.values, **values})
        fed = {name: host[self.host_names[name]] for name in self.graph.inputs}
        return host, {**self.graph.values, **fed}

    def finish(self, host: Mapping[str, Value], results: Mapping[str, Array]) -> dict[str, Array]:
        given = {self.host_names[name]: array_value(name, y) for name, y in results.items()}
        made = _with_results(self.after, {**host, **given})
        return {name: made[value].tensor for name, value in self.outputs.items()}

    def joined(self, source: SourceGraph) -> SourceGraph:
        """All three as one graph, with the inputs and outputs of `source`."""
        values = {**self.before.values, **self.graph.values, **source.values}
        builder, inner = GraphBuilder(f"{HOST_NODES} edge", values), self.graph
        taken = {name: builder.new_name() for name in self.outputs}
        builder.values |= {new: replace(values[old], name=new) for old, new in taken.items()}
        builder.nodes += (_renamed(node, taken) for node in self.before.nodes)
        names = {name: f"{name} padded" for name in inner.producers}
        for name in inner.inputs:  # The Reshape tells ONNX Runtime the fixed shape.
            fed, shape = self.host_names[name], inner.values[name].static_shape or ()
            names[name] = builder.Reshape(taken.get(fed, fed), list(shape))
        builder.nodes += (_renamed(node, names) for node in inner.nodes)
        builder.nodes += (_renamed(node, taken) for node in self.after.nodes)
        for name, value in self.outputs.items():
            y = taken.get(value, value)
            # A list of sizes stays plain, since shape inference misreads it after that Reshape.
            y = y if value in self.before.producers else after_checks(builder, y, self.checks)
            builder.nodes.append(SourceNode("Identity", (y,), (name,), name=builder.new_name()))
        return replace(source, nodes=builder.nodes, values=builder.values)


def _with_results(graph: SourceGraph, values: Mapping[str, Value]) -> dict[str, Value]:
    results = CpuGraph(graph).run(values) if graph.nodes else {}
    return {**values, **{name: array_value(name, y) for name, y in results.items()}}


def _renamed(node: SourceNode, names: Mapping[str, str]) -> SourceNode:
    inputs, outputs = (tuple(names.get(x, x) for x in side) for side in (node.inputs, node.outputs))
    return replace(node, inputs=inputs, outputs=outputs)
