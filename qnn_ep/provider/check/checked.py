"""A compiled graph with the trust that it has earned, and its runs until then."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from qnn_ep import _native
from qnn_ep.backend.calls import NO_CHECKS, Checks, ProgramSpec
from qnn_ep.backend.program import Variant
from qnn_ep.backend.status import BackendDied, CallError
from qnn_ep.compiler.partition.plan import Partition, Plan, Refusal, RefusedAt
from qnn_ep.compiler.partition.remedies import Remedy, Repair
from qnn_ep.errors import FALLBACK_IS_DISABLED, BackendError, QnnWarning
from qnn_ep.ir.source import SourceGraph, Value
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.check.overflow import is_free_of_overflow, may_overflow
from qnn_ep.provider.planning import Planning
from qnn_ep.provider.run.pieces import Pieces, RunVariant


class Status(StrEnum):
    """What the self-check knows of a graph. From the least assuring to the most."""

    UNTRIED = "untried"
    UNCHECKED = "unchecked"  # The check is off, or there is nothing to compare with.
    REPAIRED = "repaired"
    PASSED = "passed"


@dataclass(eq=False)
class Findings:
    """What the checks of one partition have found, at any shapes."""

    label: str
    repairs: list[Repair] = field(default_factory=list)
    has_warned_unchecked: bool = False

    def add(self, repair: Repair) -> None:
        if all(repair.options != earlier.options for earlier in self.repairs):
            self.repairs.append(repair)
            warnings.warn(str(repair), QnnWarning, stacklevel=2)

    def cannot_check(self, why: Exception) -> None:
        if not self.has_warned_unchecked:
            self.has_warned_unchecked = True
            message = f"{self.label} is not checked: the CPU provider fails on it: {why}"
            warnings.warn(message, QnnWarning, stacklevel=2)


class Checked:
    """`partition` is part of `model`, and has one variant. A padded graph is a model of its own."""

    def __init__(
        self, planning: Planning, findings: Findings, model: SourceGraph, partition: Partition
    ) -> None:
        (variant,) = partition.variants
        self._planning, self._connection, self._findings = planning, planning.connection, findings
        self._model, self._partition = model, partition.without_variants()
        self.inputs, self.outputs = variant.inputs, partition.outputs
        self.pieces = Pieces(Plan(replace(model, outputs=self.outputs), (partition,), ()))
        self._verdict, self._remember = variant.verdict, variant.remember
        self._repair: Repair | None = None
        self._error = ""  # Why it must not run at all.
        self._lock = threading.RLock()  # For runs on trial.
        self._routed: dict[Variant, Variant] = {}

        backend, debug = self._connection.backend, planning.options.debug
        self.may_overflow = backend.target.is_htp and may_overflow(model, partition)
        self._checks: Checks = {
            "int32_range": True,
            "saturation": self.may_overflow,
            "half_range": debug and backend.target.is_htp,
            "quiet_log": debug,
        }
        self._mode, self.status = planning.verify_mode(partition), Status.UNTRIED
        if self._mode == "first" and variant.verdict == Status.PASSED:
            self.status = Status.PASSED
        # A compiled model's graph has no estimate of its time, and was tried when it was compiled.
        may_crash = backend.runs_in_worker and variant.executable and variant.executable.timeout
        if self._mode == "off" and not may_crash:
            self.status = Status.UNCHECKED

    @property
    def is_on_trial(self) -> bool:
        """Whether its next run has to go through `run`."""
        is_always = self._mode == "always" and self.status is not Status.UNCHECKED
        return self.status is Status.UNTRIED or is_always

    @property
    def needs_constants(self) -> bool:
        """Whether the CPU provider may yet have to compute with them."""
        return self.is_on_trial or self.may_overflow or bool(self.pieces.refusals)

    def program(self, variant: Variant) -> _native.Program:
        """For one of its pieces."""
        return self._route(variant).bind(variant.spec(self._checks))

    def reroute(self) -> None:
        """A recording has begun or ended."""
        self._routed = {}

    def run(self, values: Mapping[str, Value]) -> Mapping[str, Array]:
        """The right results. Another thread may have ended the trial meanwhile."""
        with self._lock:
            if self._error:
                raise BackendError(self._error)
            if self.is_on_trial and (results := self._try(values)) is not None:
                return results
        try:
            return self._run(values, self._checks)
        except OverflowError:
            return self.rule_out_overflow(values)

    def rule_out_overflow(self, values: Mapping[str, Value]) -> Mapping[str, Array]:
        """For a run that had an integer output at the limit of 32 bits, which may be right."""
        results, partition = self._run(values, NO_CHECKS), self._partition
        graph = None if partition.is_compiled else partition.subgraph(self._model, values)
        if is_free_of_overflow(graph, values, results):
            return results
        return self._run(values, self._checks)  # Its error names the output.

    def _run(self, values: Mapping[str, Value], checks: Checks) -> Mapping[str, Array]:
        return self.pieces.run(values, lambda v, arrays: self._route(v).run(arrays, checks, _here))

    def _route(self, variant: Variant) -> Variant:
        routed = self._routed
        if variant not in routed:
            routed[variant] = self._connection.route(variant)
        return routed[variant]

    def _try(self, values: Mapping[str, Value]) -> Mapping[str, Array] | None:
        """None if the run is to be made again in this process, to be observed or for its checks."""
        backend, is_untried = self._connection.backend, self.status is Status.UNTRIED
        in_worker = backend.runs_in_worker and is_untried
        checks = {**self._checks, "saturation": False}  # The check sees it better, and repairs it.

        def run_variant(variant: Variant, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
            if self.status is not Status.UNTRIED:
                return self._route(variant).run(arrays, checks, _here)
            routed = variant if in_worker else self._route(variant)
            return routed.run(arrays, checks, backend.run_untried)

        before = self.pieces
        try:
            results = self._check(values, run_variant) if self._mode != "off" else None
            if results is None and self.status is Status.UNTRIED:
                results = self.pieces.run(values, run_variant)
                self.status = Status.UNCHECKED
                results = None if self.may_overflow else results
        except (BackendDied, CallError) as error:
            is_off = self._mode == "off"
            hint = "; with verify=first, the node is found and repaired" if is_off else ""
            raise BackendError(f"{self._findings.label}: {error}{hint}") from error
        finally:
            _native.release_free_memory()
        is_observed = backend.is_observed or self._connection.late_backend
        return None if is_observed and (in_worker or self.pieces is not before) else results

    def _check(
        self, values: Mapping[str, Value], run_variant: RunVariant
    ) -> Mapping[str, Array] | None:
        """The right results, or None if this run has not been made."""
        if self.status is Status.UNTRIED and isinstance(self._verdict, list):
            from qnn_ep.provider.check.replanning import Replanning

            stored = Repair.from_json(self._verdict)
            graph = self._partition.subgraph(self._model, values)
            plan = Replanning(self._planning, self._partition.name, graph).plan(stored)
            self._adopt(Pieces(plan), stored, values)
            if not self.is_on_trial:
                return None

        from qnn_ep.provider.check.self_check import SelfCheck, Unchecked

        check = SelfCheck(self._planning, self._model, self._partition)
        known: Sequence[Repair] = self._findings.repairs[:]
        try:
            verdict = check.run(self.pieces, self._repair, values, run_variant, known)
        except Unchecked as error:
            self._findings.cannot_check(error)
            return None
        trial, repair = verdict.trial, verdict.repair
        if trial is None:
            assert repair
            message = (
                f"{FALLBACK_IS_DISABLED}, but only the CPU is right for "
                f"{repair.nodes(Remedy.CPU)}: {repair.problem}"
            )
            self._error = "" if verdict.is_provisional else message
            raise BackendError(f"{message} ({repair.outcome})" if repair.outcome else message)
        is_news = self.status is Status.UNTRIED or repair is not self._repair
        if is_news and verdict.is_conclusive and not verdict.is_provisional:
            self._remember(repair or Status.PASSED)
        if repair and repair is not self._repair:
            self._adopt(trial.pieces, repair, values)
        elif self.status is Status.UNTRIED and verdict.is_conclusive:
            self.status = Status.PASSED
        return trial.results

    def _adopt(self, pieces: Pieces, repair: Repair, values: Mapping[str, Value]) -> None:
        pieces.refusals = [_blamed(refusal, repair) for refusal in pieces.refusals]
        pieces.take_constants(values)
        self.pieces, self._repair, self.status, self._routed = pieces, repair, Status.REPAIRED, {}
        self._findings.add(repair)


def _here(variant: Variant, spec: ProgramSpec, inputs: list[Array]) -> list[bytearray]:
    return variant.bind(spec).run(inputs)


def _blamed(refusal: Refusal, repair: Repair) -> Refusal:
    """The planner only knows that an option keeps the node on the CPU."""
    if refusal.stage is not RefusedAt.OPTION:
        return refusal
    return replace(refusal, stage=RefusedAt.CHECK, reason=repair.problem)
