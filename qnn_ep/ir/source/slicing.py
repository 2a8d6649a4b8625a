"""The part of a graph that some of its values depend on."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar


class _Node(Protocol):
    @property
    def reads(self) -> Sequence[str]: ...
    @property
    def outputs(self) -> Sequence[str]: ...


_AnyNode = TypeVar("_AnyNode", bound=_Node)


def needed_for(names: Iterable[str], nodes: Iterable[_AnyNode]) -> list[_AnyNode]:
    """Those of the nodes that the values are computed by, in their order.

    Each of `nodes` comes after those that it reads.
    """
    needed, kept = set(names), []
    for node in reversed(list(nodes)):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            kept.append(node)
    return kept[::-1]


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
