"""Binds a finalized graph to the inputs and outputs of a fused node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from qnn_ep import _native
from qnn_ep.backend.executable import Executable
from qnn_ep.backend.marshal import numpy_type
from qnn_ep.errors import BackendError
from qnn_ep.ir.graph import Firing, Graph
from qnn_ep.ir.source import ELEMENT_TYPES
from qnn_ep.ir.tensor import DType, Shape


@dataclass(eq=False)
class Port:
    """An input or output, as ONNX sees it."""

    shape: Shape
    dtype: DType
    label: str  # How errors name it.
    # The bytes of an input that the graph was built for, or of an output that folded away.
    fixed: bytes | None = None


@dataclass(eq=False)
class Variant:
    """A partition at one set of shapes. It has no graph if all its outputs folded away."""

    executable: Executable | None
    inputs: Mapping[str, Port] = field(default_factory=dict)
    outputs: Mapping[str, Port] = field(default_factory=dict)
    trace: tuple[Firing, ...] = ()
    unoptimized_because: str = ""  # The backend's error, if it refused the optimized graph.
    graph: Graph | None = None  # Kept only where it has to be compiled again.

    def bind(
        self, label: str, inputs: Sequence[str], outputs: Sequence[str], checks: _native.Checks
    ) -> _native.Program:
        """`inputs` and `outputs` are the fused node's, in its order."""
        built = self.executable
        return _native.Program(
            label,
            built.graph if built else None,
            _ports(self.inputs, built.inputs if built else {}, inputs),
            _ports({n: self.outputs[n] for n in outputs}, built.outputs if built else {}, outputs),
            checks,
        )


def _ports(
    ports: Mapping[str, Port], tensors: Mapping[str, _native.Tensor], order: Sequence[str]
) -> list[_native.Port]:
    index = {name: position for position, name in enumerate(order)}
    if unbound := tensors.keys() - (ports.keys() & index.keys()):
        raise BackendError(f"the QNN graph has a tensor '{min(unbound)}' that the node lacks")
    # The graph's own order comes first: a backend may match tensors by position.
    names = [*tensors, *(name for name in ports if name in index and name not in tensors)]
    return [_port(index[name], ports[name], tensors.get(name)) for name in names]


def _port(index: int, port: Port, tensor: _native.Tensor | None) -> _native.Port:
    stored = numpy_type(tensor.data_type) if tensor else port.dtype
    if stored is None:
        raise BackendError(f"{port.label} has a QNN type that ONNX Runtime cannot hold")
    types = ELEMENT_TYPES[port.dtype], ELEMENT_TYPES[stored]
    return _native.Port(index, port.label, port.shape, *types, tensor, port.fixed)
