"""A partition at one set of shapes, as QNN graphs and the CPU nodes between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from qnn_ep.backend.program import Variant
from qnn_ep.compiler.partition.plan import Partition, Plan, Refusal
from qnn_ep.ir.source import SourceGraph, SourceNode, Value, array_value
from qnn_ep.ir.tensor import Array

if TYPE_CHECKING:
    from qnn_ep.ir.source.cpu import CpuGraph

RunVariant: TypeAlias = Callable[[Variant, Mapping[str, Array]], Mapping[str, Array]]


@dataclass(eq=False)
class _OnCpu:
    graph: SourceGraph  # Without the data of its constants.
    _opened: CpuGraph | None = None

    def run(self, values: Mapping[str, Value]) -> Mapping[str, Array]:
        from qnn_ep.ir.source.cpu import CpuGraph

        self._opened = self._opened or CpuGraph(self.graph.with_data_of(values))
        return self._opened.run(values)


class Schedule:
    """Each of the plan's partitions has one variant, and its other nodes are for the CPU."""

    def __init__(self, plan: Plan) -> None:
        self.partitions: Sequence[Partition] = plan.partitions
        self.refusals: Sequence[Refusal] = plan.refusals
        self._outputs, self._steps = plan.graph.outputs, _steps(plan)

    @property
    def variants(self) -> list[Variant]:
        return [partition.variants[0] for partition in self.partitions]

    @property
    def sole_variant(self) -> Variant | None:
        """If it is all one graph, which can then run without Python."""
        return self.variants[0] if len(self.partitions) == 1 and not self.refusals else None

    def run(self, given: Mapping[str, Value], run_variant: RunVariant) -> dict[str, Array]:
        """`given` has the data of the inputs, and of the constants that CPU nodes read."""
        values = dict(given)
        for step in self._steps:
            if isinstance(step, _OnCpu):
                results = step.run(values)
            else:
                results = run_variant(step, {name: values[name].tensor for name in step.reads})
            values |= {name: array_value(name, array) for name, array in results.items()}
        return {name: values[name].tensor for name in self._outputs}


def _steps(plan: Plan) -> list[Variant | _OnCpu]:
    """The graphs in their order. A CPU node runs as soon as it can, if anything needs it."""
    graph, variants = plan.graph, [partition.variants[0] for partition in plan.partitions]
    needed = {*graph.outputs, *(name for variant in variants for name in variant.reads)}
    on_npu = {node for partition in plan.partitions for node in partition.nodes}
    # A graph hands out what it folds from weights only when it has run, which may be too late.
    weights = {name for name, value in graph.values.items() if value.is_constant}
    for node in graph.nodes if plan.refusals else ():
        if weights.issuperset(node.reads):
            weights.update(node.outputs)
            on_npu.discard(node)
    on_cpu = []
    for node in reversed(graph.nodes if plan.refusals else ()):
        if node not in on_npu and not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            on_cpu.append(node)

    # How many graphs must have run before a value is there.
    after = {name: count for count, v in enumerate(variants, 1) for name in v.outputs}
    stages: list[list[SourceNode]] = [[] for _ in range(len(variants) + 1)]
    for node in reversed(on_cpu):
        stage = max((after.get(name, 0) for name in node.reads), default=0)
        after |= dict.fromkeys(node.outputs, stage)
        stages[stage].append(node)

    steps: list[Variant | _OnCpu] = []
    for number, nodes in enumerate(stages):
        if nodes:
            steps.append(_OnCpu(_piece(graph, nodes, needed)))
        steps += variants[number : number + 1]
    return steps


def _piece(graph: SourceGraph, nodes: Sequence[SourceNode], needed: set[str]) -> SourceGraph:
    members = set(nodes)
    made = (name for node in nodes for name in node.outputs if name in needed)
    outputs = (
        y for y in made if y in graph.output_names or not members.issuperset(graph.readers[y])
    )
    return replace(graph, nodes=nodes, outputs=tuple(outputs))
