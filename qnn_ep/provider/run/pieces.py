"""A partition at one set of shapes, as QNN graphs and the CPU nodes between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

from qnn_ep.backend.program import Variant
from qnn_ep.compiler.partition.plan import Partition, Plan, Refusal
from qnn_ep.ir.source import SourceGraph, SourceNode, Value, array_value
from qnn_ep.ir.source.slicing import needed_for, part_of
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.check.watches import is_watch

RunVariant: TypeAlias = Callable[[Variant, Mapping[str, Array]], Mapping[str, Array]]


class CpuPiece:
    """Nodes that the CPU provider runs. `graph` is without the data of its constants."""

    serialized: tuple[list[str], bytes]  # Once it has taken its constants.

    def __init__(self, graph: SourceGraph) -> None:
        self._graph, self.outputs = graph, graph.outputs

    def take_constants(self, values: Mapping[str, Value]) -> None:
        from qnn_ep.ir.source.cpu import serialized

        self.serialized = serialized(self._graph.with_data_of(values))

    def run(self, values: Mapping[str, Value]) -> Mapping[str, Array]:
        from qnn_ep.ir.source.cpu import CpuGraph

        return CpuGraph(self._graph.with_data_of(values)).run(values)


class Pieces:
    """Each of the plan's partitions has one variant, and its other nodes are for the CPU.

    `form` is what the cache knows them by: by default the plan's entry, and "" without a cache.
    """

    def __init__(self, plan: Plan, form: str = "") -> None:
        self.form = form or (plan.entry.stem if plan.entry else "")
        self.partitions: Sequence[Partition] = plan.partitions
        self.refusals: Sequence[Refusal] = plan.refusals
        self._outputs, self.steps = plan.graph.outputs, _steps(plan)

    @property
    def variants(self) -> list[Variant]:
        return [partition.variants[0] for partition in self.partitions]

    @property
    def sole_variant(self) -> Variant | None:
        """If it is all one graph."""
        return self.variants[0] if len(self.partitions) == 1 and not self.refusals else None

    @cached_property
    def edges(self) -> frozenset[str]:
        """The tensors that the NPU's units read from each other or from outside, or hand out."""
        units = (unit for partition in self.partitions for unit in partition.units)
        found = {name for partition in self.partitions for name in partition.outputs}
        for unit in units:
            made = {name for node in unit for name in node.outputs}
            found.update(
                x for node in unit if not is_watch(node) for x in node.reads if x not in made
            )
        return frozenset(found)

    @property
    def size(self) -> int:
        """Roughly the bytes that its graphs hold."""
        return sum(variant.executable.size for variant in self.variants if variant.executable)

    def take_constants(self, values: Mapping[str, Value]) -> None:
        """Those of a dynamic partition are at hand only during a run."""
        for step in self.steps:
            if isinstance(step, CpuPiece):
                step.take_constants(values)

    def run(self, given: Mapping[str, Value], run_variant: RunVariant) -> dict[str, Array]:
        """For the self-check. `given` has the data of the inputs and of the constants."""
        values = dict(given)
        for step in self.steps:
            if isinstance(step, CpuPiece):
                results = step.run(values)
            else:
                results = run_variant(step, {name: values[name].tensor for name in step.reads})
            values |= {name: array_value(name, array) for name, array in results.items()}
        return {name: values[name].tensor for name in self._outputs}


def _steps(plan: Plan) -> list[Variant | CpuPiece]:
    """The graphs in their order. A CPU node runs as soon as it can, if anything needs it."""
    graph, variants = plan.graph, [partition.variants[0] for partition in plan.partitions]
    if not plan.refusals:
        return [*variants]
    on_npu = {node for partition in plan.partitions for node in partition.nodes}
    # A graph hands out what it folds from weights only when it has run, which may be too late.
    weights = {name for name, value in graph.values.items() if value.is_constant}
    for node in graph.nodes:
        if weights.issuperset(node.reads):
            weights.update(node.outputs)
            on_npu.discard(node)
    needed = (*graph.outputs, *(name for variant in variants for name in variant.reads))
    on_cpu = needed_for(needed, (node for node in graph.nodes if node not in on_npu))

    # How many graphs must have run before a value is there.
    after = {name: count for count, v in enumerate(variants, 1) for name in v.outputs}
    stages: list[list[SourceNode]] = [[] for _ in range(len(variants) + 1)]
    for node in on_cpu:
        stage = max((after.get(name, 0) for name in node.reads), default=0)
        after |= dict.fromkeys(node.outputs, stage)
        stages[stage].append(node)

    steps: list[Variant | CpuPiece] = []
    host = replace(graph, nodes=on_cpu, outputs=needed)
    for number, nodes in enumerate(stages):
        if nodes:
            steps.append(CpuPiece(part_of(host, nodes)))
        steps += variants[number : number + 1]
    return steps
