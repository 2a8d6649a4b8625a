"""Groups lowered units and compiles each group, withdrawing units until every group compiles."""

from __future__ import annotations

import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

from qnn_ep._util import progress
from qnn_ep.backend.backend import Backend
from qnn_ep.backend.executable import BuildError
from qnn_ep.backend.status import BackendDied
from qnn_ep.backend.worker import WorkerCall
from qnn_ep.compiler.partition.assemble import join, make_variant, unportable_values
from qnn_ep.compiler.partition.cheapest import cheapest
from qnn_ep.compiler.partition.cost import not_worth_crossing
from qnn_ep.compiler.partition.culprits import change_of, find_fault
from qnn_ep.compiler.partition.lowering import Lowered, Lowering
from qnn_ep.compiler.partition.partition import connected_pieces, form_groups
from qnn_ep.compiler.partition.plan import Partition, RefusedAt
from qnn_ep.compiler.partition.remedies import Change, Remedy, Repair
from qnn_ep.compiler.partition.shape_deciders import deciding_a_shape
from qnn_ep.compiler.pipeline import chosen_optimizations, prepare
from qnn_ep.compiler.registry import Builder
from qnn_ep.errors import InputError, Unsupported
from qnn_ep.ir.graph import Graph
from qnn_ep.options import Options

_IN_PARALLEL = min(os.cpu_count() or 1, 4)  # Each worker holds a graph's weights several times.


@dataclass(eq=False)
class Settings:
    backend: Backend
    options: Options
    user_builders: Sequence[Builder]
    new_name: Callable[[], str]  # For a partition.
    allow_cpu: bool
    portable: bool  # Other QNN clients must be able to run the graphs.
    keeps_graphs: bool  # Variants hold on to their lowered graph, and so to the weights.
    is_kept: bool = False  # The graphs are stored, so it pays to look for their cheapest form.
    # Gets a small graph that the backend fails to build, and the label of its node.
    on_fault: Callable[[Graph, str], None] | None = None


@dataclass(eq=False)
class _Draft:
    """A partition that is yet to be compiled."""

    group: tuple[Lowered, ...]
    partition: Partition
    prepared: Graph | None = None
    call: WorkerCall | None = None  # It is finalizing `prepared`.


