"""Runs a connected region of a graph on tensors of another shape.

HTP keeps a tensor in tiles of 8 rows by 32 channels, and works on whole tiles. A view rearranges
tensors so that they fill their tiles; it pays where a whole region can stay in it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable

from qnn_ep.errors import Unsupported
from qnn_ep.lowering import Op
from qnn_ep.passes.legalize import Legalizer
from qnn_ep.passes.rewrite import without_dead_nodes
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.tensor import Tensor
from qnn_ep.rewrites.editor import Editor

HEIGHT, DEPTH = 8, 32


class View(ABC):
    """A tensor's twin holds the same values in this view."""

    def __init__(self, graph: Graph, legalizer: Legalizer) -> None:
        self._graph, self._legalizer = graph, legalizer
        self._twins: dict[Tensor, Tensor] = {}
        self._only_as_twin: set[Tensor] = set()
        self.b = Editor(graph, legalizer)

    @abstractmethod
    def is_seed(self, node: Node) -> bool:
        """Whether the node gains enough to take its region into the view."""

    @abstractmethod
    def kind(self, node: Node) -> Hashable:
        """None if the node cannot run in the view. Neighbours of one kind form a region."""

    @abstractmethod
    def run(self, node: Node) -> list[Tensor]:
        """Emit the node in the view, and return the twins of its outputs."""

    @abstractmethod
    def enter(self, x: Tensor) -> Tensor:
        """Make the twin of `x`."""

    @abstractmethod
    def leave(self, twin: Tensor, x: Tensor) -> Tensor:
        """Make the values of `x`, in its own shape, from its twin."""

    def twin(self, x: Tensor) -> Tensor:
        if x not in self._twins:
            self._twins[x] = self.enter(x)
        return self._twins[x]

    def plain(self, x: Tensor) -> Tensor:
        """`x`, once a node makes it."""
        if x in self._only_as_twin:
            self._only_as_twin.remove(x)
            self.b.emit_into(Op.Reshape, [self.leave(self._twins[x], x)], [x])
        return x

    def apply(self) -> Graph:
        """Returns the graph as it was if any new node is not legal."""
        graph, b = self._graph, self.b
        if not (chosen := self._seeded_regions()):
            return graph
        try:
            for node in graph.nodes:
                b.origin = node.origin
                if node in chosen:
                    self._twins.update(zip(node.outputs, self.run(node), strict=True))
                    self._only_as_twin.update(node.outputs)
                else:
                    for x in node.inputs:
                        self.plain(x)
                    b.nodes.append(node)
            for y in graph.outputs.values():
                self.plain(y)
        except Unsupported:
            return graph
        result = without_dead_nodes(Graph(graph.inputs, graph.outputs, b.nodes))
        known = set(graph.nodes)
        legal = all(node in known or self._legalizer.accepts(node) for node in result.nodes)
        return result if legal else graph

    def _seeded_regions(self) -> set[Node]:
        waiting = [n for n in self._graph.nodes if self.is_seed(n) and self.kind(n) is not None]
        if not waiting:
            return set()
        kinds = {node: self.kind(node) for node in self._graph.nodes}
        producers, readers = self._graph.producers(), self._graph.readers()
        chosen = set(waiting)
        while waiting:
            node = waiting.pop()
            neighbours = [producers[x] for x in node.inputs if x in producers]
            neighbours += [reader for y in node.outputs for reader in readers[y]]
            for other in neighbours:
                if other not in chosen and kinds[other] == kinds[node]:
                    chosen.add(other)
                    waiting.append(other)
        return chosen
