"""A partition, once ONNX Runtime has made one node of it."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from qnn_ep import _native
from qnn_ep.backend.library import forward_log
from qnn_ep.backend.program import Variant
from qnn_ep.backend.status import CallError
from qnn_ep.compiler.padding.caches import buffers
from qnn_ep.compiler.partition.plan import Partition, Refusal
from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.errors import InputError, Unsupported
from qnn_ep.ir.source import SourceGraph, Value
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.check.checked import Checked, Findings
from qnn_ep.provider.planning import Planning
from qnn_ep.provider.run.runner import Runner, Signature

if TYPE_CHECKING:
    from qnn_ep.compiler.padding.padding import Padding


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
        self._findings, self._keys = Findings(self.label), itertools.count()
        self._runners: dict[int, Runner] = {}
        # Neither lock holds up a run that the table has a runner for.
        self._building = threading.RLock()  # One miss at a time, so that no shape is built twice.
        self._changing = threading.RLock()  # Keeps `_runners` and the table in step.
        for variant in reversed(partition.variants):
            runner = self._exact(variant, constants)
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
        return self._findings.repairs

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
        for runner in self.runners:
            runner.checked.reroute()
            self._refresh(runner)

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
        self._remove(exact.key)
        return self._add(runner)

    def _exact(self, variant: Variant, constants: Mapping[str, Value]) -> Runner:
        partition = replace(self.partition, variants=(variant,))
        checked = Checked(self._planning, self._findings, self._model, partition)
        runner = Runner(next(self._keys), self._signature, checked, constants)
        pairs = buffers(self._model, partition.nodes).items()
        ports = {**variant.inputs, **variant.outputs}
        runner.buffers = {x: y for x, y in pairs if ports[x].shape == ports[y].shape}
        return runner

    def _padded(self, padding: Padding) -> Runner:
        """Raises `Unsupported`."""
        plan = self._planning.plan_variant(padding.graph)
        if not plan.partitions:
            raise Unsupported(f"with padding, {plan.refusals[0]}")
        checked = Checked(self._planning, self._findings, plan.graph, *plan.partitions)
        given = {*self._signature.inputs}
        constants = {
            x: v for x, v in padding.graph.values.items() if v.is_constant and x not in given
        }
        key, keyed = next(self._keys), self.partition.keyed
        return Runner(key, self._signature, checked, constants, padding, keyed)

    def _add(self, runner: Runner) -> _native.Runner:
        """Also to replace what the table has for it."""
        with self._changing:
            if not (runner.checked.needs_constants or runner.buffers):
                runner.constants = {}
            native = runner.native(partial(self._run_on_trial, runner))
            self._runners[runner.key] = runner
            self.table.put(native)
            return native

    def _refresh(self, runner: Runner) -> None:
        with self._changing:
            if runner.key in self._runners:
                self._add(runner)

    def _remove(self, key: int) -> None:
        with self._changing:
            self._runners.pop(key, None)
            self.table.remove(key)

    def _run_on_trial(self, runner: Runner, values: Mapping[str, Value]) -> Mapping[str, Array]:
        try:
            return runner.checked.run(values)
        finally:
            if not runner.checked.is_on_trial:
                self._refresh(runner)
