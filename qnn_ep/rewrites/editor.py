"""The walk that local rewrites share: it looks back at producers, and keeps every node legal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from qnn_ep.errors import Unsupported
from qnn_ep.lowering import Emitter, Op
from qnn_ep.passes.legalize import Legalizer
from qnn_ep.passes.rewrite import is_move, substituted, without_dead_nodes
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.ops import OpDef
from qnn_ep.qnn.tensor import Tensor


class Editor(Emitter):
    """An emitter that knows the nodes so far."""

    def __init__(self, graph: Graph, legalizer: Legalizer) -> None:
        super().__init__(legalizer.target)
        self.producers: dict[Tensor, Node] = {}
        self.uses = Counter(x for node in graph.nodes for x in node.inputs)
        self.uses.update(graph.outputs.values())

    def sole_producer(self, x: Tensor, *ops: OpDef) -> Node | None:
        """The node that makes `x` for one reader alone, if it is one of `ops` (or none is named).

        Such a node can be made anew in another form, and the old one then dies.
        """
        node = self.producers.get(x)
        if node and self.uses[x] <= 1 and len(node.outputs) == 1 and (not ops or node.op in ops):
            return node
        return None

    def remake(
        self, node: Node, inputs: Sequence[Tensor], like: Tensor, **params: object
    ) -> Tensor:
        """`node` again on other inputs, with a new output that resembles `like`."""
        return self.emit_into(node.op, inputs, [like.like()], **{**node.params, **params})[0]

    def split(self, x: Tensor, count: int, axis: int) -> Sequence[Tensor]:
        """Equal parts."""
        axis = self.axis(x, axis)
        size = x.shape[axis] // count
        parts = [x.like((*x.shape[:axis], size, *x.shape[axis + 1 :])) for _ in range(count)]
        cuts = range(size, x.shape[axis], size)
        return self.emit_into(Op.Split, [x], parts, axis=axis, split_index=cuts)

    def pad(self, x: Tensor, axis: int, before: int, after: int) -> Tensor:
        """Pad one axis with zeros."""
        if not before and not after:
            return x
        amounts = [(before, after) if i == axis else (0, 0) for i in range(x.rank)]
        shape = [size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)]
        zero = x.encoding.zero_points[0] if x.encoding else 0
        return self.emit(
            Op.Pad, x, shape=shape, scheme=0, pad_amount=amounts, pad_constant_value=zero
        )

    def permute(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        """A transpose, merged with the one that made `x`."""
        node = self.producers.get(x)
        if node and node.op is Op.Transpose and is_move(node):
            x, perm = node.inputs[0], [node.params["perm"][axis] for axis in perm]
        return self.transpose(x, perm)


Change: TypeAlias = Callable[[Editor, Node], Tensor | None]


def edit(graph: Graph, legalizer: Legalizer, ops: Collection[OpDef], change: Change) -> Graph:
    """Offer the nodes of these ops to `change`, which returns a new output or None.

    A change is dropped if any node that it emits is not legal.
    """
    if not any(node.op in ops for node in graph.nodes):
        return graph
    b = Editor(graph, legalizer)
    replacements: dict[Tensor, Tensor] = {}
    for original in graph.nodes:
        node = substituted(original, replacements)
        b.origin, mark = node.origin, len(b.nodes)
        try:
            result = change(b, node) if node.op in ops else None
        except Unsupported:
            result = None
        if result is not None and all(map(legalizer.accepts, b.nodes[mark:])):
            replacements[node.output] = result
            b.uses[result] = max(b.uses[result] - 1, 0) + b.uses[node.output]
        else:
            b.nodes[mark:] = [node]
        b.producers.update((y, made) for made in b.nodes[mark:] for y in made.outputs)
    if not replacements:
        return graph
    outputs = {name: replacements.get(y, y) for name, y in graph.outputs.items()}
    return without_dead_nodes(Graph(graph.inputs, outputs, b.nodes))