class Grouping:
    def __init__(self, settings: Settings, lowering: Lowering) -> None:
        self._settings, self._lowering, self._graph = settings, lowering, lowering.graph
        self._varying = lowering.varying_values()
        self._deadline: float | None = None

    def run(self) -> list[Partition]:
        done: dict[tuple[Lowered, ...], Partition] = {}
        while True:
            groups = [tuple(group) for group in self._groups()]
            done = {group: done[group] for group in groups if group in done}
            with ExitStack() as calls:
                for draft in self._drafts([g for g in groups if g not in done], calls):
                    if len(groups) > 1:
                        progress.advance(f"partition {len(done) + 1} of {len(groups)}")
                    if partition := self._partition(draft):
                        done[draft.group] = partition
            if len(done) == len(groups):
                return [done[group] for group in groups]

    def whole(self) -> tuple[Partition, ...]:
        while not self._lowering.refusals:
            if partition := self._partition(self._draft(self._lowering.lowered)):
                return (partition,)
        return ()

    def _groups(self) -> list[list[Lowered]]:
        lowering, graph, allow_cpu = self._lowering, self._graph, self._settings.allow_cpu
        while True:
            groups = form_groups(graph, lowering.lowered, keep_all=not allow_cpu)
            grouped = set(itertools.chain(*groups))
            reason = "it only prepares weights, which are needed outside one partition"
            idle = {item: reason for item in lowering.lowered if item not in grouped}
            for group in groups:
                if not join(graph, group).outputs:
                    idle |= dict.fromkeys(group, "nothing uses its result")
            lowering.withdraw(idle, RefusedAt.FOLLOWS)
            groups = [group for group in groups if group[0] not in idle]
            if not self._drops_cheap_pieces():
                return groups
            pieces = [piece for group in groups for piece in connected_pieces(group)]
            cheap = not_worth_crossing(graph, pieces) | deciding_a_shape(lowering, pieces)
            if not cheap:
                return groups
            lowering.withdraw(cheap, RefusedAt.COST)

    def _drops_cheap_pieces(self) -> bool:
        """Not if the NPU takes the whole model: the user asked for that, however small it is."""
        if not self._settings.allow_cpu or self._settings.options.keep_small_partitions:
            return False
        has_crossings = any(not refusal.is_offload for refusal in self._lowering.refusals.values())
        return has_crossings or self._graph.is_subgraph

    def _drafts(self, groups: Sequence[Sequence[Lowered]], calls: ExitStack) -> Iterator[_Draft]:
        """In order. Workers are finalizing the next ones meanwhile."""
        settings, ahead = self._settings, deque[_Draft]()
        for draft in map(self._draft, groups):
            if len(groups) > 1 and not (draft.partition.is_dynamic or settings.is_kept):
                with suppress(BuildError):  # `_partition` meets it again, and deals with it.
                    draft.prepared = self._prepare(draft.group, settings.options)
                if draft.prepared and draft.prepared.outputs:
                    draft.call = settings.backend.finalize_call(
                        draft.prepared, draft.partition.name
                    )
                if draft.call:
                    calls.callback(draft.call.cancel)
                    draft.call.start_early()
            ahead.append(draft)
            if len(ahead) == _IN_PARALLEL:
                yield ahead.popleft()
        yield from ahead

    def _draft(self, group: Sequence[Lowered]) -> _Draft:
        joined = join(self._graph, group)
        units = tuple(item.unit.members for item in group)
        partition = Partition(
            self._settings.new_name(), units, tuple(joined.inputs), tuple(joined.outputs)
        )
        probe = self._lowering.probe
        replaced = self._graph.replaced & {name for item in group for name in item.graph.inputs}
        if replaced and self._settings.portable:
            raise InputError(f"a compiled model cannot take '{min(replaced)}' from add_initializer")
        if replaced or not self._varying.isdisjoint(joined.inputs):
            derived = probe.derived if probe else ()
            keyed = {n for n, x in joined.inputs.items() if x.is_constant and n in derived}
            keyed.update(name for item in group for name in item.guessed)
            partition = replace(partition, is_dynamic=True, keyed=frozenset(keyed))
        return _Draft(tuple(group), partition)

    def _partition(self, draft: _Draft) -> Partition | None:
        """None if some units had to be withdrawn."""
        if draft.partition.is_dynamic:
            return draft.partition
        options = self._settings.options
        plain = replace(options, rewrites=("-all",))
        try:
            try:
                return self._compiled(draft, options)
            except BuildError as error:
                self._lowering.is_provisional |= _is_hang(error)
                if not chosen_optimizations(options):
                    raise
                return self._compiled(_Draft(draft.group, draft.partition), plain, str(error))
        except BuildError as error:
            self._mend_or_withdraw(draft.group, error, plain)
            return None

    def _mend_or_withdraw(
        self, group: Sequence[Lowered], error: BuildError, options: Options
    ) -> None:
        """Find the units that keep the group from compiling, and mend or withdraw them."""
        lowering = self._lowering
        self._deadline = self._deadline or time.monotonic() + options.finalize_search_seconds

        def changes(culprits: Sequence[Lowered]) -> Iterator[Change]:
            # A refusal means that the backend lacks the ops. Only a crash may go in another form.
            if isinstance(error.cause, BackendDied):
                for remedy in (Remedy.BARRIER, Remedy.FLOAT):
                    if not any(remedy in item.remedies for item in culprits):
                        yield change_of(remedy, culprits)

        named = [item for item in group if item.unit.root.label in error.origin[:1]]
        attempt = partial(self._attempt, options=options)
        _, problems, change = find_fault(group, str(error), attempt, changes, self._deadline, named)
        if not change:
            lowering.is_provisional = True
            unsearched = "it is among the nodes that finalize_search_seconds left unsearched"
            problems = {item: f"{unsearched}: {problem}" for item, problem in problems.items()}
        elif self._settings.on_fault:
            self._report(list(problems), options)
        if change and change.remedy is not Remedy.CPU:
            with suppress(Unsupported):
                forms = {item: lowering.in_other_form(item, change.remedy) for item in problems}
                lowering.lowered = [forms.get(item, item) for item in lowering.lowered]
                lowering.repairs.append(Repair(f"A graph did not compile: {error}", [change]))
                return
        lowering.withdraw(problems, RefusedAt.FINALIZE)

    def _report(self, culprits: Sequence[Lowered], options: Options) -> None:
        assert self._settings.on_fault
        with suppress(BuildError):  # Our own rules have turned it down, and not the backend.
            graph = self._prepare(culprits, options)
            self._settings.on_fault(graph, culprits[-1].unit.root.label)

    def _prepare(self, units: Sequence[Lowered], options: Options) -> Graph:
        return prepare(join(self._graph, units), self._lowering.rewriter, options)

    def _compiled(self, draft: _Draft, options: Options, retried: str = "") -> Partition | None:
        settings, group, partition = self._settings, draft.group, draft.partition
        joined, estimated = join(self._graph, group), None
        if settings.is_kept and not retried:
            form = partial(self._prepare, group)
            prepared, estimated = cheapest(
                form, settings.backend, options, is_thorough=settings.portable
            )
        else:
            prepared = draft.prepared or self._prepare(group, options)
        if settings.portable and (names := unportable_values(joined, prepared)):
            if draft.call:
                draft.call.cancel()
            edge = [i for i in group if not names.isdisjoint({*i.graph.inputs, *i.graph.outputs})]
            reason = f"a compiled model cannot have '{min(names)}' at the edge of a QNN graph"
            self._lowering.withdraw(dict.fromkeys(edge, reason), RefusedAt.TYPE)
            return None
        compile = partial(settings.backend.compile, name=partition.name, started=draft.call)
        variant = make_variant(self._graph, joined, prepared, compile)
        kept = prepared if settings.keeps_graphs else None
        variant = replace(variant, unoptimized_because=retried, graph=kept, estimated=estimated)
        return replace(partition, variants=(variant,))

    def _attempt(
        self, units: Sequence[Lowered], change: Change | None, options: Options
    ) -> str | None:
        try:
            if change:
                units = [self._lowering.in_other_form(item, change.remedy) for item in units]
            prepared = self._prepare(units, options)
            if prepared.outputs:
                self._settings.backend.compile(prepared, "search")
        except (BuildError, Unsupported) as error:
            self._lowering.is_provisional |= isinstance(error, BuildError) and _is_hang(error)
            return str(error)
        return None


def _is_hang(error: BuildError) -> bool:
    return isinstance(error.cause, BackendDied) and error.cause.hung
