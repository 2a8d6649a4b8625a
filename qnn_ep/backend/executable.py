"""A finalized graph, and the calls that hand one to the backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import sqrt
from pickle import PickleBuffer
from typing import NamedTuple, TypeAlias

from qnn_ep import _native
from qnn_ep.backend import marshal
from qnn_ep.backend.calls import AddNode, AddTensor
from qnn_ep.backend.marshal import Role
from qnn_ep.errors import BackendError, Error
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.ops import CONTRACTIONS
from qnn_ep.ir.tensor import Array, Tensor

Binary: TypeAlias = bytes | memoryview


class BuildError(BackendError):
    """The backend refused a graph. `origin` names the ONNX nodes, where one op is at fault."""

    def __init__(self, cause: Error, origin: tuple[str, ...] = ()) -> None:
        super().__init__(f"node '{origin[0]}': {cause}" if origin else str(cause))
        self.cause, self.origin = cause, origin


class OpRecord(NamedTuple):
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
    # Its context binary. A backend does not hand back one that it has loaded.
    read_binary: Callable[[], Binary]
    ops: tuple[OpRecord, ...] = ()
    size: int = 0  # Roughly the bytes that it holds.
    timeout: float = 0  # See `timeout_for`. 0 for a graph of a compiled model.


def op_name(node: Node, index: int) -> str:
    return f"{node.origin[0] if node.origin else node.op.name}#{index}"


def timeout_for(graph: Graph) -> float:
    """The seconds after which finalizing or emulating it is taken for a hang.

    Each term is some 50 times what the emulator needs on an ordinary core.
    """
    elements = sum(x.size for node in graph.nodes for x in (*node.inputs, *node.outputs))
    products = (node for node in graph.nodes if node.op in CONTRACTIONS)
    terms = sum(sqrt(n.inputs[0].size * n.inputs[1].size * n.output.size) for n in products)
    return 30 + len(graph.nodes) / 4 + elements / 1e6 + terms / 1e7


def graph_calls(graph: Graph) -> Iterator[AddTensor | AddNode]:
    """Weights are computed one at a time, as their calls are taken."""
    taken = {*graph.inputs, *graph.outputs}
    names: dict[object, str] = {}
    created: list[AddTensor] = []

    def unused(name: str) -> str:
        while name in taken:
            name += "_"
        return name

    def create(x: Tensor, name: str, role: Role) -> str:
        is_weight = role is Role.STATIC and x.size > marshal.HELD_ELEMENTS
        weights = PickleBuffer(marshal.stored_data(x).data) if is_weight else None
        created.append(AddTensor(marshal.describe_tensor(x, name, role), weights))
        return names.setdefault(x, name)

    def tensor(x: Tensor, name: str) -> str:
        role = Role.STATIC if x.is_constant else Role.INTERNAL
        return names[x] if x in names else create(x, unused(name), role)

    def parameter(array: Array, name: str) -> str:
        key = array.dtype, array.shape, array.tobytes()
        if key not in names:
            names[key] = unused(name)
            created.append(AddTensor(marshal.describe_array(array, names[key])))
        return names[key]

    for role, edge in ((Role.INPUT, graph.inputs), (Role.OUTPUT, graph.outputs)):
        for name, x in edge.items():
            create(x, name, role)
    for index, node in enumerate(graph.nodes):
        name = op_name(node, index)
        inputs = [tensor(x, f"{name}.in{i}") for i, x in enumerate(node.inputs)]
        outputs = [tensor(y, f"{name}.out{i}") for i, y in enumerate(node.outputs)]
        params = [
            (key, value if isinstance(value, tuple) else parameter(value, f"{name}.{key}"))
            for key, value in marshal.describe_params(node)
        ]
        yield from created
        created.clear()
        yield AddNode(name, node.op.package, node.op.name, params, inputs, outputs)
