"""Hands HTP its weights in the half precision that it computes in."""

from __future__ import annotations

from collections.abc import Iterable

from qnn_ep.lowering import Emitter, Op
from qnn_ep.passes.legalize import Legalizer
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.target import Target
from qnn_ep.qnn.tensor import FLOAT16, FLOAT32, Tensor
from qnn_ep.resources import is_arm64

_MANY_WEIGHTS = 1 << 20
# Chips of architecture 68 have no half precision; for them the emulator computes in float32.
WITHOUT_HALF = (30, 32, 34, 35, 37, 38, 39, 62)


def _computes_in_half(target: Target) -> bool:
    return target.soc not in WITHOUT_HALF and (target.soc != 0 or is_arm64())


def _is_single(x: Tensor) -> bool:
    return x.stored_dtype == FLOAT32


def half_weights(graph: Graph, legalizer: Legalizer) -> Graph:
    weights = {x for node in graph.nodes for x in node.inputs if x.is_constant and _is_single(x)}
    if sum(x.size for x in weights) < _MANY_WEIGHTS or not _computes_in_half(legalizer.target):
        return graph
    return _Walk(legalizer).run(graph)


class _Walk:
    """A node goes to float16 if it reads a float constant or such a node; casts join the rest."""

    def __init__(self, legalizer: Legalizer) -> None:
        self._legalizer = legalizer
        self._b = Emitter(legalizer.target)
        self._halves: dict[Tensor, Tensor] = {}
        self._only_half: set[Tensor] = set()

    def run(self, graph: Graph) -> Graph:
        for node in graph.nodes:
            self._b.origin = node.origin
            if not self._halve(node):
                self._restore(node.inputs)
                self._b.nodes.append(node)
        self._restore(graph.outputs.values())
        return Graph(graph.inputs, graph.outputs, self._b.nodes)

    def _halve(self, node: Node) -> bool:
        singles = [x for x in node.inputs if _is_single(x)]
        if not any(x.is_constant or x in self._only_half for x in singles):
            return False
        fresh = {x: _half(x) for x in singles if x not in self._halves}
        results = {y: _half(y) for y in node.outputs if _is_single(y)}
        inputs = tuple(fresh.get(x) or self._halves.get(x, x) for x in node.inputs)
        outputs = tuple(results.get(y, y) for y in node.outputs)
        op = node.op
        if op is Op.Cast and inputs[0].stored_dtype == outputs[0].stored_dtype:
            op = Op.Reshape
        nodes = [
            Node(Op.Cast, (x,), (half,), {}, node.origin)
            for x, half in fresh.items()
            if not x.is_constant
        ]
        nodes.append(Node(op, inputs, outputs, node.params, node.origin))
        if not all(map(self._legalizer.accepts, nodes)):
            return False
        self._b.nodes += nodes
        self._halves |= fresh | results
        self._only_half.update(results)
        return True

    def _restore(self, tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            if x in self._only_half:
                self._only_half.remove(x)
                self._b.emit_into(Op.Cast, [self._halves[x]], [x])


def _half(x: Tensor) -> Tensor:
    """A constant keeps its elements, which are narrowed only as the backend takes them."""
    return Tensor(x.shape, FLOAT16, data=x.data)
