"""Hands a graph to the backend, tensor by tensor and node by node."""

from __future__ import annotations

from dataclasses import dataclass

from qnn_ep import _native
from qnn_ep.backend import marshal
from qnn_ep.backend.marshal import Role
from qnn_ep.backend.status import CallError
from qnn_ep.errors import BackendError, Error
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.tensor import Array, Tensor


class BuildError(BackendError):
    """The backend refused a graph. `origin` names the ONNX nodes, where one op is at fault."""

    def __init__(self, cause: Error, origin: tuple[str, ...] = ()) -> None:
        super().__init__(f"node '{origin[0]}': {cause}" if origin else str(cause))
        self.origin = origin


@dataclass(eq=False)
class OpRecord:
    """One op as the backend knows it."""

    name: str
    type: str
    origin: tuple[str, ...]


@dataclass(eq=False)
class Executable:
    """A finalized graph, with the descriptors of its inputs and outputs by name."""

    name: str
    context: _native.Context
    graph: _native.Graph
    inputs: dict[str, _native.Tensor]
    outputs: dict[str, _native.Tensor]
    ops: tuple[OpRecord, ...] = ()


def op_name(node: Node, index: int) -> str:
    return f"{node.origin[0] if node.origin else node.op.name}#{index}"


class _GraphWriter:
    def __init__(self, graph: Graph, native: _native.Graph) -> None:
        self._native = native
        self._names = {*graph.inputs, *graph.outputs}
        self._tensors: dict[Tensor, _native.Tensor] = {}
        self._arrays: dict[tuple[object, ...], _native.Tensor] = {}
        self.inputs = {n: self._create(x, n, Role.INPUT) for n, x in graph.inputs.items()}
        self.outputs = {n: self._create(y, n, Role.OUTPUT) for n, y in graph.outputs.items()}

    def add(self, node: Node, name: str) -> None:
        inputs = [self._tensor(x, f"{name}.in{i}") for i, x in enumerate(node.inputs)]
        outputs = [self._tensor(y, f"{name}.out{i}") for i, y in enumerate(node.outputs)]
        params = marshal.describe_params(node, lambda a, key: self._array(a, f"{name}.{key}"))
        self._native.add_node(name, node.op.package, node.op.name, params, inputs, outputs)

    def _tensor(self, tensor: Tensor, name: str) -> _native.Tensor:
        role = Role.STATIC if tensor.is_constant else Role.INTERNAL
        return self._tensors.get(tensor) or self._create(tensor, self._unused(name), role)

    def _create(self, tensor: Tensor, name: str, role: Role) -> _native.Tensor:
        described = self._tensors[tensor] = marshal.describe_tensor(tensor, name, role)
        is_weight = role is Role.STATIC and tensor.size > marshal.HELD_ELEMENTS
        self._native.add_tensor(described, marshal.stored_data(tensor) if is_weight else None)
        return described

    def _array(self, array: Array, name: str) -> _native.Tensor:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._arrays:
            self._arrays[key] = marshal.describe_array(array, self._unused(name))
            self._native.add_tensor(self._arrays[key], None)
        return self._arrays[key]

    def _unused(self, name: str) -> str:
        while name in self._names:
            name += "_"
        return name


def finalize(
    graph: Graph, name: str, context: _native.Context, native: _native.Graph
) -> Executable:
    """Fill the empty graph `native` and finalize it."""
    origin: tuple[str, ...] = ()
    ops = []
    try:
        writer = _GraphWriter(graph, native)
        for index, node in enumerate(graph.nodes):
            origin = node.origin
            ops.append(OpRecord(op_name(node, index), node.op.name, origin))
            writer.add(node, ops[-1].name)
        origin = ()
        native.finalize()
    except CallError as error:
        raise BuildError(error, origin) from None
    return Executable(name, context, native, writer.inputs, writer.outputs, tuple(ops))
