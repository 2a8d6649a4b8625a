"""A partition, once ONNX Runtime has made one node of it."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from qnn_ep import _native
from qnn_ep.backend.library import forward_log
from qnn_ep.backend.program import Variant
from qnn_ep.backend.status import CallError
from qnn_ep.compiler.padding.caches import buffers
from qnn_ep.compiler.partition.plan import Partition, Plan, Refusal
from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.errors import InputError, Unsupported
from qnn_ep.ir.source import SourceGraph, Value
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.check import watches
from qnn_ep.provider.check.checked import Checked
from qnn_ep.provider.check.findings import Findings
from qnn_ep.provider.planning import Planning
from qnn_ep.provider.run.runner import Runner, Signature

if TYPE_CHECKING:
    from qnn_ep.compiler.padding.padding import Padding

_Method = Callable[[Checked, Mapping[str, Value]], Mapping[str, Array] | None]


class FusedNode:
    """native/plugin/fused_node.cpp runs it by its `table`, and calls `miss` if that has no runner.

    `constants` has the weights of a static partition, which ONNX Runtime has dropped, for the CPU
    provider to compute with.
    """

    def __init__(
        self,
        planning: Planning,
        model: SourceGraph,
        partition: Partition,
        signature: Signature,
        constants: Mapping[str, Value],
    ) -> None:
        self.partition, self.label = partition.without_variants(), partition.label
        self.table = _native.RunnerTable()
        # Why some shapes run on the CPU, by the keys of their runners.
        self.fallbacks: dict[int, tuple[Refusal, ...]] = {}
        self._planning, self._model, self._signature = planning, model, signature
        self.findings, self._keys = Findings(model, partition), itertools.count()
        # If `model` is only an outline: reads the real one, with this partition and its constants.
        self.read_model: Callable[[], tuple[SourceGraph, Partition, Mapping[str, Value]]] | None = (
            None
        )
        self._runners: dict[int, Runner] = {}
        # Neither lock holds up a run that the table has a runner for.
        self._building = threading.RLock()  # One miss at a time, so that no shape is built twice.
        self._changing = threading.RLock()  # Keeps `_runners` and the table in step.
        for number, variant in reversed([*enumerate(partition.variants)]):
            runner = self._exact(variant, str(number), constants)
            runner.is_pinned = True
            self._add(runner)

    @property
    def runners(self) -> list[Runner]:
        """Those with compiled graphs. The most recently used comes first."""
        return list(filter(None, map(self._runners.get, self.table.keys)))

    @property
    def variants(self) -> list[Variant]:
        """All graphs that are in use."""
        return [variant for runner in self.runners for variant in runner.checked.pieces.variants]

    @property
    def repairs(self) -> list[Repair]:
        return self.findings.repairs

    def miss(
        self, tensors: Sequence[Any], declined: Sequence[int], version: int
    ) -> _native.Runner | None:
        """A runner for these inputs. None if the table has changed since it had this `version`.

        `declined` has the keys of the runners that took the shapes, but turned the run down.
        """
        with self._building:
            if self.table.version != version:
                return None
            values = self._signature.values(tensors)
            for runner in filter(None, map(self._runners.get, declined)):
                if runner.buffers:
                    return self._build_in_place(runner, {**runner.constants, **values})
            return self._build(values)

    def failed(self, call: str, status: int, log: Sequence[str]) -> str:
        """The message for a run that the backend failed."""
        forward_log()
        return f"qnn_ep: {self.label}: {CallError(call, status, log)}"

    def reroute(self) -> None:
        """A recording has begun or ended."""
        with self._changing:
            for runner in self.runners:
                runner.checked.reroute()
                self._add(runner)

    def close(self) -> None:
        for key in self.table.keys:
            self._remove(key)

    def _build(self, values: Mapping[str, Value]) -> _native.Runner:
        shapes = {name: list(value.shape or ()) for name, value in values.items()}
        raise InputError(f"{self.label} got the shapes {shapes}, which the model does not declare")

    def _build_in_place(self, exact: Runner, values: Mapping[str, Value]) -> _native.Runner:
        """The caller has bound outputs to caches, so a graph need only hand out the new rows."""
        from qnn_ep.provider.run.buckets import Bucketing

        try:
            padding = Bucketing(self._model, self.partition, {}).attempt(
                values, even_if_needless=True
            )
            runner = padding and self._padded(padding)
        except Unsupported:
            runner = None
        if not runner:
            exact.buffers = {}
            return self._add(exact)
        runner.is_pinned = exact.is_pinned
        runner.constants = {**exact.constants, **runner.constants}
        self._remove(exact.key)
        return self._add(runner)

    def _exact(
        self,
        variant: Variant,
        form: str,
        constants: Mapping[str, Value],
        watched: frozenset[str] = frozenset(),
    ) -> Runner:
        partition = replace(self.partition, variants=(variant,))
        checked = Checked(self._planning, self.findings, self._model, partition, form, watched)
        runner = Runner(next(self._keys), self._signature, checked, constants)
        pairs = buffers(self._model, partition.nodes).items()
        ports = {**variant.inputs, **variant.outputs}
        runner.buffers = {x: y for x, y in pairs if ports[x].shape == ports[y].shape}
        return runner

    def _padded(self, padding: Padding) -> Runner:
        """Raises `Unsupported`."""
        graph, inputs = padding.graph, set(self._signature.inputs)
        plan, form, watched = self._plan(graph)
        if not plan.partitions:
            raise Unsupported(f"with padding, {plan.refusals[0]}")
        model, partition = graph.without_data(), watches.without_watches(plan.partitions[0])
        checked = Checked(self._planning, self.findings, model, partition, form, watched)
        constants = {x: v for x, v in graph.values.items() if v.is_constant and x not in inputs}
        key, keyed = next(self._keys), self.partition.keyed
        return Runner(key, self._signature, checked, constants, padding, keyed)

    def _plan(self, graph: SourceGraph) -> tuple[Plan, str, frozenset[str]]:
        """With its name in the cache, and the watches that other shapes have needed."""
        is_guarded = self._planning.verify_mode(self.partition) == "auto"
        watched = watches.inside(graph, self.findings.watched if is_guarded else ())
        plan = self._planning.plan_variant(
            watches.with_watches(graph, watched) if watched else graph
        )
        if watched and not plan.partitions:
            plan, watched = self._planning.plan_variant(graph), frozenset()
        return plan, plan.entry.stem if plan.entry else "", watched

    def _add(self, runner: Runner) -> _native.Runner:
        """Also to replace what the table has for it."""
        with self._changing:
            if not (runner.checked.needs_constants or runner.buffers):
                runner.constants = {}
            methods = Checked.run, Checked.settle_doubt
            native = runner.native(*(partial(self._in_python, runner, x) for x in methods))
            self._runners[runner.key] = runner
            self.table.put(native)
            return native

    def _remove(self, key: int) -> None:
        with self._changing:
            self._runners.pop(key, None)
            self.table.remove(key)

    def _in_python(
        self, runner: Runner, method: _Method, values: Mapping[str, Value]
    ) -> Mapping[str, Array] | None:
        try:
            if self.read_model:
                self._read_weights(runner)
            if runner.key in self._runners and self._runners[runner.key] is not runner:
                runner = self._runners[runner.key]
                values = {**runner.constants, **values}
            return method(runner.checked, values)
        finally:  # A repair is for the other shapes too.
            with self._changing:
                for each in (each for each in self.runners if each.is_outdated):
                    self._add(each)

    def _read_weights(self, runner: Runner) -> None:
        """A session that was opened from an outline needs the model for its first check."""
        with self._building:
            if not self.read_model:
                return
            try:
                self._model, self.partition, constants = self.read_model()
            except InputError as error:
                self.read_model = None
                runner.checked.give_up(error)
                return
            self.findings.model, self.findings.partition = self._model, self.partition
            pieces = runner.checked.pieces
            whole = self._exact(pieces.variants[0], pieces.form, constants)
            whole.key, whole.is_pinned = runner.key, True
            self._add(whole)
            self.read_model = None
