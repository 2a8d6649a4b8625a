"""Lowers, groups and compiles a graph into a `Plan`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from qnn_ep.passes.legalize import Legalizer
from qnn_ep.planner.assemble import join, make_variant, prepare
from qnn_ep.planner.lower import Lowered, Lowering, kept_on_cpu
from qnn_ep.planner.partition import form_groups
from qnn_ep.planner.plan import Partition, Plan, Stage
from qnn_ep.runtime.backend import Backend
from qnn_ep.runtime.compiler import BuildError
from qnn_ep.source import SourceGraph


class Planner:
    """Plans the graphs of one session.

    Graphs are finalized here, because ONNX Runtime cannot take nodes back once it has asked for
    them to be compiled.
    """

    def __init__(self, backend: Backend, *, allow_cpu: bool) -> None:
        self.backend, self.allow_cpu = backend, allow_cpu
        self._numbers = itertools.count()

    def plan(self, graph: SourceGraph) -> Plan:
        backend, options = self.backend, self.backend.options
        with backend.selected():
            legalizer = Legalizer(backend.target, backend.validator(), options.disable_quirks)
            lowering = Lowering(graph, legalizer, kept_on_cpu(graph, options))
            lowering.run()
            groups = form_groups(graph, lowering.lowered, keep_all=not self.allow_cpu)
            grouped = {item for group in groups for item in group}
            for item in lowering.lowered:
                if item not in grouped:
                    lowering.refuse(
                        item.unit, Stage.FOLLOWS, "it only prepares weights for the CPU"
                    )
            partitions = []
            for group in groups:
                try:
                    partitions.append(self._compile(graph, group, legalizer))
                except BuildError as error:
                    for item in group:
                        lowering.refuse(item.unit, Stage.FINALIZE, str(error))
        refusals = tuple(lowering.refusals[n] for n in graph.nodes if n in lowering.refusals)
        return Plan(graph.without_data(), tuple(partitions), refusals)

    def _compile(
        self, graph: SourceGraph, group: Sequence[Lowered], legalizer: Legalizer
    ) -> Partition:
        name = f"qnn_{next(self._numbers)}"
        joined = join(graph, group)
        prepared = prepare(joined, legalizer, self.backend.options)
        variant = make_variant(graph, joined, prepared, lambda g: self.backend.compile(g, name))
        nodes = tuple(node for item in group for node in item.unit.members)
        return Partition(name, nodes, tuple(joined.inputs), tuple(joined.outputs), (variant,))
