"""Finds the nodes that make a partition wrong, and the cheapest form in which they are right."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

from qnn_ep._util.text import shortened
from qnn_ep.backend.worker import stop_idle_workers
from qnn_ep.compiler import pipeline
from qnn_ep.compiler.fusions.powers import filter_bank
from qnn_ep.compiler.partition.culprits import change_of, find_fault
from qnn_ep.compiler.partition.lowering import Lowered
from qnn_ep.compiler.partition.remedies import Change, Remedy, Repair
from qnn_ep.compiler.quantize.group_qdq import DEQUANTIZE, QUANTIZE
from qnn_ep.ir.tensor import HALF_MAX
from qnn_ep.provider.check import ranges
from qnn_ep.provider.check.criterion import GOOD_DB
from qnn_ep.provider.check.survey import limit_of
from qnn_ep.provider.check.trials import HARMLESS_DB, NEAR_THE_FLOOR_DB, Trial, Trials

# A tensor leaves half precision if it alone brings an output under the first, or if that is not
# enough under the second.
_FRAGILE_DB = 35.0, 48.0
_BELOW_THE_FLOOR = 15.0  # In dB. So much more noise than rounding explains is usual.


class Repairer:
    """Calls `found` with the culprits of each fault, and the repair so far."""

    def __init__(
        self,
        trials: Trials,
        found: Callable[[Repair, Sequence[Lowered]], None],
        seconds: float,
        allows_cpu: bool,
    ) -> None:
        self._trials, self._found = trials, found
        self._deadline, self._allows_cpu = time.monotonic() + seconds, allows_cpu
        self._units: list[Lowered] = []
        self._repair = Repair("")
        self.is_provisional = False

    def run(self, failed: Trial, start: Repair) -> tuple[Repair, Trial | None]:
        """The repair, and a run with it that passed. No run if it needs a CPU that is not allowed.

        Each round mends one fault. `failed` is a run of the whole with `start`. If it was only
        noisy, and no tensor is to blame, it is given back.
        """
        self._repair, trial = start, failed
        for least_db in _FRAGILE_DB if failed.results else ():
            trial = self._mend_ranges(trial, least_db)
            if self._needs_forbidden_cpu:
                return self._repair, None
            if not trial.problem and self._is_near_the_floor(trial):
                break
        while trial.problem:
            self.is_provisional |= trial.is_provisional
            self._lower()
            self._mend_one_fault(trial.problem)
            if self._needs_forbidden_cpu:
                return self._repair, None
            stop_idle_workers()
            trial = self._trials.whole(self._repair)
            if not self._units:
                break  # Nothing is left on the NPU, so there is nothing more to mend.
        self.is_provisional |= trial.is_provisional
        return self._repair, trial

    @property
    def _needs_forbidden_cpu(self) -> bool:
        return not self._allows_cpu and bool(self._repair.nodes(Remedy.CPU))

    def _lower(self) -> None:
        lowered = self._trials.replanning.lower(self._repair).lowered
        self._units = [x for x in lowered if not _is_folded(x)]

    def _is_near_the_floor(self, trial: Trial) -> bool:
        reference = self._trials.reference
        sqnr_db = reference.sqnr_db(trial.results)
        if sqnr_db >= NEAR_THE_FLOOR_DB:
            return True
        # In float, a low floor is itself the work of tensors that could be moved.
        is_good = sqnr_db >= GOOD_DB or reference.is_quantized
        is_near = is_good and sqnr_db >= reference.floor_db() - _BELOW_THE_FLOOR
        return is_near or not self._allows_cpu

    def _mend_ranges(self, trial: Trial, least_db: float) -> Trial:
        """Scales or moves the tensors that half precision fails, if there are any."""
        trials, reference, start = self._trials, self._trials.reference, self._repair
        rooms, graph = trials.rooms(trial.pieces, start), reference.graph
        floats = [name for name in rooms if limit_of(graph.values[name]) == HALF_MAX]
        over = [name for name in floats if rooms[name] < 1]
        over = over if over and reference.suffers_from(over, HARMLESS_DB) else []
        over += (name for name in rooms if rooms[name] < 1 and name not in floats)
        others = [
            x
            for x in floats
            if rooms[x] >= 1 and x in trial.pieces.edges and not self._is_quantized(x)
        ]
        weak = ranges.fragile(reference, others, least_db, self._deadline)
        if not over and not weak:
            return trial
        self._lower()
        for bank in (filter_bank(item.unit) for item in ranges.users_of(self._units, weak)):
            weak += ranges.fragile_signals(reference, bank, least_db)
        if over and "overflowed" not in start.problem:
            largest = f"'{shortened(over[0])}' reaches {reference.survey.largest(over[0]):.3g}"
            start = start._replace(problem=f"{start.problem}; {largest}, and has overflowed")
        scaled, unscaled = ranges.scaling(reference, self._units, over, weak)
        attempts = [(scaled, {*weak, *unscaled})] * bool(scaled) + [([], {*weak, *over})]
        for changes, moved in attempts:
            moves = ranges.to_cpu(self._units, moved)
            self._repair = start._replace(changes=(*start.changes, *changes, *moves))
            if self._needs_forbidden_cpu:
                break
            trial = trials.whole(self._repair)
            if not trial.problem and self._is_near_the_floor(trial):
                break
        if culprits := ranges.users_of(self._units, {*weak, *over}):
            self._found(start, culprits)
        return trial

    def _is_quantized(self, name: str) -> bool:
        """Then the NPU holds it as integers."""
        graph = self._trials.reference.graph
        readers, maker = graph.readers[name], graph.producers.get(name)
        return bool(maker and maker.op == DEQUANTIZE) or any(x.op == QUANTIZE for x in readers)

    def _mend_one_fault(self, problem: str) -> None:
        if not self._units:
            return self._all_to_cpu("no node is wrong by itself")
        fault = find_fault(self._units, problem, self._problem, self._changes, self._deadline)
        if not fault.change:
            self.is_provisional = True
            return self._all_to_cpu("repair_seconds ran out before the nodes were found")
        self._found(self._repair, fault.culprits)
        return self._add(fault.change)

    def _changes(self, culprits: Sequence[Lowered]) -> Iterator[Change]:
        """Those that could help and have not been made, the cheapest first."""
        units, on_cpu = [item.unit.members for item in culprits], change_of(Remedy.CPU, culprits)
        traces = (variant.trace for variant in self._try(culprits).pieces.variants)
        fired = {firing.rule for trace in traces for firing in trace}
        optional = (step.name for step in pipeline.OPTIMIZATIONS if step not in pipeline.TIDYING)
        unoptimized = sorted({f"-{name}" for name in optional if name in fired})
        is_quantized = any(node.op in (QUANTIZE, DEQUANTIZE) for unit in units for node in unit)
        candidates = {
            Remedy.UNOPTIMIZED: unoptimized,
            Remedy.BARRIER: on_cpu.entries,
            Remedy.FLOAT: on_cpu.entries if is_quantized else (),
            Remedy.SEPARATE: on_cpu.entries if len(culprits) > 1 else (),
        }
        for remedy, entries in candidates.items():
            if not set(self._repair.options.get(remedy, ())).issuperset(entries):
                yield Change(remedy, on_cpu.nodes, entries)

    def _problem(self, kept: Sequence[Lowered], change: Change | None) -> str | None:
        return self._try(kept, *([change] if change else [])).problem

    def _try(self, kept: Sequence[Lowered], *changes: Change) -> Trial:
        """With only these units on the NPU."""
        others = set(self._units).difference(kept)
        repair = self._repair._replace(changes=(*self._repair.changes, *changes))
        trial = self._trials.without({n for item in others for n in item.unit.members}, repair)
        self.is_provisional |= trial.is_provisional
        return trial

    def _add(self, change: Change) -> None:
        self._repair = self._repair._replace(changes=(*self._repair.changes, change))

    def _all_to_cpu(self, why: str) -> None:
        self._add(Change.of(Remedy.CPU, [[node] for node in self._trials.reference.graph.nodes]))
        self._repair, self._units = self._repair._replace(outcome=why), []


def _is_folded(item: Lowered) -> bool:
    return all(y.is_constant for y in item.graph.outputs.values())
