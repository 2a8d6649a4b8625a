"""Lowers, groups and compiles a graph into a `Plan`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from qnn_ep.compiler.partition import samples
from qnn_ep.compiler.partition.building import UnitBuilder
from qnn_ep.compiler.partition.grouping import Grouping, Settings
from qnn_ep.compiler.partition.lowering import Lowering
from qnn_ep.compiler.partition.plan import OFFLOADED, Partition, Plan, RefusedAt
from qnn_ep.compiler.partition.probe import Probe, TooLarge
from qnn_ep.compiler.partition.remedies import Remedy, named_nodes, scaled_tensors
from qnn_ep.compiler.pipeline import new_rewriter
from qnn_ep.compiler.quantize.group_qdq import DEQUANTIZE, QUANTIZE
from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.errors import BackendError
from qnn_ep.ir.source import SourceGraph, SourceNode, Value
from qnn_ep.ir.tensor import Shape, Tensor
from qnn_ep.options import Options

# A refusal at these stages may be the fault of a guessed sample.
_DEPENDS_ON_SHAPES = (RefusedAt.SHAPE, RefusedAt.BUILDER, RefusedAt.VALIDATOR)


class Planner:
    """Plans the graphs of one session.

    Graphs are finalized here, because ONNX Runtime cannot take nodes back once it has asked for
    them to be compiled.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self.backend = settings, settings.backend
        self.options = settings.options
        self._returned: dict[str, Shape] = {}  # By subgraphs, which come before their parents.

    def plan(self, graph: SourceGraph, failed: Mapping[tuple[str, ...], str]) -> Plan:
        """`failed` has the reasons for nodes, by their outputs, that did not finalize before."""
        with self.backend.selected():
            rewriter = self._rewriter()
            read = samples.sample_for_body if graph.is_subgraph else samples.named_sample
            named = [read(graph, given) for given in self.options.precompile_shapes]
            ahead = [each for each in named if len(each) >= len(samples.open_inputs(graph))]
            candidates = samples.guessed_samples(graph, named[0] if named else {})
            if named and graph.is_subgraph:  # Those shapes may be meant for the other branch.
                candidates += [x for x in samples.guessed_samples(graph, {}) if x not in candidates]
            lowering = self._lower(graph, rewriter, candidates)
            if graph.is_subgraph and not graph.inputs and lowering.probe:  # A branch.
                self._returned |= lowering.probe.output_shapes()
            earlier = {
                i: failed[i.unit.root.outputs]
                for i in lowering.lowered
                if i.unit.root.outputs in failed
            }
            lowering.withdraw(earlier, RefusedAt.FINALIZE)
            if self.backend.target.is_htp:
                lowering.withdraw_inexact()
            partitions = Grouping(self._settings, lowering).run()
            inputs = [self._arrivals(graph, rewriter, sample) for sample in ahead]
        partitions = [self._ahead(graph, p, inputs) if p.is_dynamic else p for p in partitions]
        return _plan_of(lowering, partitions)

    def plan_variant(self, graph: SourceGraph) -> Plan:
        """All of `graph`, whose shapes are known, as one partition; or else the refusals."""
        with self.backend.selected():
            lowering = self._lowering(graph, self._rewriter(), {}).run()
            return _plan_of(lowering, Grouping(self._settings, lowering).whole())

    def lower_partition(
        self, graph: SourceGraph, known: Mapping[str, Tensor], on_cpu: Collection[SourceNode] = ()
    ) -> Lowering:
        """`graph` is a partition whose inputs have known shapes.

        `known` has the tensors of a lowering of all of it, which tell what CPU nodes will make.
        """
        with self.backend.selected():
            excluded = dict.fromkeys(on_cpu, "it is left out") | _kept_on_cpu(graph, self.options)
            lowering = self._lowering(graph, self._rewriter(), excluded)
            lowering.tensors |= known
            return lowering.run()

    def plan_pieces(self, lowering: Lowering) -> Plan:
        with self.backend.selected():
            return _plan_of(lowering, Grouping(self._settings, lowering).run())

    def _rewriter(self) -> Rewriter:
        return new_rewriter(self.backend, self.options)

    def _lowering(
        self,
        graph: SourceGraph,
        rewriter: Rewriter,
        excluded: Mapping[SourceNode, str],
        probe: Probe | None = None,
    ) -> Lowering:
        users, options = self._settings.user_builders, self.options
        builder = UnitBuilder(graph, self.backend.target, users, options.op_packages)
        on_npu = Remedy.BARRIER, Remedy.FLOAT, Remedy.SEPARATE
        remedies = {remedy: set(named_nodes(graph, getattr(options, remedy))) for remedy in on_npu}
        exponents = scaled_tensors(graph, options.scaled_nodes)
        # An If that is in a partition was inlined when that was planned, or returns constants.
        inlines = self._settings.portable or graph.cut_from is not None
        return Lowering(
            builder,
            rewriter,
            excluded,
            remedies,
            probe,
            inlines_branches=inlines,
            exponents=exponents,
        )

    def _lower(
        self, graph: SourceGraph, rewriter: Rewriter, candidates: Sequence[samples.Sample]
    ) -> Lowering:
        excluded = _kept_on_cpu(graph, self.options)
        if self._settings.portable and graph.is_subgraph:
            excluded = dict.fromkeys(graph.nodes, "ONNX Runtime cannot store a compiled subgraph")
        if self._settings.portable or not self.options.dynamic_shapes:
            return self._lowering(graph, rewriter, excluded).run()
        tried: list[Lowering] = []
        for sample in candidates:
            probe = Probe(graph, sample, self._returned, is_expendable=bool(tried))
            try:
                lowering = self._lowering(graph, rewriter, excluded, probe).run()
            except TooLarge:
                continue
            doubtful = [r.node for r in lowering.refusals.values() if r.stage in _DEPENDS_ON_SHAPES]
            if len(candidates) == 1 or probe.accepts(doubtful):
                return lowering
            tried.append(lowering)
        return min(tried, key=lambda lowering: len(lowering.refusals))

    def _arrivals(
        self, graph: SourceGraph, rewriter: Rewriter, sample: samples.Sample
    ) -> dict[str, Value]:
        """The graph's values as a run with these input shapes would have them."""
        lowering = self._lower(graph, rewriter, [sample])
        return {
            name: replace(graph.values[name], shape=x.shape, data=x.data)
            for name, x in lowering.tensors.items()
        }

    def _ahead(
        self, graph: SourceGraph, partition: Partition, runs: Sequence[Mapping[str, Value]]
    ) -> Partition:
        variants = []
        for values in runs:
            known = all(name in values for name in partition.inputs) and not graph.replaced
            if known and all(values[name].data is not None for name in partition.keyed):
                plan = self.plan_variant(partition.subgraph(graph, {**graph.values, **values}))
                if not (plan.partitions or self._settings.allow_cpu or graph.is_subgraph):
                    raise BackendError(f"precompile_shapes: {plan.refusals[0]}")
                variants += [partition.variant_from(p, values) for p in plan.partitions]
        return replace(partition, variants=tuple(variants))


def _plan_of(lowering: Lowering, partitions: Sequence[Partition]) -> Plan:
    graph, repairs = lowering.graph, tuple(lowering.repairs)
    refusals = tuple(lowering.refusals[node] for node in graph.nodes if node in lowering.refusals)
    return Plan(graph.without_data(), tuple(partitions), refusals, repairs, lowering.is_provisional)


def _kept_on_cpu(graph: SourceGraph, options: Options) -> dict[SourceNode, str]:
    """The nodes that the options leave to the CPU provider, each with the reason."""
    kept = {}
    if options.offload_graph_io_quantization and not graph.is_subgraph:
        edges = [n for name in graph.inputs for n in graph.readers[name] if n.op == QUANTIZE]
        edges += [n for y in graph.outputs if (n := graph.producers.get(y)) and n.op == DEQUANTIZE]
        kept = dict.fromkeys(edges, OFFLOADED)
    return kept | dict.fromkeys(
        named_nodes(graph, options.cpu_nodes), "cpu_nodes keeps it on the CPU"
    )
