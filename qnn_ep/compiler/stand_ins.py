"""A walk that moves nodes to another form of their tensors: another layout, shape or type."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, TypeVar

from qnn_ep.compiler.editor import Editor
from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.errors import Unsupported
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.tensor import Tensor

T = TypeVar("T")


class StandInWalk(ABC, Generic[T]):
    """A node that moves makes a stand-in for each output. That is made real only on demand.

    Moved nodes are emitted through `b`, and must be legal as they are. The conversions to and from
    stand-ins are emitted through `edge`, and are legalized.
    """

    def __init__(self, graph: Graph, rewriter: Rewriter) -> None:
        self.graph, self._rewriter = graph, rewriter
        self.b, self.edge = Editor(graph, rewriter.target), Editor(graph, rewriter.target)
        self.pending: set[Tensor] = set()  # Those that exist only as stand-ins.
        self.moved: set[Node] = set()
        self._stand_ins: dict[Tensor, T] = {}
        self._real: dict[Tensor, Tensor] = {}

    @abstractmethod
    def move(self, node: Node) -> Mapping[Tensor, T] | None:
        """Emit the node on stand-ins and return those of its outputs, or None to keep it."""

    @abstractmethod
    def enter(self, x: Tensor) -> T:
        """Make the stand-in of `x`."""

    @abstractmethod
    def leave(self, stand_in: T, x: Tensor) -> Tensor:
        """Make the values of `x` from its stand-in."""

    def stand_in(self, x: Tensor) -> T:
        if x not in self._stand_ins:
            self._stand_ins[x] = self.enter(x)
        return self._stand_ins[x]

    def real(self, x: Tensor) -> Tensor:
        if x in self.pending:
            self.pending.remove(x)
            self._real[x] = self.leave(self._stand_ins[x], x)
        return self._real.get(x, x)

    def run(self) -> Graph:
        """Returns the graph as it was if a conversion has no legal form."""
        nodes: list[Node] = []
        try:
            for node in self.graph.nodes:
                self.b.origin = self.edge.origin = node.origin
                converted, self.b.nodes = len(self.edge.nodes), []
                if not self._moves(node):
                    self.b.nodes = [node.with_inputs(map(self.real, node.inputs))]
                nodes += self.edge.nodes[converted:] + self.b.nodes
            converted = len(self.edge.nodes)
            outputs = {y: self.real(y) for y in self.graph.outputs.values()}
            result = self.graph.rebuilt(nodes + self.edge.nodes[converted:], outputs)
            return self._rewriter.legalize(result, only=set(self.edge.nodes))
        except Unsupported:
            return self.graph

    def _moves(self, node: Node) -> bool:
        stand_ins = self.move(node)
        if stand_ins is None or not all(map(self._rewriter.accepts, self.b.nodes)):
            return False
        self._stand_ins |= stand_ins
        self.pending.update(stand_ins)
        self.moved.add(node)
        return True
