"""A partition, once ONNX Runtime has made one node of it."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from qnn_ep import _native
from qnn_ep.backend.calls import NO_CHECKS, Checks, ProgramSpec
from qnn_ep.backend.library import forward_log
from qnn_ep.backend.program import Port, Variant
from qnn_ep.backend.status import BackendDied, CallError
from qnn_ep.compiler.partition.plan import Partition, Plan, Refusal, RefusedAt
from qnn_ep.compiler.partition.remedies import Remedy, Repair
from qnn_ep.errors import FALLBACK_IS_DISABLED, BackendError, InputError, QnnWarning
from qnn_ep.ir.source import SourceGraph, Value
from qnn_ep.ir.source.reading import read_value
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.check.overflow import is_free_of_overflow, may_overflow
from qnn_ep.provider.planning import Planning
from qnn_ep.provider.run.schedule import Schedule

if TYPE_CHECKING:
    from qnn_ep.compiler.padding.padding import Padding, Run


class Status(StrEnum):
    """What the self-check knows of a graph. From the least assuring to the most."""

    UNTRIED = "untried"
    UNCHECKED = "unchecked"  # The check is off, or there is nothing to compare with.
    REPAIRED = "repaired"
    PASSED = "passed"


@dataclass(eq=False)
class Specialization:
    """How the partition runs for one set of input shapes, or with `padding` for a range of them."""

    model: SourceGraph  # With `padding`, this is the padded graph, and `partition` is all of it.
    partition: Partition
    padding: Padding | None
    inputs: Mapping[str, Port]
    schedule: Schedule
    cached: Variant  # As it was first compiled. It holds no graph, but can store the verdict.
    status: Status = Status.UNTRIED
    repair: Repair | None = None
    error: str = ""  # Why it must not run at all.
    program: _native.Program | None = None  # Once it may run without Python.
    routed: dict[Variant, Variant] = field(default_factory=dict)

    def takes(self, values: Mapping[str, Value]) -> bool:
        """As they are, with no padding."""
        if self.padding:
            return False
        for name, port in self.inputs.items():
            array = values[name].array if name in values else None
            if array is None or array.shape != port.shape:
                return False
            if port.fixed is not None and port.fixed != array.tobytes():
                return False
        return True


class Found(NamedTuple):
    specialization: Specialization | None  # None if the CPU provider is to run these inputs.
    run: Run | None  # If they are padded.
    values: Mapping[str, Value]  # What the specialization reads.


class FusedNode:
    """native/plugin/fused_node.cpp runs `kernel`, and calls the methods only when it must.

    A graph gets into the kernel once it has earned trust. Until then, and for good if a repair has
    cut it into pieces, its runs come to `miss`. `constants` has the weights of a static partition,
    which ONNX Runtime has dropped, for the CPU provider to compute with.
    """

    def __init__(
        self,
        planning: Planning,
        model: SourceGraph,
        partition: Partition,
        edges: tuple[Sequence[str], Sequence[str]],
        constants: Mapping[str, Value],
    ) -> None:
        self.partition, (self.inputs, self.outputs) = partition.without_variants(), edges
        self.kernel = _native.Kernel()
        self.fallbacks: dict[str, tuple[Refusal, ...]] = {}  # By the shapes that run on the CPU.
        self.repairs: list[Repair] = []
        self._planning, self._model, self._constants = planning, model, constants
        self._connection, self._lock = planning.connection, threading.RLock()
        debug, is_htp = planning.options.debug, self._connection.backend.target.is_htp
        self._checks: Checks = {
            "int32_range": True,
            "saturation": is_htp and may_overflow(model, partition),
            "half_range": debug and is_htp,
            "quiet_log": debug,
        }
        self._has_warned_unchecked = False
        self.specializations = [self._specialize(variant) for variant in partition.variants]
        self._install()

    @property
    def variants(self) -> list[Variant]:
        """All graphs that are in use."""
        return [variant for each in self.specializations for variant in each.schedule.variants]

    def reroute(self) -> None:
        with self._lock:
            for each in self.specializations:
                each.program, each.routed = None, {}
            self._install()

    def miss(self, tensors: Sequence[Any]) -> Any:
        """No program takes these inputs. Returns one that does, or else the outputs."""
        with self._lock:
            given = self._values(tensors)
            found, run, values = self._find(given) or self._add_specialization(given)
            if found:
                others = (each for each in self.specializations if each is not found)
                self.specializations = [found, *others]
            if found and found.error:
                raise BackendError(found.error)
            results = self._try(found, values) if found and self._is_on_trial(found) else None
            program = found and found.program
        if results is None and program:
            return program
        if results is None:
            results = self._run_pieces(found, values) if found else self._fall_back(values)
        if found and found.padding and run:
            results = found.padding.finish(run, results)
        return [results[name] for name in self.outputs]

    def _find(self, values: Mapping[str, Value]) -> Found | None:
        for each in self.specializations:
            if each.takes(values):
                return Found(each, None, values)
        for each in self.specializations:
            if each.padding and (started := each.padding.start(values)):
                return Found(each, *started)
        return None

    def is_exact(self, tensors: Sequence[Any]) -> bool:
        """The run on these inputs had an integer output at the limit of 32 bits."""
        values = self._values(tensors)
        found = next((each for each in self.specializations if each.takes(values)), None)
        return found is not None and self._is_free_of_overflow(
            found, values, self._run(found, values, NO_CHECKS)
        )

    def _is_free_of_overflow(
        self, each: Specialization, values: Mapping[str, Value], results: Mapping[str, Array]
    ) -> bool:
        graph = None if each.partition.is_compiled else each.partition.subgraph(each.model, values)
        return is_free_of_overflow(graph, values, results)

    def _values(self, tensors: Sequence[Any]) -> dict[str, Value]:
        given = zip(self.inputs, tensors, strict=True)
        return {**self._constants, **{name: read_value(name, 0, None, x) for name, x in given}}

    def failed(self, call: str, status: int, log: Sequence[str]) -> str:
        """The message for a run that the backend failed."""
        forward_log()
        return f"qnn_ep: {self.partition.label}: {CallError(call, status, log)}"

    def close(self) -> None:
        self.specializations, self._constants, self.kernel.programs = [], {}, []

    def _add_specialization(self, values: Mapping[str, Value]) -> Found:
        shapes = {name: list(values[name].shape or ()) for name in self.inputs}
        raise InputError(
            f"{self.partition.label} got the shapes {shapes}, which the model does not declare"
        )

    def _fall_back(self, values: Mapping[str, Value]) -> Mapping[str, Array]:
        """For the inputs that `_add_specialization` has turned away."""
        raise NotImplementedError

    def _specialize(self, variant: Variant) -> Specialization:
        partition = replace(self.partition, variants=(variant,))
        return self._specialize_plan(Plan(self._model, (partition,), ()), self.outputs)

    def _specialize_plan(
        self, plan: Plan, outputs: Sequence[str], padding: Padding | None = None
    ) -> Specialization:
        """`plan` has one partition, with one variant."""
        (partition,) = plan.partitions
        (variant,) = partition.variants
        made = Specialization(
            plan.graph,
            partition.without_variants(),
            padding,
            {name: port for name, port in variant.inputs.items() if name in self.inputs},
            Schedule(replace(plan, graph=replace(plan.graph, outputs=tuple(outputs)))),
            replace(variant, executable=None, graph=None),
        )
        mode, backend = self._planning.verify_mode(self.partition), self._connection.backend
        if mode == "first" and variant.verdict == Status.PASSED:
            made.status = Status.PASSED
        # A compiled model's graph has no estimate of its time, and was tried when it was compiled.
        is_guarded = backend.runs_in_worker and variant.executable and variant.executable.timeout
        if mode == "off" and not is_guarded:
            made.status = Status.UNCHECKED
        return made

    def _is_on_trial(self, each: Specialization) -> bool:
        is_always = self._planning.verify_mode(self.partition) == "always"
        return each.status is Status.UNTRIED or (is_always and each.status is not Status.UNCHECKED)

    def _install(self) -> None:
        for each in self.specializations:
            variant = each.schedule.sole_variant
            if variant and not (each.program or each.padding or self._is_on_trial(each)):
                spec = variant.spec(self.partition.label, self.inputs, self.outputs, self._checks)
                each.program = self._connection.route(variant).bind(spec)
        wanted = [each.program for each in self.specializations if each.program]
        running = [program for program in self.kernel.programs if program in wanted]
        self.kernel.programs = [program for program in wanted if program not in running] + running
        needs_cpu = (self._is_on_trial(x) or x.schedule.refusals for x in self.specializations)
        if not any(needs_cpu) and not self._checks["saturation"]:
            self._constants = {}

    def _run_pieces(self, each: Specialization, values: Mapping[str, Value]) -> Mapping[str, Array]:
        try:
            return self._run(each, values, self._checks)
        except OverflowError:
            results = self._run(each, values, NO_CHECKS)
            if self._is_free_of_overflow(each, values, results):
                return results
            raise

    def _run(
        self, each: Specialization, values: Mapping[str, Value], checks: Checks
    ) -> Mapping[str, Array]:
        def run_variant(variant: Variant, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
            return self._routed(each, variant).run(self.partition.label, arrays, checks, _here)

        return each.schedule.run(values, run_variant)

    def _routed(self, each: Specialization, variant: Variant) -> Variant:
        if variant not in each.routed:
            each.routed[variant] = self._connection.route(variant)
        return each.routed[variant]

    def _try(self, each: Specialization, values: Mapping[str, Value]) -> Mapping[str, Array] | None:
        """A run on trial. None if it is to be made again here, to be observed or for its checks."""
        backend = self._connection.backend
        in_worker = backend.runs_in_worker and each.status is Status.UNTRIED
        is_checked = self._planning.verify_mode(self.partition) != "off"
        checks = {**self._checks, "saturation": False}  # The check sees it better, and repairs it.

        def run_variant(variant: Variant, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
            if each.status is not Status.UNTRIED:
                return self._routed(each, variant).run(self.partition.label, arrays, checks, _here)
            routed = variant if in_worker else self._routed(each, variant)
            return routed.run(self.partition.label, arrays, checks, backend.run_untried)

        before = each.schedule
        try:
            results = self._check(each, values, run_variant) if is_checked else None
            if results is None and each.status is Status.UNTRIED:
                results = each.schedule.run(values, run_variant)
                each.status = Status.UNCHECKED
                results = None if self._checks["saturation"] else results
        except (BackendDied, CallError) as error:
            hint = "" if is_checked else "; with verify=first, the node is found and repaired"
            raise BackendError(f"{self.partition.label}: {error}{hint}") from error
        finally:
            self._install()
            _native.release_free_memory()
        is_observed = backend.is_observed or self._connection.late_backend
        return None if is_observed and (in_worker or each.schedule is not before) else results

    def _check(
        self, each: Specialization, values: Mapping[str, Value], run_variant: Any
    ) -> Mapping[str, Array] | None:
        """The right results, or None if this run has not been made."""
        if each.status is Status.UNTRIED and isinstance(stored := each.cached.verdict, list):
            from qnn_ep.provider.check.replanning import Replanning

            earlier, graph = Repair.from_json(stored), each.partition.subgraph(each.model, values)
            plan = Replanning(self._planning, each.partition.name, graph).plan(earlier)
            self._adopt(each, Schedule(plan), earlier)
            if not self._is_on_trial(each):
                return None

        from qnn_ep.provider.check.self_check import SelfCheck, Unchecked

        check = SelfCheck(self._planning, each.model, each.partition)
        try:
            verdict = check.run(each.schedule, each.repair, values, run_variant, self.repairs)
        except Unchecked as error:
            self._warn_unchecked(error)
            return None
        trial, repair = verdict.trial, verdict.repair
        if trial is None:
            assert repair
            message = (
                f"{FALLBACK_IS_DISABLED}, but only the CPU is right for "
                f"{repair.nodes(Remedy.CPU)}: {repair.problem}"
            )
            each.error = "" if verdict.is_provisional else message
            raise BackendError(f"{message} ({repair.outcome})" if repair.outcome else message)
        is_news = each.status is Status.UNTRIED or repair is not each.repair
        if is_news and verdict.is_conclusive and not verdict.is_provisional:
            each.cached.remember(repair or Status.PASSED)
        if repair and repair is not each.repair:
            self._adopt(each, trial.schedule, repair)
        elif each.status is Status.UNTRIED and verdict.is_conclusive:
            each.status = Status.PASSED
        return trial.results

    def _adopt(self, each: Specialization, schedule: Schedule, repair: Repair) -> None:
        schedule.refusals = [_blamed(refusal, repair) for refusal in schedule.refusals]
        each.schedule, each.repair, each.status, each.routed = schedule, repair, Status.REPAIRED, {}
        if all(repair.options != earlier.options for earlier in self.repairs):
            self.repairs.append(repair)
            warnings.warn(str(repair), QnnWarning, stacklevel=2)

    def _warn_unchecked(self, why: Exception) -> None:
        if not self._has_warned_unchecked:
            self._has_warned_unchecked = True
            message = f"{self.partition.label} is not checked: the CPU provider fails on it: {why}"
            warnings.warn(message, QnnWarning, stacklevel=2)


def _here(variant: Variant, spec: ProgramSpec, inputs: list[Array]) -> list[bytearray]:
    return variant.bind(spec).run(inputs)


def _blamed(refusal: Refusal, repair: Repair) -> Refusal:
    """The planner only knows that an option keeps the node on the CPU."""
    if refusal.stage is not RefusedAt.OPTION:
        return refusal
    return replace(refusal, stage=RefusedAt.CHECK, reason=repair.problem)
