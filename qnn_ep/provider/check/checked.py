"""A compiled graph with the trust that it has earned, and the runs in which it earns more."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING

import numpy as np

from qnn_ep import _native
from qnn_ep.backend.calls import NO_CHECKS, Checks, ProgramSpec
from qnn_ep.backend.program import Variant
from qnn_ep.backend.status import BackendDied, CallError
from qnn_ep.compiler.partition.plan import Partition, Plan, Refusal, RefusedAt
from qnn_ep.compiler.partition.remedies import Remedy, Repair
from qnn_ep.errors import FALLBACK_IS_DISABLED, BackendError
from qnn_ep.ir.source import SourceGraph, Value
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.check import watches
from qnn_ep.provider.check.findings import Findings
from qnn_ep.provider.check.overflow import is_free_of_overflow, may_overflow
from qnn_ep.provider.check.trust import Probe, Reading, Trust
from qnn_ep.provider.planning import Planning
from qnn_ep.provider.run.pieces import Pieces, RunVariant

if TYPE_CHECKING:
    from qnn_ep.provider.check.self_check import SelfCheck
    from qnn_ep.provider.check.trials import Trial

Results = Mapping[str, Array]
# If the CPU provider fails on this many inputs and takes none, the inputs are not at fault.
_MOST_REJECTIONS = 16


class Status(StrEnum):
    """What the self-check knows of a graph. From the least assuring to the most."""

    UNTRIED = "untried"
    UNCHECKED = "unchecked"  # The check is off, or there is nothing to compare with.
    REPAIRED = "repaired"
    PASSED = "passed"


class Checked:
    """`partition` is part of `model`, and has one variant. A padded graph is a model of its own.

    `form` names that variant in the cache, and it has outputs for the tensors in `watched`.
    """

    def __init__(
        self,
        planning: Planning,
        findings: Findings,
        model: SourceGraph,
        partition: Partition,
        form: str,
        watched: frozenset[str] = frozenset(),
    ) -> None:
        (variant,) = partition.variants
        self._planning, self._connection, self.findings = planning, planning.connection, findings
        self._model, self._partition = model, partition.without_variants()
        self.inputs, self.outputs = variant.inputs, partition.outputs
        self._mode, self._lock = planning.verify_mode(partition), threading.RLock()
        self._rejections = 0
        self._error: tuple[Mapping[Probe, Reading], str] | None = (
            None  # With the inputs that showed it.
        )
        backend, debug = self._connection.backend, planning.options.debug
        self.may_overflow = backend.target.is_htp and may_overflow(model, partition)
        self._checks: Checks = {
            "int32_range": True,
            "saturation": self.may_overflow,
            "half_range": debug and backend.target.is_htp,
            "quiet_log": debug,
        }
        plan = Plan(replace(model, outputs=tuple(variant.outputs)), (partition,), ())
        self._take(Pieces(plan, form), None, watched)

    def _take(self, pieces: Pieces, repair: Repair | None, watched: frozenset[str]) -> None:
        """Run as these pieces from now on, with whatever trust an earlier session has left."""
        stored = self.findings.trust_in(pieces.form) if self._mode in ("auto", "first") else None
        trust = Trust.from_json(stored) if stored else Trust()
        # A compiled model's graph has no estimate of its time, and was tried when it was compiled.
        is_new = any(each.executable and each.executable.timeout for each in pieces.variants)
        status = Status.UNTRIED
        if stored and (trust.regions or self._mode == "first"):
            status = Status.REPAIRED if repair else Status.PASSED
        elif self._mode == "off" and not (is_new and self._connection.backend.runs_in_worker):
            status = Status.UNCHECKED
        self.pieces, self._repair, self._watched = pieces, repair, watched
        self.trust, self.status, self._routed = trust, status, dict[Variant, Variant]()

    @property
    def is_on_trial(self) -> bool:
        """Whether its next run has to go through `run`."""
        is_always = self._mode == "always" and self.status is not Status.UNCHECKED
        is_behind = self._repair is not self.findings.repair
        return self.status is Status.UNTRIED or is_always or is_behind

    @property
    def is_guarded(self) -> bool:
        return self._mode == "auto" and self.status is not Status.UNCHECKED

    @property
    def needs_constants(self) -> bool:
        """Whether the CPU provider may yet have to compute with them."""
        is_doubted = self.is_on_trial or self.is_guarded or self.may_overflow
        return is_doubted or bool(self.pieces.refusals)

    def program(self, variant: Variant) -> _native.Program:
        """For one of its pieces."""
        return self._route(variant).bind(variant.spec(self._checks))

    def reroute(self) -> None:
        """A recording has begun or ended."""
        self._routed = {}

    def give_up(self, why: object) -> None:
        """There is nothing to compare with."""
        self.status = Status.UNCHECKED
        self.findings.cannot_check(why)

    def run(self, values: Mapping[str, Value]) -> Results | None:
        """A run on trial. None if the trial turns out to be over, so that native steps make it."""
        with self._lock:
            self._catch_up(values)
            if not self.is_on_trial:
                return None
            results = self._try(values)
        return self._run_here(values) if results is None else results

    def settle_doubt(self, values: Mapping[str, Value]) -> Results:
        """A run that the guard has sent back, or that had an integer at the limit of 32 bits."""
        if not self.is_guarded:
            return (self._rule_out_overflow if self.may_overflow else self._run_here)(values)
        with self._lock:
            self._catch_up(values)
            results = self._try(values)
        return self._run_here(values) if results is None else results

    def _run_here(self, values: Mapping[str, Value]) -> Results:
        try:
            return self._run(values, self._checks)
        except OverflowError:
            return self._rule_out_overflow(values)

    def _rule_out_overflow(self, values: Mapping[str, Value]) -> Results:
        results, partition = self._run(values, NO_CHECKS), self._partition
        graph = None if partition.is_compiled else partition.subgraph(self._model, values)
        if is_free_of_overflow(graph, values, {name: results[name] for name in self.outputs}):
            return results
        return self._run(values, self._checks)  # Its error names the output.

    def _run(self, values: Mapping[str, Value], checks: Checks) -> Results:
        return self.pieces.run(values, lambda v, arrays: self._route(v).run(arrays, checks, _here))

    def _route(self, variant: Variant) -> Variant:
        routed = self._routed
        if variant not in routed:
            routed[variant] = self._connection.route(variant)
        return routed[variant]

    def _catch_up(self, values: Mapping[str, Value]) -> None:
        """Take on what has been found at other shapes, or in an earlier session."""
        repair, watched = self.findings.repair, self._watched
        is_behind = repair is not self._repair
        if self._mode == "auto" and (is_behind or self.status is Status.UNTRIED):
            watched = watches.inside(self._model, self.findings.watched)
        if is_behind or not watched <= self._watched:
            from qnn_ep.provider.check.replanning import Replanning

            graph = self._partition.subgraph(self._model, values)
            replanning = Replanning(self._planning, self._partition.name, graph)
            plan = replanning.plan(repair or Repair(""), watched)
            self._adopt(Pieces(plan), repair, watched, values)

    def _adopt(
        self,
        pieces: Pieces,
        repair: Repair | None,
        watched: frozenset[str],
        values: Mapping[str, Value],
    ) -> None:
        pieces.take_constants(values)
        if repair:
            pieces.refusals = [_blamed(refusal, repair) for refusal in pieces.refusals]
        self._take(pieces, repair, watched)
        if repair:
            self.findings.announce(repair)

    def _try(self, values: Mapping[str, Value]) -> Results | None:
        """None if the run is to be made again in this process, to be observed or for its checks."""
        backend, is_untried = self._connection.backend, self.status is Status.UNTRIED
        in_worker = backend.runs_in_worker and is_untried
        checks = {**self._checks, "saturation": False}  # The check sees it better, and repairs it.

        def run_variant(variant: Variant, arrays: Mapping[str, Array]) -> Results:
            if not is_untried:
                return self._route(variant).run(arrays, checks, _here)
            routed = variant if in_worker else self._route(variant)
            return routed.run(arrays, checks, backend.run_untried)

        before = self.pieces
        try:
            results, is_from_cpu = None, False
            if self._mode != "off":
                results, is_from_cpu = self._check(values, run_variant)
            if results is None and is_untried:
                results = self.pieces.run(values, run_variant)
                self.status = Status.UNCHECKED if self._mode == "off" else self.status
                results = None if self.may_overflow else results
        except (BackendDied, CallError) as error:
            is_off = self._mode == "off"
            hint = "; with verify=auto, the node is found and repaired" if is_off else ""
            raise BackendError(f"{self.findings.partition.label}: {error}{hint}") from error
        finally:
            _native.release_free_memory()
        is_observed = (backend.is_observed or self._connection.late_backend) and not is_from_cpu
        return None if is_observed and (in_worker or self.pieces is not before) else results

    def _check(
        self, values: Mapping[str, Value], run_variant: RunVariant
    ) -> tuple[Results | None, bool]:
        """The right results, and whether the CPU made them. None if the run has not been made."""
        from qnn_ep.provider.check.self_check import SelfCheck, Unchecked

        findings, start = self.findings, time.perf_counter()
        readings = {probe: probe.read(values) for probe in findings.probes_in(values)}
        if self._error and (self._mode == "first" or self._error[0] == readings):
            raise BackendError(self._error[1])
        try:
            check = SelfCheck(self._planning, self._model, self._partition, values)
        except Unchecked as error:
            self._rejections += self.status is Status.UNTRIED
            is_hopeless = error.is_for_good or self._rejections == _MOST_REJECTIONS
            (self.give_up if is_hopeless else findings.cannot_check)(error)
            return None, False
        seconds = time.perf_counter() - start
        findings.checks += 1
        if odd := [probe.name for probe, x in readings.items() if not probe.is_finite(x)]:
            return self._without_numbers(check, odd[0], run_variant)

        trial, repair, is_provisional = check.run(self.pieces, self._repair, run_variant)
        if trial is None:
            assert repair
            message = (
                f"{FALLBACK_IS_DISABLED}, but only the CPU is right for "
                f"{repair.nodes(Remedy.CPU)}: {repair.problem}"
            )
            self._error = None if is_provisional else (readings, message)
            raise BackendError(f"{message} ({repair.outcome})" if repair.outcome else message)
        if repair and repair is not self._repair:
            findings.add_repair(repair, is_provisional=is_provisional)
            self._adopt(trial.pieces, repair, frozenset(), values)
        if not check.reference.says_nothing:
            trial = self._earn_trust(check, trial, readings, seconds)
        return trial.results, False

    def _without_numbers(
        self, check: SelfCheck, name: str, run_variant: RunVariant
    ) -> tuple[Results, bool]:
        """HTP has no NaN and no infinity. That is no fault of the graph, and earns it no trust."""
        expected = check.reference.expected
        trial = check.trials.judge(self.pieces, self._repair or Repair(""), run_variant)
        if not trial.problem and all(np.isfinite(y).all() for y in expected.values()):
            return trial.results, False
        if not self._planning.allows_cpu:
            raise BackendError(
                f"{FALLBACK_IS_DISABLED}, but '{name}' holds NaN or infinity, which the NPU lacks"
            )
        return expected, True

    def _earn_trust(
        self, check: SelfCheck, trial: Trial, readings: Mapping[Probe, Reading], seconds: float
    ) -> Trial:
        """After a run that has passed. Gives that run, or the same one with more watches."""
        if self._planning.writes_context:
            from qnn_ep.provider.check.margins import Margins

            known = self.findings.limits
            known |= Margins(check.trials, trial, self._repair or Repair(""), known).overflow_limits
        elif self._mode == "auto":
            from qnn_ep.provider.check.margins import Margins

            repair, earlier = self._repair or Repair(""), self.trust
            margins = Margins(check.trials, trial, repair, self.findings.watched)
            if wanted := margins.to_watch - self._watched:
                wanted |= watches.inside(self._model, self.findings.watched | self._watched)
                watching = check.trials.whole(repair, wanted)
                more_on_cpu = len(watching.pieces.refusals) > len(self.pieces.refusals)
                if not watching.problem and not more_on_cpu:
                    self.findings.watch(wanted)
                    self._adopt((trial := watching).pieces, self._repair, wanted, check.values)
            self.trust = margins.added_to(earlier, readings, self._watched, seconds)
        if self._mode == "auto" or not self.findings.trust_in(self.pieces.form):
            self.findings.note_trust(self.pieces.form, self.trust._asdict())
        self.status = Status.REPAIRED if self._repair else Status.PASSED
        return trial


def _here(variant: Variant, spec: ProgramSpec, inputs: list[Array]) -> list[bytearray]:
    return variant.bind(spec).run(inputs)


def _blamed(refusal: Refusal, repair: Repair) -> Refusal:
    """The planner only knows that an option keeps the node on the CPU."""
    if refusal.stage is not RefusedAt.OPTION:
        return refusal
    return replace(refusal, stage=RefusedAt.CHECK, reason=repair.problem)
