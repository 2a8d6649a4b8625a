"""Collects the shape arithmetic that a padded graph leaves to the host."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from math import prod

import numpy as np

from qnn_ep.compiler.padding.layouts import Layouts
from qnn_ep.compiler.padding.padding import Compute
from qnn_ep.ir.source import SourceGraph, SourceNode, array_value
from qnn_ep.ir.source.cpu import CpuGraph
from qnn_ep.ir.source.slicing import needed_for

_SHORT_CONSTANT = 16


class HostGraph:
    """Each layer of a model repeats the same arithmetic. Here it is done once."""

    def __init__(self, graph: SourceGraph) -> None:
        self._graph = graph
        self._nodes: list[SourceNode] = []
        self._shapes: dict[str, Compute] = {}
        self._first: dict[Hashable, tuple[str, ...]] = {}
        self._same_as: dict[str, str] = {}

    def name(self, name: str) -> str:
        """Of the first value that is computed in the same way."""
        value = self._graph.values.get(name)
        if value and value.is_constant and prod(value.static_shape or ()) <= _SHORT_CONSTANT:
            content = value.element_type, value.shape, value.tensor.tobytes()
            return self._first.setdefault(content, (name,))[0]
        return self._same_as.get(name, name)

    def add(self, node: SourceNode) -> None:
        inputs = tuple(map(self.name, node.inputs))
        arrays = (x.tobytes() for x in node.attributes.values() if isinstance(x, np.ndarray))
        form = node.op, inputs, tuple(map(bool, node.outputs)), repr(node.attributes), *arrays
        if self._is_new(form, node):
            self._nodes.append(replace(node, inputs=inputs))

    def add_shape(self, node: SourceNode, layouts: Layouts) -> None:
        """A Shape or Size of a tensor that the host does not have."""
        wanted = layouts[node.attributes.get("start") : node.attributes.get("end")]
        if self._is_new((node.op, wanted), node):
            combine = prod if node.op == "Size" else tuple
            self._shapes[node.outputs[0]] = lambda run: np.array(combine(run.shape(wanted)), "i8")

    def _is_new(self, form: Hashable, node: SourceNode) -> bool:
        first = self._first.setdefault(form, node.outputs)
        self._same_as |= zip(node.outputs, first, strict=True)
        return first == node.outputs

    def opened(self, names: Iterable[str]) -> tuple[dict[str, Compute], CpuGraph | None]:
        """The shapes and the graph that give these values."""
        wanted = dict.fromkeys(names)
        nodes = needed_for(wanted, self._nodes)
        reads = {*wanted, *(name for node in nodes for name in node.reads)}
        shapes = {name: compute for name, compute in self._shapes.items() if name in reads}
        values = {**self._graph.values, **{x: array_value(x, np.zeros(0, "i8")) for x in shapes}}
        outputs = tuple(y for node in nodes for y in node.outputs if y in wanted)
        graph = replace(self._graph, nodes=nodes, values=values, outputs=outputs)
        return shapes, CpuGraph(graph, threads=1) if nodes else None
