"""The part of a graph that some of its values depend on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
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
