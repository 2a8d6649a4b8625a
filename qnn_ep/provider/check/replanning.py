"""Plans one partition again, in the other forms that the self-check tries."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from qnn_ep.compiler.partition.lowering import Lowering
from qnn_ep.compiler.partition.plan import Plan
from qnn_ep.compiler.partition.planner import Planner
from qnn_ep.compiler.partition.remedies import Remedy, Repair, scaled_tensors
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.ir.tensor import Tensor
from qnn_ep.provider.check.watches import with_watches
from qnn_ep.provider.planning import Planning


@dataclass(eq=False)
class Replanning:
    """`graph` is the partition called `name`, with the shapes of one run."""

    planning: Planning
    name: str
    graph: SourceGraph

    def lower(self, repair: Repair) -> Lowering:
        return self._planner(repair).lower_partition(self.graph, self._tensors)

    def plan(self, repair: Repair, watched: Collection[str] = ()) -> Plan:
        graph, planner = with_watches(self.graph, watched), self._planner(repair)
        if not repair.changes:  # As a later session will ask for it, and so find it in the cache.
            return self.planning.plan_variant(graph)
        # By the nodes that the options name, since a name can be written in several ways.
        changes = [(change.remedy.value, change.nodes) for change in repair.changes]
        exponents = scaled_tensors(self.graph, repair.options.get(Remedy.SCALED, ()))
        purpose = self.name, repr(changes), exponents, repair.options.get(Remedy.UNOPTIMIZED)
        return self.planning.cached(
            graph,
            purpose,
            lambda: planner.plan_pieces(planner.lower_partition(graph, self._tensors)),
        )

    def experiment(
        self, repair: Repair, on_cpu: Collection[SourceNode], exposed: tuple[str, ...] = ()
    ) -> Plan:
        """With more nodes on the CPU, and more outputs. It is neither observed nor cached."""
        planner = self._planner(repair, is_experiment=True)
        graph = replace(self.graph, outputs=self.graph.outputs + exposed)
        return planner.plan_pieces(planner.lower_partition(graph, self._tensors, on_cpu))

    @cached_property
    def _tensors(self) -> Mapping[str, Tensor]:
        return self._planner(Repair("")).lower_partition(self.graph, {}).every_tensor()

    def _planner(self, repair: Repair, *, is_experiment: bool = False) -> Planner:
        """Every node that can goes to the NPU, since the partition was worth that as a whole."""
        settings, numbers = self.planning.settings, itertools.count()
        options = replace(repair.applied_to(settings.options), offload_graph_io_quantization=False)
        return Planner(
            replace(
                settings,
                backend=self.planning.connection.quiet_backend
                if is_experiment
                else settings.backend,
                options=options,
                new_name=lambda: f"{self.name}_{next(numbers)}",
                allow_cpu=False,
                portable=False,
                keeps_graphs=is_experiment,
                on_fault=None,
            )
        )
