"""Binds a finalized graph to the inputs and outputs of a fused node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from qnn_ep import _native
from qnn_ep.backend.calls import Checks, PortSpec, ProgramSpec
from qnn_ep.backend.executable import Executable
from qnn_ep.backend.marshal import numpy_type
from qnn_ep.errors import BackendError
from qnn_ep.ir.graph import Firing, Graph
from qnn_ep.ir.source import ELEMENT_TYPES
from qnn_ep.ir.tensor import Array, DType, Shape


@dataclass(eq=False)
class Port:
    """An input or output, as ONNX sees it."""

    shape: Shape
    dtype: DType
    label: str  # How errors name it.
    # The bytes of an input that the graph was built for, or of an output that folded away.
    fixed: bytes | None = None


@dataclass(frozen=True, slots=True)
class Estimated:
    """The compiler's estimate for one run. It is no measurement."""

    cycles: int
    uncosted: int  # Ops that it leaves out.
    floor: int  # The cycles that the products and the reading of their operands take at least.
    estimated_for: int  # A SoC.


@dataclass(eq=False)
class Variant:
    """A partition at one set of shapes. It has no graph if all its outputs folded away."""

    executable: Executable | None
    inputs: Mapping[str, Port] = field(default_factory=dict)
    outputs: Mapping[str, Port] = field(default_factory=dict)
    trace: tuple[Firing, ...] = ()
    unoptimized_because: str = ""  # The backend's error, if it refused the optimized graph.
    graph: Graph | None = None  # Kept only where it has to be compiled again.
    estimated: Estimated | None = None  # Where its form was chosen by that.

    def spec(self, checks: Checks) -> ProgramSpec:
        """Of a program that takes `reads` and gives `outputs`, in their order."""
        built = self.executable
        return ProgramSpec(
            _ports(self.inputs, built.inputs if built else {}, self.reads),
            _ports(self.outputs, built.outputs if built else {}, list(self.outputs)),
            checks,
        )

    def bind(self, spec: ProgramSpec) -> _native.Program:
        if built := self.executable:
            return spec.native(built.graph, built.inputs | built.outputs)
        return spec.native(None, {})

    @property
    def reads(self) -> list[str]:
        """The inputs that its graph takes. It has the others built in, or no use for them."""
        return list(self.executable.inputs) if self.executable else []

    def run(
        self,
        arrays: Mapping[str, Array],
        checks: Checks,
        execute: Callable[[Variant, ProgramSpec, list[Array]], list[bytearray]],
    ) -> dict[str, Array]:
        """One run from Python. `execute` chooses where: here, or in the worker process."""
        spec = self.spec(checks)
        results = execute(self, spec, [np.ascontiguousarray(arrays[name]) for name in self.reads])
        return {
            name: np.frombuffer(data, port.dtype).reshape(port.shape)
            for (name, port), data in zip(self.outputs.items(), results, strict=True)
        }


def _ports(
    ports: Mapping[str, Port], tensors: Mapping[str, _native.Tensor], order: Sequence[str]
) -> list[PortSpec]:
    index = {name: position for position, name in enumerate(order)}
    if unbound := tensors.keys() - (ports.keys() & index.keys()):
        raise BackendError(f"the QNN graph has a tensor '{min(unbound)}' that the node lacks")
    # The graph's own order comes first: a backend may match tensors by position.
    names = [*tensors, *(name for name in ports if name in index and name not in tensors)]
    return [_port(index[name], name, ports[name], tensors.get(name)) for name in names]


def _port(position: int, name: str, port: Port, tensor: _native.Tensor | None) -> PortSpec:
    stored = numpy_type(tensor.data_type) if tensor else port.dtype
    if stored is None:
        raise BackendError(f"{port.label} has a QNN type that ONNX Runtime cannot hold")
    types = ELEMENT_TYPES[port.dtype], ELEMENT_TYPES[stored]
    return PortSpec(position, port.label, port.shape, *types, name if tensor else None, port.fixed)
