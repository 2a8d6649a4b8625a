"""What a node computes, whichever way an exporter spells it. Forms are found by asking this."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from math import inf

from qnn_ep.compiler.unit import Unit
from qnn_ep.ir.source import SourceGraph, SourceNode

# These keep the elements and their order. A Cast counts only from float to float.
RESHAPES = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# Each element of the outputs is one of the first input's.
MOVES = RESHAPES | {"Expand", "Gather", "Slice", "Split", "Tile", "Transpose"}
_NO_CEILING = 1e30


class Algebra:
    """A graph, its units so far, and the nodes that a form may still take."""

    def __init__(
        self, graph: SourceGraph, units: Sequence[Unit], untouchable: Collection[SourceNode] = ()
    ) -> None:
        self.graph, self._units = graph, {unit.root: unit for unit in units}
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.free = {
            node
            for unit in units
            if unit.steps == (unit.root,) or _is_partial(unit)
            for node in unit.members
            if not node.domain and node not in untouchable
        }

    def group(self, form: Callable[[SourceNode], object]) -> None:
        """Offers a form each free node as its root. From the end, so that the longest wins."""
        for node in reversed(self.graph.nodes):
            if node in self.free and node in self._units:
                form(node)

    def take(self, root: SourceNode, nodes: Iterable[SourceNode], *steps: SourceNode) -> None:
        """Makes one unit of the nodes, unless that would cut another in two."""
        members = sorted({root, *nodes}, key=self.position.__getitem__)
        parts = tuple(self._units[node] for node in members if node in self._units)
        if {node for part in parts for node in part.members} == set(members) <= self.free:
            self.free.difference_update(members)
            for part in parts:
                del self._units[part.root]
            self._units[root] = Unit(root, tuple(members), steps, parts)

    def units(self, order: Sequence[Unit]) -> list[Unit]:
        return [self._units[unit.root] for unit in order if unit.root in self._units]

    def behind(self, name: str, ops: Collection[str] = MOVES) -> list[SourceNode]:
        """The node that computes a value, and then the moves after it. Nothing else reads them."""
        chain: list[SourceNode] = []
        while (node := self.graph.producers.get(name)) and self.graph.sole_reader(name):
            if len(node.outputs) > 1:
                break
            chain.insert(0, node)
            if node.op not in ops or not is_float(self.graph, node.inputs[0]):
                return chain
            name = node.inputs[0]
        return []


def _is_partial(unit: Unit) -> bool:
    """A floor and its logarithm in float may be the end of a longer form."""
    return unit.steps[0].op == "FlooredLog" and unit.steps[-1].outputs == unit.root.outputs


def is_float(graph: SourceGraph, name: str) -> bool:
    dtype = graph.values[name].dtype
    return dtype is not None and dtype.kind == "f"


def is_single(graph: SourceGraph, name: str) -> bool:
    shape = graph.values[name].shape
    return shape is not None and set(shape) <= {1}


def number(graph: SourceGraph, name: str) -> float | None:
    """A constant of one element."""
    constant = graph.constant(name) if name and is_single(graph, name) else None
    return None if constant is None else float(constant.item())


def is_zero(graph: SourceGraph, name: str) -> bool:
    """Also an absent input."""
    constant = graph.constant(name)
    return not name or (constant is not None and not constant.any())


def orders(node: SourceNode) -> list[tuple[str, ...]]:
    """The ways to read a node as an operand, and what it is combined with."""
    if len(node.inputs) != 2:
        return []
    commutes = node.op in ("Add", "Max", "Min", "Mul", "Sum")
    return [node.inputs, node.inputs[::-1]] if commutes else [node.inputs]


def scaling(graph: SourceGraph, node: SourceNode) -> tuple[str, float] | None:
    """The node as an operand times a finite number that is not zero."""
    for x, other in orders(node) if node.op in ("Div", "Mul") else ():
        if (factor := number(graph, other)) and abs(factor) < inf and is_float(graph, x):
            return x, factor if node.op == "Mul" else 1 / factor
    return None


def raising(graph: SourceGraph, node: SourceNode) -> tuple[str, float] | None:
    """The node as an operand to a constant power."""
    exponent = {"Reciprocal": -1.0, "Sqrt": 0.5}.get(node.op)
    if node.op == "Pow":
        exponent = number(graph, node.inputs[1])
    elif node.op == "Mul" and node.inputs[0] == node.inputs[1]:
        exponent = 2
    elif node.op == "Div" and number(graph, node.inputs[0]) == 1:
        return node.inputs[1], -1
    return (node.inputs[0], exponent) if exponent else None


def bounding(graph: SourceGraph, node: SourceNode) -> tuple[str, list[tuple[str, float]]] | None:
    """The node as an operand, to which Add, Max and Min apply numbers that are not negative.

    A bound that changes no positive operand is left out.
    """
    x = node.inputs[0] if node.inputs else ""
    bounds: list[tuple[str, float | None]] = []
    if node.op == "Clip":
        given = (*node.inputs, "", "")[1:3]
        for op, key, default, name in zip(
            ("Max", "Min"), ("min", "max"), (0, inf), given, strict=True
        ):
            bounds.append((op, number(graph, name) if name else node.attributes.get(key, default)))
    elif node.op in ("Add", "Max", "Min", "Sum") and len(node.inputs) == 2:
        x, other = sorted(node.inputs, key=lambda name: number(graph, name) is not None)
        bounds = [("Add" if node.op == "Sum" else node.op, number(graph, other))]
    elif node.op not in ("Abs", "Relu"):
        return None
    kept = []
    for op, value in bounds:
        if value is not None and (
            value >= _NO_CEILING if op == "Min" else op == "Max" and value <= 0
        ):
            continue
        if value is None or not 0 <= value < _NO_CEILING or (op == "Min" and not value):
            return None
        kept += [(op, value)] if value else []
    return x, kept


def softmax_axis(graph: SourceGraph, origin: SourceNode) -> int | None:
    """From the end, if every path leads through sums and scalar factors to a Softmax on it."""
    axes, pending, seen = set[int](), [origin], {origin}
    while pending:
        name = pending.pop().outputs[0]
        if name in graph.output_names:
            return None
        for node in (node for node in graph.readers[name] if node not in seen):
            seen.add(node)
            if node.op in ("LogSoftmax", "Softmax"):
                axis = node.attributes.get("axis", -1 if node.version >= 13 else 1)
                axis -= len(graph.values[name].shape or ()) if axis >= 0 else 0
                axes.add(axis if axis == -1 or node.version >= 13 else 0)
            elif node.op in ("Add", "Cast", "Identity", "Sub") or scaling(graph, node):
                if not is_float(graph, node.outputs[0]):
                    return None
                pending.append(node)
            elif node.op != "Shape":
                return None
    return axes.pop() if len(axes) == 1 and min(axes) < 0 else None
