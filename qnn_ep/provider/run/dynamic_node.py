"""A fused node that is compiled at its first run with a set of shapes, or a bucket of them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from qnn_ep import _native
from qnn_ep.backend.program import Port
from qnn_ep.compiler.partition.plan import Refusal
from qnn_ep.errors import BackendError, QnnWarning, Unsupported
from qnn_ep.ir.source import Value
from qnn_ep.provider.run.node import FusedNode
from qnn_ep.provider.run.runner import Runner
from qnn_ep.provider.run.slots import Slots

_MAX_FALLBACKS_KEPT = 256
_LEAST_COMPILES_TO_WARN = 8


class DynamicNode(FusedNode):
    def __init__(self, monitor: _native.Monitor, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._monitor = monitor
        self._compiles = 0
        self._cpu_step: _native.Step | None = None
        self._has_warned = False
        self._rehearses = self.is_paddable = False
        buckets, self.bucketing = self._planning.options.shape_buckets, None
        if buckets is not None:
            from qnn_ep.provider.run.buckets import Bucketing

            self.bucketing = Bucketing(self._model, self.partition, dict(buckets))

    def rehearse(self) -> None:
        """From now on it runs on the CPU, and only finds out whether it `is_paddable`."""
        self._rehearses = True
        for runner in self.runners:
            self._remove(runner.key)

    def _build(self, values: Mapping[str, Value]) -> _native.Runner:
        if self._rehearses and self.bucketing:
            padding = self.bucketing.attempt(values, even_if_needless=True)
            self.is_paddable = bool(padding and padding.has_open_sizes)
            return self._on_cpu(next(self._keys), values)
        self._make_room()
        runner = self._in_bucket(values)
        if not runner:
            plan, form, watched = self._plan(self.partition.subgraph(self._model, values))
            if not plan.partitions:
                return self._fall_back(values, plan.refusals)
            variant = self.partition.variant_from(plan.partitions[0], values)
            runner = self._exact(variant, form, {}, watched)
        native = self._add(runner)
        self._compiles += 1
        self._warn_if_shapes_never_repeat()
        return native

    def _in_bucket(self, values: Mapping[str, Value]) -> Runner | None:
        if not self.bucketing or not (padding := self.bucketing.padded(values)):
            return None
        try:
            runner = self._padded(padding)
        except Unsupported as error:
            self.bucketing.refuse(str(error))
            return None
        self.bucketing.accept()
        return runner

    def _make_room(self) -> None:
        """Before compiling, when memory peaks. The new graph is taken to be like the others."""
        options = self._planning.options
        runners = sorted(self.runners, key=lambda runner: not runner.is_pinned)
        sizes = [x.checked.pieces.size for x in runners[: options.max_shape_variants - 1]]
        room = (options.max_variant_mb << 20) - max(sizes, default=0)
        kept = sum(total <= room for total in accumulate(sizes))
        for runner in runners[max(kept, min(len(sizes), 1)) :]:
            if not runner.is_pinned:
                self._remove(runner.key)

    def _fall_back(
        self, values: Mapping[str, Value], refusals: tuple[Refusal, ...]
    ) -> _native.Runner:
        problem = f"{self.label} cannot be compiled for {self._describe(values)}: {refusals[0]}"
        if not self._planning.allows_cpu:
            raise BackendError(f"{problem}; CPU fallback is disabled")
        if len(self.fallbacks) == _MAX_FALLBACKS_KEPT:
            self._remove(oldest := next(iter(self.fallbacks)))
            del self.fallbacks[oldest]
        self.table.put(native := self._on_cpu(key := next(self._keys), values))
        self.fallbacks[key] = refusals
        warnings.warn(f"{problem}; it runs on the CPU for these", QnnWarning, stacklevel=2)
        return native

    def _on_cpu(self, key: int, values: Mapping[str, Value]) -> _native.Runner:
        """For exactly these shapes."""
        from qnn_ep.ir.source.cpu import serialized

        signature, slots = self._signature, Slots(self._signature.inputs)
        outputs = list(map(slots.of, signature.outputs))
        if not self._cpu_step:
            fed, model = serialized(self.partition.subgraph(self._model, values, bake=False))
            edges = ([(name, slots.of(name)) for name in x] for x in (fed, self.partition.outputs))
            self._cpu_step = _native.Step.cpu(model, next(edges), next(edges), 0)
        arrays = {name: values[name].tensor for name in self.partition.inputs}
        ports = {
            name: Port(
                x.shape, x.dtype, name, x.tobytes() if name in self.partition.keyed else None
            )
            for name, x in arrays.items()
        }
        accepted = signature.accepting_only(ports)
        return _native.Runner(key, accepted, [self._cpu_step], len(slots), outputs)

    def _describe(self, values: Mapping[str, Value]) -> str:
        def text(value: Value) -> str:
            array = value.array
            if value.name in self.partition.keyed and array is not None and array.size <= 8:
                return f"{value.name}={array.tolist()}"
            return f"{value.name}{list(value.shape or ())}"

        return ", ".join(text(values[name]) for name in self.partition.inputs)

    def _warn_if_shapes_never_repeat(self) -> None:
        compiles, runs = self._compiles, self._monitor.runs
        many = compiles > max(self._planning.options.max_shape_variants, _LEAST_COMPILES_TO_WARN)
        if many and 2 * compiles > runs and not self._has_warned:
            self._has_warned = True
            refusal = self.bucketing and self.bucketing.refusal
            unpadded = f", and cannot be padded ({refusal})" if refusal else ""
            warnings.warn(
                f"{self.label} was compiled {compiles} times in {runs} runs, because its "
                f"input shapes do not repeat{unpadded}; pad inputs to a few sizes, raise "
                "max_shape_variants, or set dynamic_shapes=0",
                QnnWarning,
                stacklevel=2,
            )
