"""Finds patterns of ONNX nodes and replaces each with fewer. The patterns are in `fusions`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from qnn_ep.passes.unit import Unit
from qnn_ep.qnn.tensor import Array
from qnn_ep.source import SourceGraph, SourceNode

_COMMUTATIVE = ("Add", "Mul")


class Pattern:
    """A node of type `op`, whose first output is bound to `name`, if one is given.

    An operand is another pattern, a string that binds any value (the same one wherever it
    recurs), or a number that matches a constant of one element.
    """

    def __init__(self, op: str, *operands: Operand, name: str = "") -> None:
        self.op, self.operands, self.name = op, operands, name


class OneOf:
    def __init__(self, *choices: Operand) -> None:
        self.choices = choices


Operand: TypeAlias = Pattern | OneOf | str | float


@dataclass(frozen=True, slots=True)
class Match:
    graph: SourceGraph
    root: SourceNode
    names: dict[str, str]
    nodes: tuple[SourceNode, ...]

    def __getitem__(self, name: str) -> str:
        """The ONNX name of a bound value."""
        return self.names[name]

    def node(self, name: str) -> SourceNode:
        return self.graph.producers[self.names[name]]

    def constant(self, name: str) -> Array | None:
        return self.graph.constant(self.names[name])

    def rank(self, name: str) -> int | None:
        shape = self.graph.values[self.names[name]].shape
        return None if shape is None else len(shape)


# Returns the nodes that compute the root's outputs, or None to pass.
Replacement: TypeAlias = Callable[[Match], Sequence[SourceNode] | None]
FUSIONS: defaultdict[str, list[tuple[Pattern, Replacement]]] = defaultdict(list)


def fusion(*patterns: Pattern) -> Callable[[Replacement], Replacement]:
    def register(replacement: Replacement) -> Replacement:
        for pattern in patterns:
            FUSIONS[pattern.op].append((pattern, replacement))
        return replacement

    return register


def fuse(graph: SourceGraph, untouchable: Collection[SourceNode]) -> list[Unit]:
    """One unit for each match and for each other node, in order."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    taken, units = set(untouchable), []
    fused: set[SourceNode] = set()
    # From the end, so that the longest pattern is met first.
    for node in reversed(graph.nodes):
        if node in fused:
            continue
        unit = Unit.of(node)
        for match, replacement in _matches(graph, node):
            if (
                taken.isdisjoint(match.nodes)
                and _is_closed(match)
                and (steps := replacement(match))
            ):
                members = tuple(sorted(set(match.nodes), key=position.__getitem__))
                unit = Unit(node, members, tuple(steps), tuple(map(Unit.of, members)))
                taken.update(members)
                fused.update(members)
                break
        units.append(unit)
    return units[::-1]


def _matches(graph: SourceGraph, root: SourceNode) -> Iterator[tuple[Match, Replacement]]:
    for pattern, replacement in FUSIONS.get(root.op, ()):
        for match in _match(pattern, root.outputs[0], Match(graph, root, {}, ())):
            yield match, replacement


def _is_closed(match: Match) -> bool:
    """Whether nothing outside the match reads its inner values."""
    graph = match.graph
    inner = [
        name for node in match.nodes if node is not match.root for name in node.outputs if name
    ]
    return graph.output_names.isdisjoint(inner) and all(
        reader in match.nodes for name in inner for reader in graph.readers[name]
    )


def _bind(match: Match, name: str, value: str, *nodes: SourceNode) -> Match | None:
    if name and match.names.get(name, value) != value:
        return None
    return Match(match.graph, match.root, {**match.names, name: value}, match.nodes + nodes)


def _match(operand: Operand, value: str, match: Match) -> Iterator[Match]:
    if isinstance(operand, Pattern):
        node = match.graph.producers.get(value)
        if node is None or node.op != operand.op or node.domain not in ("", "com.microsoft"):
            return
        if len(node.inputs) != len(operand.operands) or node.outputs[0] != value:
            return
        if bound := _bind(match, operand.name, value, node):
            yield from _match_all(operand.operands, node.inputs, bound)
            if node.op in _COMMUTATIVE:
                yield from _match_all(operand.operands, node.inputs[::-1], bound)
    elif isinstance(operand, OneOf):
        for choice in operand.choices:
            yield from _match(choice, value, match)
    elif isinstance(operand, str):
        if bound := _bind(match, operand, value):
            yield bound
    elif _is_number(match.graph, value, operand):
        yield match


def _match_all(operands: Sequence[Operand], values: Sequence[str], match: Match) -> Iterator[Match]:
    if not operands:
        yield match
        return
    for partial in _match(operands[0], values[0], match):
        yield from _match_all(operands[1:], values[1:], partial)


def _is_number(graph: SourceGraph, name: str, number: float) -> bool:
    if not name or graph.values[name].shape not in ((), (1,)):
        return False
    constant = graph.constant(name)
    # Loose enough for a constant that was rounded to half precision.
    return constant is not None and bool(np.abs(constant.item() - number) <= 5e-4 * abs(number))
