"""A fused node that is compiled at its first run with a set of shapes, or a bucket of them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from qnn_ep import _native
from qnn_ep.compiler.partition.plan import Plan
from qnn_ep.errors import BackendError, QnnWarning
from qnn_ep.ir.source import Value
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.run.node import Found, FusedNode, Specialization

if TYPE_CHECKING:
    from qnn_ep.ir.source.cpu import CpuGraph

_MAX_FALLBACKS_KEPT = 256
_LEAST_COMPILES_TO_WARN = 8


class DynamicNode(FusedNode):
    def __init__(self, monitor: _native.Monitor, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._monitor = monitor
        self._limit = max(self._planning.options.max_shape_variants, len(self.specializations))
        self._compiles = 0
        self._on_cpu: CpuGraph | None = None
        self._has_warned = False
        self._rehearses = self.is_paddable = False
        buckets, self.bucketing = self._planning.options.shape_buckets, None
        if buckets is not None:
            from qnn_ep.provider.run.buckets import Bucketing

            self.bucketing = Bucketing(self._model, self.partition, dict(buckets))

    def rehearse(self) -> None:
        """From now on it runs on the CPU, and only finds out whether it `is_paddable`."""
        self._rehearses, self.specializations = True, []
        self._install()

    def _add_specialization(self, values: Mapping[str, Value]) -> Found:
        if self._describe(values) in self.fallbacks:
            return Found(None, None, values)
        if self._rehearses and self.bucketing:
            padded = self.bucketing.attempt(values, even_if_needless=True)
            self.is_paddable = bool(padded and padded[1].symbols)
            return Found(None, None, values)
        self._make_room()
        found = self._padded(values) or Found(self._exact(values), None, values)
        if found.specialization:
            self.specializations.insert(0, found.specialization)
            self._install()
            self._compiles += 1
            self._warn_if_shapes_never_repeat()
        return found

    def _exact(self, values: Mapping[str, Value]) -> Specialization | None:
        plan = self._planning.plan_variant(self.partition.subgraph(self._model, values))
        if not plan.partitions:
            self._refused(self._describe(values), plan)
            return None
        return self._specialize(self.partition.variant_from(plan.partitions[0], values))

    def _padded(self, values: Mapping[str, Value]) -> Found | None:
        if not self.bucketing or not (padded := self.bucketing.padded(values)):
            return None
        graph, padding = padded
        plan, started = self._planning.plan_variant(graph), padding.start(values)
        if not plan.partitions or not started:
            self.bucketing.refuse(f"with padding, {plan.refusals[0]}")
            return None
        self.bucketing.accept()
        return Found(self._specialize_plan(plan, graph.outputs, padding), *started)

    def _make_room(self) -> None:
        """Before compiling, when memory peaks. The new graph is taken to be like the others."""
        kept = self._by_last_use()[: self._limit - 1]
        sizes = [sum(v.executable.size for v in x.schedule.variants if v.executable) for x in kept]
        room = (self._planning.options.max_variant_mb << 20) - max(sizes, default=0)
        count = sum(total <= room for total in accumulate(sizes))
        self.specializations = kept[: max(count, 1)]
        self._install()

    def _by_last_use(self) -> list[Specialization]:
        """The kernel orders those that it runs, and `miss` the others. Each keeps its places."""
        by_program = {each.program: each for each in self.specializations}
        native = (by_program[program] for program in self.kernel.programs)
        return [next(native) if each.program else each for each in self.specializations]

    def _refused(self, shapes: str, plan: Plan) -> None:
        problem = f"{self.partition.label} cannot be compiled for {shapes}: {plan.refusals[0]}"
        if not self._planning.allows_cpu:
            raise BackendError(f"{problem}; CPU fallback is disabled")
        if len(self.fallbacks) == _MAX_FALLBACKS_KEPT:
            del self.fallbacks[next(iter(self.fallbacks))]
        self.fallbacks[shapes] = plan.refusals
        warnings.warn(f"{problem}; it runs on the CPU for these", QnnWarning, stacklevel=2)

    def _fall_back(self, values: Mapping[str, Value]) -> Mapping[str, Array]:
        from qnn_ep.ir.source.cpu import CpuGraph

        with self._lock:
            if self._on_cpu is None:
                graph = self.partition.subgraph(self._model, values, bake=False)
                self._on_cpu = CpuGraph(graph)
        return self._on_cpu.run(values)

    def _describe(self, values: Mapping[str, Value]) -> str:
        def text(value: Value) -> str:
            array = value.array
            if value.name in self.partition.keyed and array is not None and array.size <= 8:
                return f"{value.name}={array.tolist()}"
            return f"{value.name}{list(value.shape or ())}"

        return ", ".join(text(values[name]) for name in self.partition.inputs)

    def _warn_if_shapes_never_repeat(self) -> None:
        compiles, runs = self._compiles, self._monitor.runs
        many = compiles > max(self._limit, _LEAST_COMPILES_TO_WARN)
        if many and 2 * compiles > runs and not self._has_warned:
            self._has_warned = True
            refusal = self.bucketing and self.bucketing.refusal
            unpadded = f", and cannot be padded ({refusal})" if refusal else ""
            warnings.warn(
                f"{self.partition.label} was compiled {compiles} times in {runs} runs, because its "
                f"input shapes do not repeat{unpadded}; pad inputs to a few sizes, raise "
                "max_shape_variants, or set dynamic_shapes=0",
                QnnWarning,
                stacklevel=2,
            )
