"""A partition, once ONNX Runtime has made one node of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qnn_ep import _native
from qnn_ep.errors import InputError
from qnn_ep.planner.plan import Partition
from qnn_ep.qnn.status import CallError
from qnn_ep.runtime.library import forward_log


class FusedNode:
    """native/plugin/fused_node.cpp runs `kernel`, and calls the methods only when it must."""

    def __init__(self, partition: Partition, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.partition, self.inputs, self.outputs = partition, inputs, outputs
        checks = _native.Checks(int32_range=True, half_range=False, quiet_log=False)
        self.variants = list(partition.variants)
        self.kernel = _native.Kernel()
        self.kernel.programs = [
            variant.bind(partition.label, inputs, outputs, checks) for variant in partition.variants
        ]

    def miss(self, tensors: Sequence[Any]) -> Any:
        """No program takes inputs of these shapes."""
        shapes = {name: list(tensor[1]) for name, tensor in zip(self.inputs, tensors, strict=True)}
        raise InputError(f"{self.partition.label} was not compiled for the shapes {shapes}")

    def failed(self, call: str, status: int, log: Sequence[str]) -> str:
        """The message for a run that the backend failed."""
        forward_log()
        return f"qnn_ep: {self.partition.label}: {CallError(call, status, log)}"

    def close(self) -> None:
        self.kernel.programs = []
