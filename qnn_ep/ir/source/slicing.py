"""Parts of a graph. Nodes are given and returned in an order in which they can run."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from qnn_ep.ir.source.graph import SourceGraph, SourceNode


class Reader(Protocol):
    @property
    def reads(self) -> Sequence[str]: ...
    @property
    def outputs(self) -> Sequence[str]: ...


_AnyNode = TypeVar("_AnyNode", bound=Reader)


def needed_for(names: Iterable[str], nodes: Iterable[_AnyNode]) -> list[_AnyNode]:
    """Those of the nodes that the values are computed by, in their order."""
    needed, kept = set(names), []
    for node in reversed(list(nodes)):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            kept.append(node)
    return kept[::-1]


def computed_from(names: Iterable[str], nodes: Iterable[_AnyNode]) -> list[_AnyNode]:
    """Those of the nodes that depend on the values, in their order."""
    reached, found = set(names), []
    for node in nodes:
        if not reached.isdisjoint(node.reads):
            reached.update(node.outputs)
            found.append(node)
    return found


def part_of(graph: SourceGraph, nodes: Collection[SourceNode]) -> SourceGraph:
    """These nodes by themselves. The outputs are what other nodes or the caller read."""
    members = set(nodes)
    ordered = [node for node in graph.nodes if node in members]
    made = dict.fromkeys(name for node in ordered for name in node.outputs if name)
    read = dict.fromkeys(name for node in ordered for name in node.reads if name not in made)
    inputs = (name for name in read if not graph.values[name].is_constant)
    outputs = (y for y in made if y in graph.output_names or not members >= {*graph.readers[y]})
    return replace(graph, nodes=ordered, inputs=tuple(inputs), outputs=tuple(outputs))


def backward_slice(
    last: Iterable[_AnyNode], producers: Mapping[str, _AnyNode], stops: Container[str] = ()
) -> list[_AnyNode]:
    """The `last` nodes and those that they depend on, nearest first, up to the values in `stops`.

    Unlike `needed_for`, it visits no other node, and so suits many small slices of a large graph.
    """
    found = list(last)
    seen = set(found)
    for node in found:
        for source in (producers.get(name) for name in node.reads if name not in stops):
            if source is not None and source not in seen:
                seen.add(source)
                found.append(source)
    return found
