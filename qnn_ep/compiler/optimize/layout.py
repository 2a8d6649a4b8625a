"""Removes the transposes that builders put around channel-last ops.

One walk carries a pending permutation for each tensor, and emits it only where an op needs it.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, TypeAlias

from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.compiler.rule import graph_pass
from qnn_ep.compiler.stand_ins import StandInWalk
from qnn_ep.compiler.toolkit import Op
from qnn_ep.ir.chips import TILE_HEIGHT
from qnn_ep.ir.graph import Graph, Node, is_move
from qnn_ep.ir.ops import Layout
from qnn_ep.ir.tensor import MAX_RANK, Shape, Tensor

Perm: TypeAlias = tuple[int, ...]
_HEADS_AND_TOKENS = (0, 2, 1, 3)
_ONE_ENTRY_PER_AXIS = ("pad_amount", "ranges", "multiples")


class _Pending(NamedTuple):
    """The tensor is `base`, transposed by `perm`."""

    base: Tensor
    perm: Perm

    @property
    def is_permuted(self) -> bool:
        return self.perm != tuple(range(self.base.rank))


@graph_pass()
def optimize_layout(graph: Graph, rewriter: Rewriter) -> Graph:
    """Returns the graph as it was, unless the new one transposes fewer bytes."""
    if not any(node.op is Op.Transpose for node in graph.nodes):
        return graph
    moved = _Layouts(graph, rewriter).run()
    return moved if _bytes_transposed(moved) < _bytes_transposed(graph) else graph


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


def _wastes_tiles(pending: _Pending, x: Tensor) -> bool:
    """With a few heads in place of many tokens as its width, an op fills little of HTP's tiles."""
    return pending.perm == _HEADS_AND_TOKENS and pending.base.width < TILE_HEIGHT <= x.width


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
            if gap > 0:
                news.append(new.pop(0))
            else:
                olds.append(old.pop(0))
        if any(place[b] != place[a] + 1 for a, b in pairwise(olds)):
            return None
        groups.append((place[olds[0]], news))
    # Unit axes go first, where channel-last ops have their batch and height.
    return (*units, *(axis for _, axes in sorted(groups) for axis in axes))


class _Layouts(StandInWalk[_Pending]):
    def __init__(self, graph: Graph, rewriter: Rewriter) -> None:
        super().__init__(graph, rewriter)
        self._leaving = set(graph.outputs.values())
        self._transposed: dict[tuple[Tensor, Perm], Tensor] = {}

    def move(self, node: Node) -> Mapping[Tensor, _Pending] | None:
        if node.op is Op.Transpose and is_move(node):
            base, perm = self.stand_in(node.inputs[0])
            return {node.output: _Pending(base, _permuted(perm, node.params["perm"]))}
        if node.op is Op.Reshape:
            return self._reshape(node)
        if node.op is Op.Dequantize and node.output in self._leaving:
            return None  # The quantized tensor is the cheaper one to transpose.
        return None if node.op.layout is Layout.FIXED else self._pass_through(node)

    def enter(self, x: Tensor) -> _Pending:
        return _Pending(x, tuple(range(x.rank)))

    def leave(self, stand_in: _Pending, x: Tensor) -> Tensor:
        return self._transpose(*stand_in)

    def _transpose(self, base: Tensor, perm: Perm) -> Tensor:
        if (base, perm) not in self._transposed:
            if _keeps_order(base.shape, perm) and not base.is_constant:
                moved = self.edge.reshape(base, _permuted(base.shape, perm))
            else:
                moved = self.edge.transpose(base, perm)
            self._transposed[base, perm] = moved
        return self._transposed[base, perm]

    def _reshape(self, node: Node) -> Mapping[Tensor, _Pending] | None:
        """The permutation stays pending unless the reshape merges axes that lie apart."""
        x, y = node.inputs[0], node.output
        base, perm = self.stand_in(x)
        if base is x:
            return None
        if _keeps_order(base.shape, perm):
            self.b.reemit(node, [base])
            return {}
        if is_move(node) and y.rank <= MAX_RANK and (order := _order_after(x, perm, y)):
            return {y: _Pending(self.b.reshape(base, _permuted(y.shape, order)), _inverse(order))}
        return None

    def _pass_through(self, node: Node) -> Mapping[Tensor, _Pending] | None:
        """Run the node in the layout of its largest operand, if its transpose is pending."""
        rank = node.output.rank
        leaders = [x for x in node.inputs if not x.is_constant]
        if not leaders or any(x.rank > rank for x in node.inputs):
            return None
        leader = max(leaders, key=lambda x: (x.size, self._saves_a_transpose(x)))
        if leader.rank != rank or not self.stand_in(leader).is_permuted:
            return None
        rivals = (x for x in leaders if x.size == leader.size and not self.stand_in(x).is_permuted)
        if not self._saves_a_transpose(leader) and any(rivals):
            return None
        perm = self.stand_in(leader).perm
        if _wastes_tiles(self.stand_in(leader), leader):
            return None
        inverse = _inverse(perm)
        inputs = [self._in_layout(x, inverse) for x in node.inputs]
        outputs = [y.like(_permuted(y.shape, inverse)) for y in node.outputs]
        self.b.emit_into(node.op, inputs, outputs, **_moved_params(node.params, perm))
        return {y: _Pending(new, perm) for y, new in zip(node.outputs, outputs, strict=True)}

    def _saves_a_transpose(self, x: Tensor) -> bool:
        """Not so if another reader has needed `x` in its own layout, as in a residual block."""
        return self.stand_in(x).is_permuted and x in self.pending

    def _in_layout(self, x: Tensor, inverse: Perm) -> Tensor:
        if x.rank == len(inverse):
            base, perm = self.stand_in(x)
            return self._transpose(base, _permuted(perm, inverse))
        if x.size == 1:
            return self.real(x)
        return self._transpose(self.edge.with_rank(self.real(x), len(inverse)), inverse)
