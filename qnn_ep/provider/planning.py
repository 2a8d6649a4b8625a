"""Where a session's plans come from: a compiled model, the cache, or the planner."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from qnn_ep._util.text import count, some
from qnn_ep.compiler.partition.plan import Partition, Plan, Refusal, RefusedAt, unoptimized_note
from qnn_ep.compiler.registry import user_builders
from qnn_ep.errors import InputError, QnnWarning
from qnn_ep.ir.graph import Graph
from qnn_ep.ir.source import SourceGraph
from qnn_ep.provider.config import SessionConfig
from qnn_ep.provider.connection import Connection
from qnn_ep.provider.store.model_files import weight_sources

if TYPE_CHECKING:
    from qnn_ep.compiler.partition.grouping import Settings
    from qnn_ep.compiler.partition.planner import Planner
    from qnn_ep.provider.context.reader import ContextReader
    from qnn_ep.provider.store.outline import Outline

_NAMES_SHOWN = 8


class Planning:
    """Imports each source only when it is needed, since that is much of a warm start's time."""

    def __init__(self, connection: Connection, config: SessionConfig) -> None:
        self.connection, self._config = connection, config
        self._backend, self.options = connection.backend, connection.backend.options
        self.allows_cpu, self._user_builders = config.allows_cpu, user_builders()
        self.writes_context = config.writes_context
        self._failed: dict[tuple[str, ...], str] = {}

    def plan(self, graph: SourceGraph) -> Plan:
        if any(node.op == "EPContext" for node in graph.nodes) and (plan := self._load(graph)):
            return plan
        if graph.model_path and not graph.is_subgraph:
            self._backend.weight_files = [*filter(None, weight_sources(graph.model_path))][1:]
        if self._config.shares_contexts and self._config.writes_context:
            graph = graph.with_own_data()  # It is compiled again, later, into the shared context.
        plan = self.cached(graph, "graph", lambda: self._planner.plan(graph, self._failed))
        self._warn_of(plan)
        _warn_of_other_forms(plan)
        return plan

    def plan_outlined(self, outline: Outline) -> Plan:
        from qnn_ep.provider.store.cache import Cache

        cache = Cache(outline.entry.parent, self._backend, self._user_builders)
        plan = cache.stored(outline.entry, outline.graph)
        self._warn_of(plan)
        _warn_of_other_forms(plan)
        return plan

    def plan_variant(self, graph: SourceGraph) -> Plan:
        plan = self.cached(graph, "variant", lambda: self._planner.plan_variant(graph))
        _warn_of_other_forms(plan)
        return plan

    def verify_mode(self, partition: Partition) -> str:
        """A Saver computes nothing, and a compiled model has no nodes left to compare with."""
        can_compare = self.connection.computes and not partition.is_compiled
        mode = self.options.verify_mode if can_compare else "off"
        # The file is written before any run, and so could get no watches.
        return "first" if mode == "auto" and self._config.writes_context else mode

    @cached_property
    def settings(self) -> Settings:
        from qnn_ep.compiler.partition.grouping import Settings

        config, numbers = self._config, itertools.count()
        return Settings(
            self._backend,
            self.options,
            self._user_builders,
            lambda: f"{config.name_prefix}qnn_{next(numbers)}",
            allow_cpu=config.allows_cpu,
            portable=config.writes_context,
            keeps_graphs=config.writes_context and config.shares_contexts,
            is_kept=config.writes_context or bool(self.options.cache_dir),
            on_fault=partial(_dump_failed_build, self.connection)
            if self.options.fault_dir
            else None,
        )

    @cached_property
    def _planner(self) -> Planner:
        from qnn_ep.compiler.partition.planner import Planner

        return Planner(self.settings)

    @cached_property
    def _reader(self) -> ContextReader:
        from qnn_ep.provider.context.reader import ContextReader

        config = self._config
        return ContextReader(self._backend, config.context_path, shares=config.shares_contexts)

    def _load(self, graph: SourceGraph) -> Plan | None:
        """A compiled model's placement was decided when it was compiled."""
        from qnn_ep.provider.context.reader import context_nodes

        if not (nodes := context_nodes(graph)):
            return None
        if self._config.writes_context:
            raise InputError("the model is compiled already; compile the original instead")
        partitions = self._reader.partitions(graph, nodes)
        for node in nodes:  # The plan must not keep an embedded binary alive.
            node.attributes.pop("ep_cache_context", None)
        others = (node for node in graph.nodes if node not in nodes and not node.provider)
        reason = "it was left to the CPU when the model was compiled"
        refusals = tuple(Refusal(node, RefusedAt.OPTION, reason) for node in others)
        return Plan(graph.without_data(), tuple(partitions), refusals)

    def cached(self, graph: SourceGraph, purpose: object, make: Callable[[], Plan]) -> Plan:
        options = self.options
        # These are about the compilation itself, so it has to happen.
        observed = options.profiling_level != "off" or options.dumps_graphs
        observed |= self.connection.is_recorded or self._config.writes_context
        if not options.cache_dir or observed:
            return make()
        from qnn_ep.provider.store.cache import Cache

        context = purpose, self.allows_cpu, sorted(self._failed)
        return Cache(options.cache_dir, self._backend, self._user_builders).plan(
            graph, context, make
        )

    def _warn_of(self, plan: Plan) -> None:
        failures = [r for r in plan.refusals if r.stage is RefusedAt.FINALIZE]
        new = [r for r in failures if r.node.outputs not in self._failed]
        self._failed |= {r.node.outputs: r.reason for r in new}
        if new and self.allows_cpu:
            names = some([f"{r.node.op} '{r.node.label}'" for r in new], _NAMES_SHOWN)
            message = f"{count(len(new), 'node')} will run on the CPU: {names}: {new[0].reason}"
            warnings.warn(message, QnnWarning, stacklevel=2)
        open_shapes = [r for r in plan.refusals if r.stage is RefusedAt.SHAPE]
        if open_shapes and self._config.writes_context and self.allows_cpu:
            has_layers = any(r.node.op in ("Conv", "ConvTranspose") for r in open_shapes)
            hint = "; `compile --bound` takes a size that depends on data" if has_layers else ""
            warnings.warn(
                f"a compiled model needs fixed shapes, so {count(len(open_shapes), 'node')} will "
                f"run on the CPU: {open_shapes[0]}{hint}",
                QnnWarning,
                stacklevel=2,
            )


def _warn_of_other_forms(plan: Plan) -> None:
    for repair in plan.repairs:
        warnings.warn(str(repair), QnnWarning, stacklevel=2)
    for partition in plan.partitions:
        for variant in partition.variants:
            if variant.unoptimized_because:
                warnings.warn(unoptimized_note(partition, variant), QnnWarning, stacklevel=2)


def _dump_failed_build(connection: Connection, graph: Graph, label: str) -> None:
    from qnn_ep.provider.check.fault_folder import dump_failed_build

    dump_failed_build(connection, graph, label)
