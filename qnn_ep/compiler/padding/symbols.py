"""Explains the sizes of several runs by a few symbols.

All of this is guessing. A padded graph checks each guess in every run, before it is used.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple, TypeAlias

from qnn_ep.compiler.padding.caches import cache_inputs
from qnn_ep.compiler.padding.ladder import Role, bucket_of
from qnn_ep.compiler.padding.layouts import Bucket, Layout, Point, Scaled, Symbol, joined, size_at
from qnn_ep.compiler.padding.observation import Observation
from qnn_ep.ir.source import SourceGraph

History: TypeAlias = tuple[int, ...]  # One size, as it was in each observed run.


class InputAxis(NamedTuple):
    name: str
    axis: int


class Symbols:
    """The last of the `observations` is the run that needs a graph."""

    def __init__(
        self, graph: SourceGraph, host: Collection[str], observations: Sequence[Observation]
    ) -> None:
        self._graph, self._observations = graph, observations
        self.axes: list[InputAxis] = []  # Where each symbol is read.
        self._known: dict[History, Layout] = {}
        self._holders: dict[History, list[InputAxis]] = {}
        for name in graph.inputs:
            for axis, history in enumerate(self.histories(name)):
                self._holders.setdefault(history, []).append(InputAxis(name, axis))
        for history in sorted(self._holders, key=sum):
            if (layout := self.find(history, only_simple=True)) is None:
                layout = Symbol(len(self.axes))
                self.axes.append(self._holders[history][0])
            self.learn(history, layout)
        self.points: list[Point] = [
            tuple(each.shapes[name][axis] for name, axis in self.axes) for each in observations
        ]
        self._prefer_concatenations(host)

    def histories(self, name: str) -> list[History]:
        if name not in self._observations[-1].shapes:
            shape = self._graph.values[name].static_shape or ()
            return [(size,) * len(self._observations) for size in shape]
        return list(zip(*(each.shapes[name] for each in self._observations), strict=False))

    def history_of(self, layout: Layout) -> History:
        return tuple(size_at(layout, point) for point in self.points)

    def learn(self, history: History, layout: Layout) -> None:
        if len(set(history)) > 1:
            self._known.setdefault(history, layout)

    def find(self, history: History, *, only_simple: bool = False) -> Layout | None:
        """A layout that had these sizes. Few runs fit many formulas, so it may be `only_simple`."""
        if len(set(history)) == 1:
            return history[0]
        if history in self._known:
            return self._known[history]
        for first, second in combinations_with_replacement(self._known, 2):
            if history == tuple(map(sum, zip(first, second, strict=True))):
                return Scaled(joined((self._known[first], self._known[second])))
        for known, layout in self._known.items():
            size, other = max(zip(history, known, strict=True))
            formulas = [(1, size - other, 1)]
            if not only_simple:
                over = max(round(other / size), 1)
                formulas += [(size // (other or 1), 0, 1), (1, 0, over), (1, over - 1, over)]
            for times, plus, over in formulas:
                if history == tuple((n * times + plus) // over for n in known):
                    return Scaled(layout, times, plus, over)
        return None

    def _prefer_concatenations(self, host: Collection[str]) -> None:
        """So that a mask over a cache and its new rows arrives with the gap that they have."""
        for node in self._graph.nodes:
            if node.op == "Concat" and node.outputs[0] not in host:
                axis = node.attributes["axis"]
                parts = [self.find(self.histories(name)[axis]) for name in node.inputs]
                whole = self.histories(node.outputs[0])[axis]
                if None not in parts and isinstance(self.find(whole), Scaled):
                    self._known[whole] = joined(part or 0 for part in parts)

    def bucket(self, given: Mapping[str, Sequence[int]], point: Point) -> Bucket:
        """`given` has the user's buckets, by a dimension's name, or under "" for any length."""
        caches, bounds = cache_inputs(self._graph), []
        lengths = {
            tuple(int(each.arrays[name].item()) for each in self._observations)
            for node in self._graph.nodes
            if node.op == "GroupQueryAttention"
            and (name := node.inputs[6]) in self._observations[-1].arrays
        }
        for (name, axis), size in zip(self.axes, point, strict=True):
            history = self.histories(name)[axis]
            holders = self._holders[history]
            role = Role.LENGTH if any(each.axis for each in holders) else Role.BATCH
            if history in lengths or any(each.axis and each.name in caches for each in holders):
                role = Role.CACHE
            names = (self._dimension(each) for each in holders)
            default = () if role is Role.BATCH else given.get("", ())
            bounds.append(
                bucket_of(size, role, next((given[n] for n in names if n and n in given), default))
            )
        return Bucket(tuple(least for least, _ in bounds), tuple(most for _, most in bounds))

    def _dimension(self, where: InputAxis) -> str:
        declared = self._graph.whole.values[where.name].shape
        return str(declared[where.axis]) if declared else ""
