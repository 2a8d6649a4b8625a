"""A partition, once ONNX Runtime has made one node of it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from qnn_ep import _native
from qnn_ep.backend.library import forward_log
from qnn_ep.backend.program import Variant
from qnn_ep.backend.status import CallError
from qnn_ep.compiler.partition.plan import Partition, Refusal
from qnn_ep.errors import InputError


class FusedNode:
    """native/plugin/fused_node.cpp runs `kernel`, and calls the methods only when it must.

    `route` gives the variant that runs in place of one of ours, which differs while recording.
    """

    def __init__(
        self,
        partition: Partition,
        inputs: Sequence[str],
        outputs: Sequence[str],
        checks: _native.Checks,
        route: Callable[[Variant], Variant],
    ) -> None:
        self.partition, self.inputs, self.outputs = partition.without_variants(), inputs, outputs
        self.kernel = _native.Kernel()
        self.fallbacks: dict[str, tuple[Refusal, ...]] = {}  # By the shapes that run on the CPU.
        self._checks, self._route = checks, route
        self._lock = threading.RLock()
        self._bound: dict[_native.Program, Variant] = {}
        self._install({self._bind(variant): variant for variant in partition.variants})

    @property
    def variants(self) -> list[Variant]:
        """Those in use, the most recently run first."""
        bound = self._bound
        return [bound[program] for program in self.kernel.programs if program in bound]

    def reroute(self) -> None:
        with self._lock:
            self._install({self._bind(variant): variant for variant in self.variants})

    def miss(self, tensors: Sequence[Any]) -> Any:
        """No program takes these inputs. Returns one that does, or else the outputs."""
        shapes = {name: list(tensor[1]) for name, tensor in zip(self.inputs, tensors, strict=True)}
        raise InputError(
            f"{self.partition.label} got the shapes {shapes}, which the model does not declare"
        )

    def failed(self, call: str, status: int, log: Sequence[str]) -> str:
        """The message for a run that the backend failed."""
        forward_log()
        return f"qnn_ep: {self.partition.label}: {CallError(call, status, log)}"

    def close(self) -> None:
        self._install({})

    def _bind(self, variant: Variant) -> _native.Program:
        label = self.partition.label
        return self._route(variant).bind(label, self.inputs, self.outputs, self._checks)

    def _install(self, bound: dict[_native.Program, Variant]) -> None:
        self._bound = bound
        self.kernel.programs = list(bound)
