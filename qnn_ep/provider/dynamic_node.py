"""A fused node that is compiled for each set of input shapes at its first run with them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qnn_ep import _native
from qnn_ep.backend.program import Variant
from qnn_ep.compiler.partition.plan import Plan
from qnn_ep.errors import BackendError, QnnWarning
from qnn_ep.ir.source import SourceGraph, Value, read_value
from qnn_ep.provider.fused_node import FusedNode

if TYPE_CHECKING:
    from qnn_ep.compiler.partition.on_cpu import CpuGraph

_MAX_FALLBACKS_KEPT = 256
_LEAST_COMPILES_TO_WARN = 8


@dataclass(eq=False)
class Specializer:
    """What a dynamic node needs of its session."""

    graph: SourceGraph
    plan: Callable[[SourceGraph], Plan]
    monitor: _native.Monitor
    max_variants: int
    allow_cpu: bool


class DynamicNode(FusedNode):
    def __init__(self, specializer: Specializer, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._specializer = specializer
        self._limit = max(specializer.max_variants, len(self.variants))
        self._compiles = 0
        self._on_cpu: CpuGraph | None = None
        self._has_warned = False

    def miss(self, tensors: Sequence[Any]) -> Any:
        given = zip(self.inputs, tensors, strict=True)
        values = {name: read_value(name, 0, None, tensor) for name, tensor in given}
        with self._lock:
            # Another thread may have compiled it meanwhile.
            program = next((p for p, v in self._bound.items() if _takes(v, values)), None)
            if not program and self._describe(values) not in self.fallbacks:
                program = self._compile(values)
        return program or self._fall_back(values)

    def _compile(self, values: Mapping[str, Value]) -> _native.Program | None:
        specializer, partition = self._specializer, self.partition
        plan = specializer.plan(partition.subgraph(specializer.graph, values))
        if not plan.partitions:
            self._refused(self._describe(values), plan)
            return None
        variant = partition.variant_from(plan.partitions[0], values)
        program = self._bind(variant)
        kept = {other: self._bound[other] for other in self.kernel.programs[: self._limit - 1]}
        self._install({program: variant, **kept})
        self._compiles += 1
        self._warn_if_shapes_never_repeat()
        return program

    def _refused(self, shapes: str, plan: Plan) -> None:
        problem = f"{self.partition.label} cannot be compiled for {shapes}: {plan.refusals[0]}"
        if not self._specializer.allow_cpu:
            raise BackendError(f"{problem}; CPU fallback is disabled")
        if len(self.fallbacks) == _MAX_FALLBACKS_KEPT:
            del self.fallbacks[next(iter(self.fallbacks))]
        self.fallbacks[shapes] = plan.refusals
        warnings.warn(f"{problem}; it runs on the CPU for these", QnnWarning, stacklevel=2)

    def _fall_back(self, values: Mapping[str, Value]) -> list[Any]:
        from qnn_ep.compiler.partition.on_cpu import CpuGraph

        with self._lock:
            if self._on_cpu is None:
                graph = self.partition.subgraph(self._specializer.graph, values, bake=False)
                self._on_cpu = CpuGraph(graph)
        results = self._on_cpu.run(values)
        return [results[name] for name in self.outputs]

    def _describe(self, values: Mapping[str, Value]) -> str:
        def text(value: Value) -> str:
            array = value.array
            if value.name in self.partition.keyed and array is not None and array.size <= 8:
                return f"{value.name}={array.tolist()}"
            return f"{value.name}{list(value.shape or ())}"

        return ", ".join(text(values[name]) for name in self.partition.inputs)

    def _warn_if_shapes_never_repeat(self) -> None:
        compiles, runs = self._compiles, self._specializer.monitor.runs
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


def _takes(variant: Variant, values: Mapping[str, Value]) -> bool:
    for name, port in variant.inputs.items():
        array = values[name].array
        if array is None or array.shape != port.shape:
            return False
        if port.fixed is not None and port.fixed != array.tobytes():
            return False
    return True
