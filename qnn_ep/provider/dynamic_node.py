"""A fused node that is compiled for each set of input shapes at its first run with them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from qnn_ep import _native
from qnn_ep.compiler.partition.plan import Plan
from qnn_ep.errors import BackendError, QnnWarning
from qnn_ep.ir.source import Value
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.fused_node import FusedNode, Specialization

if TYPE_CHECKING:
    from qnn_ep.compiler.partition.on_cpu import CpuGraph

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

    def _add_specialization(self, values: Mapping[str, Value]) -> Specialization | None:
        if self._describe(values) in self.fallbacks:
            return None
        plan = self._planning.plan_variant(self.partition.subgraph(self._model, values))
        if not plan.partitions:
            self._refused(self._describe(values), plan)
            return None
        added = self._specialize(self.partition.variant_from(plan.partitions[0], values))
        self.specializations = [added, *self._by_last_use()[: self._limit - 1]]
        self._install()
        self._compiles += 1
        self._warn_if_shapes_never_repeat()
        return added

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
        from qnn_ep.compiler.partition.on_cpu import CpuGraph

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
            warnings.warn(
                f"{self.partition.label} was compiled {compiles} times in {runs} runs, because its "
                "input shapes do not repeat; pad inputs to a few sizes, raise max_shape_variants, "
                "or set dynamic_shapes=0",
                QnnWarning,
                stacklevel=2,
            )
