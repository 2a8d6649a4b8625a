"""Removes the transposes that builders put around channel-last ops.

One walk carries a pending permutation for each tensor, and emits it only where an op needs it.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, TypeAlias

from qnn_ep.lowering import Emitter, Op
from qnn_ep.passes.legalize import Legalizer
from qnn_ep.passes.rewrite import is_move, with_inputs, without_dead_nodes
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.ops import Layout
from qnn_ep.qnn.tensor import MAX_RANK, Shape, Tensor

Perm: TypeAlias = tuple[int, ...]
_ONE_ENTRY_PER_AXIS = ("pad_amount", "ranges", "multiples")


class _Pending(NamedTuple):
    """The tensor is `base`, transposed by `perm`."""

    base: Tensor
    perm: Perm


def optimize_layout(graph: Graph, legalizer: Legalizer) -> Graph:
    """Returns the graph as it was, unless the new one transposes fewer bytes."""
    if not any(node.op is Op.Transpose for node in graph.nodes):
        return graph
    moved = without_dead_nodes(_Walk(legalizer).run(graph))
    known = set(graph.nodes)
    new_moves = (n for n in moved.nodes if n.op in (Op.Transpose, Op.Reshape) and n not in known)
    if _bytes_transposed(moved) < _bytes_transposed(graph) and all(
        map(legalizer.accepts, new_moves)
    ):
        return moved
    return graph


def _bytes_transposed(graph: Graph) -> int:
    moves = (node.output for node in graph.nodes if node.op is Op.Transpose)
    return sum(y.size * y.stored_dtype.itemsize for y in moves)


def _inverse(perm: Perm) -> Perm:
    return tuple(map(perm.index, range(len(perm))))


def _permuted(items: Any, perm: Perm) -> Any:
    return tuple(items[i] for i in perm)


def _keeps_order(shape: Shape, perm: Perm) -> bool:
    """Whether the transpose moves only axes of size 1."""
    order = [axis for axis in perm if shape[axis] != 1]
    return order == sorted(order)


def _moved_params(params: Mapping[str, Any], perm: Perm) -> dict[str, Any]:
    moved = dict(params)
    if "axis" in moved:
        moved["axis"] = perm[moved["axis"]]
    if "axes" in moved:
        moved["axes"] = tuple(sorted(perm[axis] for axis in moved["axes"]))
    for name in moved.keys() & _ONE_ENTRY_PER_AXIS:
        moved[name] = _permuted(moved[name], _inverse(perm))
    return moved


def _order_after(x: Tensor, perm: Perm, y: Tensor) -> Perm | None:
    """The axes of `y`, a reshape of `x`, in the order in which the base of `x` stores them."""
    old, new = ([axis for axis, size in enumerate(z.shape) if size != 1] for z in (x, y))
    place = {axis: index for index, axis in enumerate(sorted(old, key=perm.__getitem__))}
    units = [axis for axis in range(y.rank) if axis not in new]
    groups = []
    while old:
        olds, news = [old.pop(0)], [new.pop(0)]
        while gap := prod(x.shape[a] for a in olds) - prod(y.shape[a] for a in news):
            (news if gap > 0 else olds).append((new if gap > 0 else old).pop(0))
        if any(place[b] != place[a] + 1 for a, b in pairwise(olds)):
            return None
        groups.append((place[olds[0]], news))
    # Unit axes go first, where channel-last ops have their batch and height.
    return (*units, *(axis for _, axes in sorted(groups) for axis in axes))


class _Walk:
    def __init__(self, legalizer: Legalizer) -> None:
        self._legalizer = legalizer
        self._b = Emitter(legalizer.target)
        self._pending: dict[Tensor, _Pending] = {}
        self._emitted: dict[tuple[Tensor, Perm], Tensor] = {}

    def run(self, graph: Graph) -> Graph:
        leaving = set(graph.outputs.values())
        for node in graph.nodes:
            self._b.origin = node.origin
            if node.op is Op.Transpose and is_move(node):
                base, perm = self._state(node.inputs[0])
                self._pending[node.output] = _Pending(base, _permuted(perm, node.params["perm"]))
            elif node.op is Op.Reshape:
                self._reshape(node)
            elif node.op is Op.Dequantize and node.output in leaving:
                self._keep(node)  # The quantized tensor is the cheaper one to transpose.
            elif node.op.layout is Layout.FIXED or not self._pass_through(node):
                self._keep(node)
        outputs = {name: self._actual(y) for name, y in graph.outputs.items()}
        return Graph(graph.inputs, outputs, self._b.nodes)

    def _state(self, x: Tensor) -> _Pending:
        return self._pending.get(x) or _Pending(x, tuple(range(x.rank)))

    def _keep(self, node: Node) -> None:
        inputs = tuple(map(self._actual, node.inputs))
        self._b.nodes.append(node if inputs == node.inputs else with_inputs(node, inputs))

    def _actual(self, x: Tensor) -> Tensor:
        return self._transpose(*self._pending[x]) if x in self._pending else x

    def _transpose(self, base: Tensor, perm: Perm) -> Tensor:
        if (base, perm) not in self._emitted:
            if _keeps_order(base.shape, perm) and not base.is_constant:
                moved = self._b.reshape(base, _permuted(base.shape, perm))
            else:
                moved = self._b.transpose(base, perm)
            self._emitted[base, perm] = moved
        return self._emitted[base, perm]

    def _reshape(self, node: Node) -> None:
        """The permutation stays pending unless the reshape merges axes that lie apart."""
        x, y = node.inputs[0], node.output
        base, perm = self._state(x)
        if _keeps_order(base.shape, perm):
            self._b.nodes.append(node if base is x else with_inputs(node, [base]))
        elif is_move(node) and y.rank <= MAX_RANK and (order := _order_after(x, perm, y)):
            reshaped = self._b.reshape(base, _permuted(y.shape, order))
            self._pending[y] = _Pending(reshaped, _inverse(order))
        else:
            self._keep(node)

    def _pass_through(self, node: Node) -> bool:
        """Run the node in the layout of its largest operand, if its transpose is pending."""
        rank = node.output.rank
        leaders = [x for x in node.inputs if not x.is_constant]
        if not leaders or any(x.rank > rank for x in node.inputs):
            return False
        leader = max(leaders, key=lambda x: (x.size, self._state(x).perm != tuple(range(x.rank))))
        perm = self._state(leader).perm
        if leader.rank != rank or perm == tuple(range(rank)):
            return False
        inverse = _inverse(perm)
        inputs = tuple(self._in_layout(x, inverse) for x in node.inputs)
        outputs = tuple(y.like(_permuted(y.shape, inverse)) for y in node.outputs)
        moved = Node(node.op, inputs, outputs, _moved_params(node.params, perm), node.origin)
        if not self._legalizer.accepts(moved):
            return False
        self._b.nodes.append(moved)
        for old, new in zip(node.outputs, outputs, strict=True):
            self._pending[old] = _Pending(new, perm)
        return True

    def _in_layout(self, x: Tensor, inverse: Perm) -> Tensor:
        if x.rank == len(inverse):
            base, perm = self._state(x)
            return self._transpose(base, _permuted(perm, inverse))
        if x.size == 1:
            return self._actual(x)
        return self._transpose(self._b.with_rank(self._actual(x), len(inverse)), inverse)
