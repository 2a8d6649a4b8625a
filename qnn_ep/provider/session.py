"""The provider of one session. native/plugin/provider.cpp calls it."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from qnn_ep import _native
from qnn_ep._util.text import did_you_mean
from qnn_ep.backend import configs, profile
from qnn_ep.backend.executable import Executable
from qnn_ep.backend.library import forward_log
from qnn_ep.backend.power import Power
from qnn_ep.compiler.partition.plan import Partition, Plan, Refusal
from qnn_ep.compiler.partition.remedies import Repair, warn_of_unmatched
from qnn_ep.errors import InputError, QnnWarning
from qnn_ep.ir.source import SourceGraph, SourceNode, Value
from qnn_ep.ir.source.reading import read_graph
from qnn_ep.options import Options, parse_options, parse_value
from qnn_ep.provider import events
from qnn_ep.provider.check.findings import runs_without_weights
from qnn_ep.provider.config import SessionConfig
from qnn_ep.provider.connection import Connection
from qnn_ep.provider.context import compatibility
from qnn_ep.provider.planning import Planning
from qnn_ep.provider.run import run_options
from qnn_ep.provider.run.dynamic_node import DynamicNode
from qnn_ep.provider.run.node import FusedNode
from qnn_ep.provider.run.placement import least_status, where_it_runs
from qnn_ep.provider.run.runner import Signature
from qnn_ep.provider.store.weights import needs_weights_later, spilled_constants
from qnn_ep.saver import recording

if TYPE_CHECKING:
    from qnn_ep.provider.context.writer import ContextNode, ContextWriter
    from qnn_ep.provider.store.outline import Outline

_ids = itertools.count(1)


def _read_options(config: SessionConfig) -> Options:
    options = parse_options(config.options)
    if options.disable_quirks or options.rewrites:
        from qnn_ep.compiler import pipeline

        # These raise for a name that does not exist.
        pipeline.disabled_workarounds(options)
        pipeline.chosen_optimizations(options)
    return options if config.allows_cpu else replace(options, offload_graph_io_quantization=False)


def _warn_of_unknown_dimensions(graph: SourceGraph, options: Options) -> None:
    for name in (name for name, _ in options.shape_buckets or () if name):
        known = {n for v in graph.values.values() for n in v.shape or () if isinstance(n, str)}
        if name not in known:
            message = f"shape_buckets: no dimension is named '{name}'{did_you_mean(name, known)}"
            warnings.warn(message, QnnWarning, stacklevel=2)


class Session:
    def __init__(self, config: SessionConfig, outline: Outline | None = None) -> None:
        _native.refuse_forked_child()  # Before any lock that was held at the fork.
        self.id, self.config, self.options = next(_ids), config, _read_options(config)
        self.monitor, self.outline = _native.Monitor(), outline
        self.connection = Connection(self.options, config.options)
        # Kept apart, since `state` may be asked on one thread while another closes the session.
        backend = self.connection.backend
        self._backend_facts = backend.library.kind, str(backend.library.path), backend.target.soc
        self._compiled = backend.compiled
        self.compatibility = compatibility.describe(backend) if config.writes_context else ""
        self.plans: list[Plan] = []
        self.nodes: list[FusedNode] = []
        self._constants: dict[str, Mapping[str, Value]] = {}  # From `claim` to `compile`.
        self._planning = Planning(self.connection, config)
        self._power = Power(self.connection.backend, self.monitor)
        self._writer = self._context_writer() if config.writes_context else None
        self._profile_path = (
            self.options.profiling_level != "off" and self.options.profiling_file_path
        )
        recording.on_change.append(self._follow_recording)

    def _context_writer(self) -> ContextWriter:
        from qnn_ep.provider.context.writer import ContextWriter

        if not self.connection.computes:
            raise InputError("a Saver that computes nothing has no context binary to write")
        return ContextWriter(self.connection.backend, self.config)

    def claim(
        self, raw_graph: tuple[Any, ...], find_replaced: Callable[[list[bytes]], list[str]]
    ) -> list[tuple[list[int], bool]]:
        """The positions of each partition's nodes, and whether it needs its constants later."""
        graph = read_graph(raw_graph)
        if self.outline:
            return self._claim_outlined(graph, self.outline)
        constants = (v.name for v in graph.values.values() if v.is_constant)
        names = [name.encode(errors="surrogateescape") for name in constants]
        graph.replaced = frozenset(find_replaced(names))
        claimed: Collection[SourceNode] = ()
        try:
            plan = self._planning.plan(graph)
            claimed = {node for partition in plan.partitions for node in partition.nodes}
        finally:
            graph.settle_subgraphs(claimed)
        self.plans.append(plan)
        for partition in plan.partitions:
            if partition.is_dynamic:
                continue
            is_guarded = self._planning.verify_mode(partition) == "auto"
            is_needed = is_guarded or needs_weights_later(graph, partition)
            if is_needed or not self._starts_without_weights(partition):
                self._constants[partition.name] = spilled_constants(graph, partition)
        if not plan.partitions:
            self._finish_graph()
        position = {node: index for index, node in enumerate(graph.nodes)}
        return [([position[node] for node in p.nodes], p.is_dynamic) for p in plan.partitions]

    def _claim_outlined(self, graph: SourceGraph, outline: Outline) -> list[tuple[list[int], bool]]:
        plan = self._planning.plan_outlined(outline)
        if not all(map(self._starts_without_weights, plan.partitions)):
            raise InputError("the cache entry has changed, and its check needs the weights")
        self.plans.append(plan)
        stand_ins = (graph.producers[partition.outputs[0]] for partition in plan.partitions)
        return [([graph.nodes.index(node)], False) for node in stand_ins]

    def _starts_without_weights(self, partition: Partition) -> bool:
        return runs_without_weights(partition.notes, self._planning.verify_mode(partition))

    def compile(
        self, signatures: Sequence[tuple[str, Sequence[str], Sequence[str]]]
    ) -> list[tuple[FusedNode, ContextNode | None]]:
        """For each fused node of the last plan: what runs it, and its EPContext node."""
        plan, compiled = self.plans[-1], []
        path = plan.graph.model_path
        owners = {name: partition for partition in plan.partitions for name in partition.outputs}
        for name, inputs, outputs in signatures:
            partition = owners[outputs[0]]
            self.nodes.append(self._fused_node(partition, inputs, outputs))
            if self.outline:
                self.nodes[-1].read_model = partial(self._whole_model, partition.name)
            stored = self._writer.write(partition, name, path) if self._writer else None
            compiled.append((self.nodes[-1], stored))
        # The nodes own their variants from here on, and may drop them.
        self.plans[-1] = plan.without_variants()
        self._finish_graph()
        return compiled

    def _fused_node(
        self, partition: Partition, inputs: Sequence[str], outputs: Sequence[str]
    ) -> FusedNode:
        constants = self._constants.pop(partition.name, {})
        arguments = (
            self._planning,
            self.plans[-1].graph,
            partition,
            Signature(inputs, outputs),
            constants,
        )
        return (
            DynamicNode(self.monitor, *arguments) if partition.is_dynamic else FusedNode(*arguments)
        )

    @cached_property
    def _read_again(self) -> dict[str, tuple[SourceGraph, Partition, Mapping[str, Value]]]:
        assert self.outline
        return self.outline.completed(self.plans[-1].partitions)

    def _whole_model(self, name: str) -> tuple[SourceGraph, Partition, Mapping[str, Value]]:
        return self._read_again[name]

    def _finish_graph(self) -> None:
        self._write_profile()
        if not self.plans[-1].graph.is_subgraph:  # Subgraphs come first.
            if self._writer:
                self._writer.finish()
            if sum(not plan.graph.is_subgraph for plan in self.plans) == 1:
                warn_of_unmatched([plan.graph for plan in self.plans], self.options)
                _warn_of_unknown_dimensions(self.plans[-1].graph, self.options)
            events.opened(self)

    def refusals(self) -> list[Refusal]:
        """The nodes on the CPU provider, in all graphs. For some shapes only is enough."""
        # A graph is planned again once ONNX Runtime has expanded function ops; the last plan holds.
        last = {(plan.graph.name, plan.graph.outputs): plan for plan in self.plans}
        # The branches of an If that is in a partition were compiled with it.
        taken = (node for plan in self.plans for p in plan.partitions for node in p.nodes)
        for body in (body for node in taken for body in node.bodies()):
            last.pop((body.name, body.outputs), None)
        planned = [refusal for plan in last.values() for refusal in plan.refusals]
        return planned + [refusal for node in self.nodes for refusal in where_it_runs(node)[1]]

    def repairs(self) -> list[Repair]:
        planned = {str(repair): repair for plan in self.plans for repair in plan.repairs}
        return [*planned.values(), *(repair for node in self.nodes for repair in node.repairs)]

    def state(self) -> events.SessionState:
        path = self.plans[-1].graph.model_path
        return events.SessionState(
            self.id,
            str(path) if path else None,
            dict(self.config.entries),
            dict(self.config.options),
            *self._backend_facts,
            tuple(
                events.PartitionState(
                    partition.name,
                    tuple(member.label for member in partition.nodes),
                    node.partition.is_dynamic,
                    len(node.runners),
                    least_status(node),
                )
                for node in self.nodes
                for partition in where_it_runs(node)[0]
            ),
            {refusal.node.label: refusal.reason for refusal in self.refusals()},
            self.monitor.runs,
            tuple(map(str, self.repairs())),
            len(self._compiled),
            sum(node.findings.checks for node in self.nodes),
            Repair("", [change for each in self.repairs() for change in each.changes]).options,
        )

    def _executables(self) -> list[Executable]:
        return [v.executable for node in self.nodes for v in node.variants if v.executable]

    def take_events(self) -> list[profile.Event]:
        """The profile events since the last call, unless a file has taken them."""
        return [event for built in self._executables() for event in profile.take_events(built)]

    def _write_profile(self) -> None:
        if self._profile_path:
            profile.append_csv(self._profile_path, self.take_events())

    def listeners_changed(self) -> None:
        self.monitor.listen(
            events.has_listeners() or bool(self._profile_path) or self.options.debug
        )

    def run_started(self) -> None:
        events.emit(events.Event("run_start", self.id))

    def run_ended(self) -> None:
        forward_log()
        self._write_profile()
        events.emit(events.Event("run_end", self.id))

    def register_option(self, key: str, value: str) -> None:
        if key != run_options.WORKLOAD_TYPE:
            run_options.register_value(self.monitor, self._power, key, value)
            return
        efficient = parse_value(key, value, run_options.WORKLOADS) == "efficient"
        priority = configs.priority_config(
            "low" if efficient else self.options.qnn_context_priority
        )
        for built in self._executables() if self.connection.backend.target.is_htp else ():
            built.context.set_config([priority])

    def _follow_recording(self) -> None:
        if self.connection.follow_recording():
            for node in self.nodes:
                node.reroute()

    def close(self) -> None:
        """`plans` stays, for whoever has to explain why the session did not open."""
        if _native.is_forked_child():
            return
        recording.on_change.remove(self._follow_recording)
        events.closed(self)
        self.monitor.forget()
        while self.nodes:
            self.nodes.pop().close()
        self.plans = [plan.without_variants() for plan in self.plans]
        del self._planning, self._power, self._writer, self._constants
        self.connection.close()
