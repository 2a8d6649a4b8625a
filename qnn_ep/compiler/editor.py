"""The emitter that rules get. It also knows the graph around the node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from qnn_ep.compiler.emitter import Emitter
from qnn_ep.ir.graph import Firing, Graph, Node, is_move
from qnn_ep.ir.ops import Op
from qnn_ep.ir.target import Target
from qnn_ep.ir.tensor import Tensor

T = TypeVar("T")


class Editor(Emitter):
    """One walk over `graph`. `producers` has the nodes before this one, as they are by now."""

    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(target)
        self.graph = graph
        self.producers: dict[Tensor, Node] = {}
        self.barriers: dict[Tensor, Tensor] = {}  # See `fusion_barrier`.
        # What the driver has made of the graph so far.
        self.kept: list[Node] = []
        self.unvalidated: set[Node] = set()
        self.replacements: dict[Tensor, Tensor] = {}
        self.trace: list[Firing] = []
        self._analyses: dict[object, Any] = {}
        self._uses = Counter([x for node in graph.nodes for x in node.inputs])
        self._uses.update(graph.outputs.values())

    def keep(self, node: Node) -> None:
        self.kept.append(node)
        for y in node.outputs:
            self.producers[y] = node

    def replace(self, outputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        for old, result in zip(outputs, results, strict=True):
            new = self.replacements.get(result, result)
            if new is not old:
                self.replacements[old] = new
                self._uses[new] = max(self._uses[new] - 1, 0) + self._uses[old]

    def analysis(self, analyse: Callable[[Graph], T]) -> T:
        """`analyse` of the graph as the walk found it, computed once. It lets a rule look ahead."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self.graph)
        return self._analyses[analyse]  # type: ignore[no-any-return]

    def readers(self, y: Tensor) -> list[Node]:
        """The nodes that read an output of this node, or of a later one."""
        return self.analysis(Graph.readers)[y]

    def sole_producer(self, x: Tensor) -> Node | None:
        """The node that makes `x` for one reader alone.

        Such a node can be made anew in another form, and the old one then dies.
        """
        node = self.producers.get(x)
        return node if node and self._uses[x] <= 1 and len(node.outputs) == 1 else None

    def reemit(self, node: Node, inputs: Sequence[Tensor], **params: object) -> Sequence[Tensor]:
        """`node` again on other inputs, into its own outputs."""
        return self.emit_into(node.op, inputs, node.outputs, **{**node.params, **params})

    def remake(
        self, node: Node, inputs: Sequence[Tensor], like: Tensor, **params: object
    ) -> Tensor:
        """`node` again on other inputs, with a new output that resembles `like`."""
        return self.emit_into(node.op, inputs, [like.like()], **{**node.params, **params})[0]

    def pad(self, x: Tensor, axis: int, before: int, after: int) -> Tensor:
        """Pad one axis with zeros."""
        if not before and not after:
            return x
        amounts = [(before, after) if i == axis else (0, 0) for i in range(x.rank)]
        shape = [size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)]
        op = Op.QuantizedPad if x.encoding else Op.Pad
        return self.emit(op, x, shape=shape, scheme=0, pad_amount=amounts, pad_constant_value=0)

    def permute(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        """A transpose, merged with the one that made `x`."""
        node = self.producers.get(x)
        if node and node.op is Op.Transpose and is_move(node):
            x, perm = node.inputs[0], [node.params["perm"][axis] for axis in perm]
        return self.transpose(x, perm)
