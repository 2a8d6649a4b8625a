"""The calls that build and run a graph, as plain records that can be sent to the worker process.

The worker imports this, and must start quickly, so nothing here needs numpy.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from qnn_ep import _native
from qnn_ep.backend.status import CallError

Checks: TypeAlias = Mapping[str, bool]  # The arguments of `_native.Checks`.
NO_CHECKS: Checks = dict.fromkeys(("int32_range", "saturation", "half_range", "quiet_log"), False)


class TensorSpec(NamedTuple):
    name: str
    role: int
    data_type: int
    shape: Sequence[int]
    quantization: tuple[Any, ...] | None = None  # The arguments of `_native.Quantization`.
    held: bytes | None = None  # A small constant's elements.

    def native(self) -> _native.Tensor:
        quantization = _native.Quantization(*self.quantization) if self.quantization else None
        tensor = _native.Tensor(self.name, self.role, self.data_type, self.shape, quantization)
        if self.held is not None:
            tensor.hold(self.held)
        return tensor


class AddTensor(NamedTuple):
    spec: TensorSpec
    weights: Any = None  # A buffer with the elements of a large constant.


class AddNode(NamedTuple):
    """Tensors go by their names, also among the parameters."""

    name: str
    package: str
    op: str
    params: Sequence[tuple[str, tuple[int, int] | str]]
    inputs: Sequence[str]
    outputs: Sequence[str]


class Refused(Exception):
    """The arguments are a `CallError`, and the number of nodes that the backend had taken."""


def build(graph: _native.Graph, calls: Iterable[AddTensor | AddNode]) -> dict[str, _native.Tensor]:
    """Fill the empty graph and finalize it. Returns its tensors."""
    tensors: dict[str, _native.Tensor] = {}
    nodes = 0
    try:
        for call in calls:
            if isinstance(call, AddTensor):
                tensors[call.spec.name] = call.spec.native()
                graph.add_tensor(tensors[call.spec.name], call.weights)
                continue
            params = [(key, tensors[x] if isinstance(x, str) else x) for key, x in call.params]
            inputs, outputs = ([tensors[x] for x in side] for side in (call.inputs, call.outputs))
            graph.add_node(call.name, call.package, call.op, params, inputs, outputs)
            nodes += 1
        graph.finalize()
    except CallError as error:
        raise Refused(error, nodes) from None
    return tensors


class PortSpec(NamedTuple):
    position: int  # Among the program's inputs, or its outputs.
    label: str
    shape: Sequence[int]
    element_type: int
    stored_type: int
    tensor: str | None
    fixed: bytes | None


class ProgramSpec(NamedTuple):
    inputs: Sequence[PortSpec]
    outputs: Sequence[PortSpec]
    checks: Checks

    def native(
        self, graph: _native.Graph | None, tensors: Mapping[str, _native.Tensor]
    ) -> _native.Program:
        def port(spec: PortSpec) -> _native.Port:
            tensor = None if spec.tensor is None else tensors[spec.tensor]
            return _native.Port(
                spec.position, spec.label, spec.shape, spec.element_type, spec.stored_type,
                tensor, spec.fixed,
            )  # fmt: skip

        inputs, outputs = list(map(port, self.inputs)), list(map(port, self.outputs))
        return _native.Program(graph, inputs, outputs, _native.Checks(**self.checks))


class Setup(NamedTuple):
    """What another process needs in order to use a backend as this session does."""

    library: str
    system_library: str
    log_level: int
    op_packages: Sequence[tuple[str, str, str]]
    device_configs: Sequence[Any]
    building_configs: Sequence[Any]  # For a new context.
    loading_configs: Sequence[Any]
    running_configs: Sequence[Any]  # For a graph of a loaded context.
