"""Finds patterns of ONNX nodes and replaces each with fewer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from qnn_ep.compiler.unit import Unit
from qnn_ep.ir.source import FUSED, SourceGraph, SourceNode
from qnn_ep.ir.tensor import Array

_COMMUTATIVE = ("Add", "Max", "Mul")


class OnnxPattern:
    """A node of type `op`, whose first output is bound to `name`, if one is given.

    An operand is another pattern, a string that binds any value (the same one wherever it
    recurs), or a number that matches a constant of one element. `...` stands for any further
    operands. The other keywords are attributes that the node must have.
    """

    def __init__(
        self, op: str, *operands: Operand | EllipsisType, name: str = "", **attributes: float
    ) -> None:
        self.op, self.name, self.attributes = op, name, attributes
        self.operands = tuple(x for x in operands if not isinstance(x, EllipsisType))
        self.is_open = len(self.operands) < len(operands)

    def fits(self, node: SourceNode) -> bool:
        """Whether the node matches, apart from what its operands are."""
        spare = node.inputs[len(self.operands) :]
        return (
            node.op == self.op
            and node.domain in ("", "com.microsoft")
            and len(node.inputs) >= len(self.operands)
            and (self.is_open or not any(spare))
            and all(_is_near(node.attributes.get(k), v) for k, v in self.attributes.items())
        )


class OneOf:
    def __init__(self, *choices: Operand) -> None:
        self.choices = choices


Operand: TypeAlias = OnnxPattern | OneOf | str | float


@dataclass(eq=False)
class Match:
    graph: SourceGraph
    root: SourceNode
    names: dict[str, str]
    nodes: tuple[SourceNode, ...]
    number_rank: int = 0  # The highest rank of a constant that matched a number.

    def __contains__(self, name: str) -> bool:
        return name in self.names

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

    def number(self, name: str, *, beside: str) -> float | None:
        """A constant of one element, unless it would add axes to the value `beside`."""
        shape = self.graph.values[self.names[name]].shape if self.names[name] else None
        if shape is None or set(shape) - {1} or len(shape) > (self.rank(beside) or 0):
            return None
        constant = self.constant(name)
        return None if constant is None else float(constant.item())

    def is_float_of_full_rank(self, name: str) -> bool:
        """Whether a value is float, and no constant that matched a number adds axes to it."""
        dtype = self.graph.values[self.names[name]].dtype
        return bool(dtype and dtype.kind == "f") and self.number_rank <= (self.rank(name) or 0)

    def fused(self, op: str, *inputs: str, **attributes: Any) -> list[SourceNode]:
        """One node of our own domain that makes the root's outputs. Unbound inputs are absent."""
        names = tuple(self.names.get(name, "") for name in inputs)
        return [SourceNode(op, names, self.root.outputs, attributes, FUSED)]


# Returns the nodes that compute the root's outputs, or None to pass.
Replacement: TypeAlias = Callable[[Match], Sequence[SourceNode] | None]


@dataclass(eq=False)
class Fusion:
    patterns: tuple[OnnxPattern, ...]
    replacement: Replacement


def fusion(*patterns: OnnxPattern) -> Callable[[Replacement], Fusion]:
    return lambda replacement: Fusion(patterns, replacement)


def fuse(
    graph: SourceGraph, fusions: Sequence[Fusion], untouchable: Collection[SourceNode]
) -> list[Unit]:
    """One unit for each match and for each other node, in order."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    by_op = defaultdict(list)
    for each in fusions:
        for pattern in each.patterns:
            by_op[pattern.op].append((pattern, each.replacement))
    taken, units = set(untouchable), []
    fused: set[SourceNode] = set()
    # From the end, so that the longest pattern is met first.
    for node in reversed(graph.nodes):
        if node in fused:
            continue
        unit = Unit.of(node)
        for match, replacement in _matches(graph, node, by_op[node.op]):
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


def _matches(
    graph: SourceGraph, root: SourceNode, candidates: Sequence[tuple[OnnxPattern, Replacement]]
) -> Iterator[tuple[Match, Replacement]]:
    for pattern, replacement in candidates:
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
    bound = match.names.get(name, value) if name else value
    if bound != value and not _are_twins(match.graph, bound, value):
        return None
    return replace(match, names={**match.names, name: bound}, nodes=match.nodes + nodes)


def _are_twins(graph: SourceGraph, first: str, second: str) -> bool:
    """ONNX Runtime gives each reader its own copy of a DequantizeLinear."""
    a, b = graph.producers.get(first), graph.producers.get(second)
    if a is None or b is None or not a.op == b.op == "DequantizeLinear":
        return False
    return (a.inputs, a.attributes) == (b.inputs, b.attributes)


def _match(operand: Operand, value: str, match: Match) -> Iterator[Match]:
    if isinstance(operand, OnnxPattern):
        node = match.graph.producers.get(value)
        if node is None or node.outputs[0] != value or not operand.fits(node):
            return
        if bound := _bind(match, operand.name, value, node):
            yield from _match_all(operand.operands, node.inputs, bound)
            if node.op in _COMMUTATIVE and len(operand.operands) == 2:
                yield from _match_all(operand.operands, node.inputs[::-1], bound)
    elif isinstance(operand, OneOf):
        for choice in operand.choices:
            yield from _match(choice, value, match)
    elif isinstance(operand, str):
        if bound := _bind(match, operand, value):
            yield bound
    elif value and (shape := match.graph.values[value].shape) is not None and set(shape) <= {1}:
        constant = match.graph.constant(value)
        if constant is not None and _is_near(constant.item(), operand):
            yield replace(match, number_rank=max(match.number_rank, len(shape)))


def _match_all(operands: Sequence[Operand], values: Sequence[str], match: Match) -> Iterator[Match]:
    if not operands:
        yield match
        return
    for partial in _match(operands[0], values[0], match):
        yield from _match_all(operands[1:], values[1:], partial)


def _is_near(found: float | None, number: float) -> bool:
    """A number that half precision cannot hold matches its roundings; any other, only itself."""
    tolerance = 0 if float(np.float16(number)) == number else 5e-4 * abs(number)
    return found is not None and abs(found - number) <= tolerance
