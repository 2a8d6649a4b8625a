"""Runs a connected region of a graph on tensors of another shape.

A view rearranges tensors to fill HTP's tiles. It pays where a whole region can stay in it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence

from qnn_ep.compiler.stand_ins import StandInWalk
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.ops import Op
from qnn_ep.ir.tensor import Tensor


class View(StandInWalk[Tensor]):
    @abstractmethod
    def is_seed(self, node: Node) -> bool:
        """Whether the node gains enough to take its region into the view."""

    @abstractmethod
    def kind(self, node: Node) -> Hashable:
        """None if the node cannot run in the view. Neighbours of one kind form a region."""

    @abstractmethod
    def emit(self, node: Node) -> Sequence[Tensor]:
        """Emit a node other than a Reshape in the view, and return its outputs' stand-ins."""

    def move(self, node: Node) -> Mapping[Tensor, Tensor] | None:
        if node not in self._chosen:
            return None
        stand_ins = [self.stand_in(node.inputs[0])] if node.op is Op.Reshape else self.emit(node)
        return dict(zip(node.outputs, stand_ins, strict=True))

    def leave(self, stand_in: Tensor, x: Tensor) -> Tensor:
        return self.edge.reshape(stand_in, x.shape)

    def run(self) -> Graph:
        """All or nothing: a node that cannot follow would cost two conversions."""
        self._chosen = self._seeded_regions()
        result = super().run() if self._chosen else self.graph
        return result if self.moved == self._chosen else self.graph

    def _seeded_regions(self) -> set[Node]:
        waiting = [n for n in self.graph.nodes if self.is_seed(n) and self.kind(n) is not None]
        if not waiting:
            return set()
        kinds = {node: self.kind(node) for node in self.graph.nodes}
        producers, readers = self.graph.producers(), self.graph.readers()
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
