"""Groups lowered units into as few partitions as the CPU nodes between them allow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from qnn_ep.compiler.partition.lowering import Lowered
from qnn_ep.compiler.partition.remedies import Remedy
from qnn_ep.ir.source import SourceGraph, SourceNode

# Groups run in the order of their places: a round, and a position in it. A round's main group is at
# position 0. Units that get a graph of their own have negative positions, and so run before it.
_Place: TypeAlias = tuple[int, int]


def form_groups(
    graph: SourceGraph, lowered: Sequence[Lowered], *, keep_all: bool
) -> list[list[Lowered]]:
    """No path leaves a group and comes back to it.

    A unit that depends on weights alone joins its readers. If they are in several places, it is
    left out, unless `keep_all`: a partition would have to hand out a copy of the weights.
    """
    weights_only = _weights_only(graph, lowered)
    place = _place(graph, [item for item in lowered if item not in weights_only])
    for item in reversed(lowered):
        if item in weights_only:
            readers = {place.get(r) for name in item.graph.outputs for r in graph.readers[name]}
            numbers = [number for number in readers if number is not None]
            if keep_all or (len(readers) == 1 and numbers):
                place |= dict.fromkeys(item.unit.members, min(numbers, default=(0, 0)))
    groups: dict[_Place, list[Lowered]] = {}
    for item in lowered:
        if item.unit.root in place:
            groups.setdefault(place[item.unit.root], []).append(item)
    return [groups[number] for number in sorted(groups)]


def _weights_only(graph: SourceGraph, lowered: Sequence[Lowered]) -> set[Lowered]:
    known = {name for name, value in graph.values.items() if value.is_constant}
    found = set()
    for item in lowered:
        if not item.graph.nodes and known.issuperset(item.graph.inputs):
            known.update(item.graph.outputs)
            found.add(item)
    return found


def _place(graph: SourceGraph, lowered: Sequence[Lowered]) -> dict[SourceNode, _Place]:
    """A unit's round is the most times that a path to it leaves the NPU and comes back."""
    units = {node: item for item in lowered for node in item.unit.members}
    # For each value, the earliest round of a unit that reads it: directly, or through a CPU node.
    ready: dict[str, tuple[int, int]] = {}
    place: dict[SourceNode, _Place] = {}
    for position, node in enumerate(graph.nodes):
        item = units.get(node)
        if item is None:
            after = max((ready[name][1] for name in node.reads if name in ready), default=0)
            ready |= dict.fromkeys(node.outputs, (after, after))
        elif node is item.unit.root and Remedy.SEPARATE in item.remedies:
            after = max((ready[name][1] for name in item.graph.inputs if name in ready), default=0)
            ready |= dict.fromkeys(item.graph.outputs, (after, after))
            place |= dict.fromkeys(item.unit.members, (after, position - len(graph.nodes)))
        elif node is item.unit.root:
            group = max((ready[name][0] for name in item.graph.inputs if name in ready), default=0)
            ready |= dict.fromkeys(item.graph.outputs, (group, group + 1))
            place |= dict.fromkeys(item.unit.members, (group, 0))
    return place


def connected_pieces(group: Sequence[Lowered]) -> list[list[Lowered]]:
    leader = {item: item for item in group}

    def find(item: Lowered) -> Lowered:
        while leader[item] is not item:
            leader[item] = leader[leader[item]]
            item = leader[item]
        return item

    makers = {name: item for item in group for name in item.graph.outputs}
    for item in group:
        for name in item.graph.inputs.keys() & makers.keys():
            leader[find(item)] = find(makers[name])
    pieces: dict[Lowered, list[Lowered]] = {}
    for item in group:
        pieces.setdefault(find(item), []).append(item)
    return list(pieces.values())
