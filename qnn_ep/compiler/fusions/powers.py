"""Finds logarithms and roots of sums of squares, whose squares would leave half precision's range.

A forward walk gives a degree to each value that is made of squares and cannot be negative: 2 for a
power, 1 for its root. A logarithm or a root of one becomes a unit with all that leads to it, which
`builders/powers.py` computes on the roots.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qnn_ep.compiler.fusions.algebra import (
    MOVES,
    RESHAPES,
    Algebra,
    bounding,
    is_float,
    is_single,
    is_zero,
    orders,
    raising,
    scaling,
)
from qnn_ep.compiler.partition.probe import shape_derived
from qnn_ep.compiler.unit import Unit
from qnn_ep.ir.source import FUSED, SourceGraph, SourceNode

_SUMS = ("ReduceMean", "ReduceSum")
_SUMS_OF_SQUARES = {"ReduceL2": 1, "ReduceSumSquare": 2}
_POOLS = ("AveragePool", "GlobalAveragePool")


@dataclass(eq=False)
class Term:
    """A node, as one of the few things that the builder can do with roots."""

    kind: str
    node: SourceNode
    operands: tuple[str, ...] = ()  # The inputs that are held as roots.
    details: dict[str, Any] = field(default_factory=dict)
    is_linear: bool = False  # It comes before the squares, and needs the signal brought to size.


def _linear(graph: SourceGraph, node: SourceNode) -> Term | None:
    """The node, if scaling its operands scales its result alike."""
    op, inputs = node.op, node.inputs
    pads_zeros = op == "Pad" and is_zero(graph, (*inputs, "", "")[2])
    if op in MOVES or op == "Neg" or (pads_zeros and not node.attributes.get("value")):
        return Term("move", node, inputs[:1])
    if op in ("Concat", "Where"):
        parts = inputs[op == "Where" :]
        return Term("move", node, tuple(x for x in parts if not is_zero(graph, x)))
    if op in ("Add", "Sub", "Sum"):
        return Term("sum", node, inputs)
    if op in _SUMS:
        return Term("reduction", node, inputs[:1])
    is_fixed = all(graph.constant(x) is not None for x in inputs[1:] if x)
    if op in _POOLS or (op in ("DFT", "STFT") and is_fixed):
        return Term("product", node, inputs[:1])
    if op not in ("Conv", "Div", "Gemm", "MatMul", "Mul"):
        return None
    if not all(is_zero(graph, bias) for bias in inputs[2:]) or node.attributes.get("alpha", 1) != 1:
        return None
    for x, weights in (inputs[:2], inputs[1::-1])[: 2 if op in ("MatMul", "Mul") else 1]:
        if graph.values[weights].data is not None:
            kind = "factor" if op in ("Div", "Mul") else "product"
            return Term(kind, node, (x,), {"weights": weights})
    return None


def filter_bank(unit: Unit) -> list[SourceNode]:
    """The members of such a unit that come before the squares, as an STFT does."""
    terms = (term for step in unit.steps for term in step.attributes.get("terms", ()))
    return [term.node for term in terms if term.is_linear]


@dataclass
class _Average:
    """A value as a multiple of a sum or a mean, of what `nodes[0]` reads."""

    nodes: list[SourceNode]
    reduction: SourceNode
    factor: float
    masks: list[str]
    counts: int  # The factors that come at run time.


class Powers:
    def __init__(self, algebra: Algebra) -> None:
        self._algebra, self._graph = algebra, algebra.graph
        self._degrees: dict[str, float] = {}
        self._terms: dict[SourceNode, Term] = {}
        self._of_shapes = shape_derived(self._graph)
        for node in self._graph.nodes:
            is_open = node in algebra.free and node.inputs and node.outputs[0]
            if is_open and is_float(self._graph, node.outputs[0]) and (found := self._term(node)):
                self._terms[node], degree = found
                self._degrees |= dict.fromkeys(node.outputs if degree else (), degree)

    def _term(self, node: SourceNode) -> tuple[Term, float] | None:
        """With its result's degree, which is 0 where a form ends."""
        graph, degrees = self._graph, self._degrees
        x, exponent = raising(graph, node) or (node.inputs[0], 0)
        if (exponent == 2 or node.op in _SUMS_OF_SQUARES) and degrees.get(x, 1) == 1:
            kind = "square" if exponent else "length"
            return Term(kind, node, (x,)), _SUMS_OF_SQUARES.get(node.op, 2)
        if degrees.keys().isdisjoint(node.inputs):
            return None
        if exponent and x in degrees and abs(degrees[x] * exponent) <= 1:
            return Term("power", node, (x,), {"exponent": exponent}), degrees[x] * exponent
        if node.op == "Log":
            return Term("log", node, (x,)), 0
        if node.op == "Sub":
            term = self._variance(node)
            return (term, 2) if term else None
        if (bounded := bounding(graph, node)) and degrees.get(bounded[0]) in (1, 2):
            return Term("bounds", node, bounded[:1], {"bounds": bounded[1]}), degrees[bounded[0]]
        term = Term("move", node, (x,)) if node.op == "ReduceMax" else _linear(graph, node)
        term = term or self._by_count(node)
        if term and len(found := {degrees.get(name, 0) for name in term.operands}) == 1:
            degree = found.pop()
            is_kept = degree in (1, 2) or (degree and node.op in MOVES)
            if is_kept and self._stays_positive(term):
                return term, degree
        for y, root in orders(node) if node.op in ("Div", "Mul") else ():
            if y not in degrees and degrees.get(root) == (1 if node.op == "Div" else -1):
                return Term("ratio", node, (root,), {"dividend": y}), 0
        return None

    def _stays_positive(self, term: Term) -> bool:
        weights = self._graph.constant(term.details.get("weights", ""))
        is_signed = term.node.op in ("DFT", "Neg", "STFT")
        return not is_signed and (weights is None or bool(np.all(weights >= 0)))

    def _by_count(self, node: SourceNode) -> Term | None:
        """A sum's factor that comes at run time is a count, such as padding corrects a mean by."""
        for x, count in orders(node) if node.op in ("Div", "Mul") else ():
            maker = self._graph.producers.get(x)
            is_count = is_single(self._graph, count) and count not in self._degrees
            if is_count and maker and maker.op in (*_SUMS, "ReduceSumSquare"):
                return Term("count", node, (x,), {"count": count})
        return None

    def _scaled(self, name: str) -> tuple[list[SourceNode], float, int]:
        """The maker of a value and the reshapes and factors after it; their product; the counts."""
        nodes, factor, counts = list[SourceNode](), 1.0, 0
        while node := self._graph.producers.get(name):
            nodes.insert(0, node)
            if found := scaling(self._graph, node):
                name, factor = found[0], factor * found[1]
            elif not raising(self._graph, node) and (term := self._by_count(node)):
                name, counts = term.operands[0], counts + 1
            elif node.op in RESHAPES | {"Expand"} and is_float(self._graph, node.inputs[0]):
                name = node.inputs[0]
            else:
                return nodes, factor, counts
        return [], factor, counts

    def _average(self, name: str) -> _Average | None:
        nodes, factor, counts = self._scaled(name)
        if not nodes or nodes[0].op not in (*_SUMS, "ReduceSumSquare"):
            return None
        found, mask = _Average(nodes, nodes[0], factor, [], counts), self._maker(nodes[0].inputs[0])
        if counts and mask and mask.op == "Where" and is_zero(self._graph, mask.inputs[2]):
            found.nodes, found.masks = [mask, *nodes], [mask.inputs[0]]
        return found

    def _maker(self, name: str) -> SourceNode | None:
        return self._graph.producers.get(name)

    def _axes(self, reduction: SourceNode) -> list[int] | None:
        """Empty for all."""
        if not any(reduction.inputs[1:]):
            is_idle = reduction.attributes.get("noop_with_empty_axes")
            return None if is_idle else list(reduction.attributes.get("axes", ()))
        axes = self._graph.constant(reduction.inputs[1])
        return None if axes is None else axes.reshape(-1).tolist() or None

    def _uncast(self, name: str) -> str:
        while (node := self._maker(name)) and node.op in ("Cast", "Identity"):
            if not is_float(self._graph, node.inputs[0]):
                break
            name = node.inputs[0]
        return name

    def _variance(self, node: SourceNode) -> Term | None:
        """E[x²] - E[x]². The builder checks the axes and factors, which need the sizes."""
        if any(self._degrees.get(name) != 2 for name in node.inputs):
            return None
        squares, second = self._average(node.inputs[0]), self._scaled(node.inputs[1])[0]
        if not squares or not second or self._terms[second[0]].kind != "square":
            return None
        mean = self._average(second[0].inputs[0])
        if not mean or mean.reduction.op not in _SUMS:
            return None
        x, chain = squares.nodes[0].inputs[len(squares.masks)], squares.nodes
        if squares.reduction.op in _SUMS:
            square = self._maker(x)
            if not square or self._terms[square].kind != "square":
                return None
            x, chain = square.inputs[0], [square, *chain]
        if self._uncast(x) != self._uncast(mean.nodes[0].inputs[len(mean.masks)]):
            return None
        if (mean.masks, mean.counts) != (squares.masks, squares.counts):
            return None
        axes = [self._axes(each.reduction) for each in (squares, mean)]
        if None in axes or not all(each in self._terms for each in chain):
            return None
        details = {
            "x": x,
            "squares": [self._terms[each] for each in chain],
            "axes": axes,
            "mean": (mean.reduction.op, mean.factor, mean.counts),
            "masks": mean.masks,
        }
        return Term("variance", node, node.inputs, details)

    def form(self, root: SourceNode) -> None:
        if root not in self._terms or self._degrees.get(root.outputs[0]) == 2:
            return
        terms = self._region(root)
        if not terms or {term.kind for term in terms}.isdisjoint(("log", "power")):
            return
        nodes = [term.node for term in terms]
        made = [name for node in nodes for name in node.outputs if name]
        inputs = tuple(dict.fromkeys(x for node in nodes for x in node.reads if x not in made))
        outputs = tuple(name for name in made if self._outside_readers(name, set(nodes)))
        attributes = {"terms": terms, "names": inputs, "results": outputs}
        self._algebra.take(root, nodes, SourceNode("OnRoots", inputs, outputs, attributes, FUSED))

    def _outside_readers(self, name: str, members: set[SourceNode]) -> list[SourceNode | None]:
        """None stands for the graph's caller."""
        readers = [node for node in self._graph.readers[name] if node not in members]
        return [*readers, *[None] * (name in self._graph.output_names)]

    def _region(self, root: SourceNode) -> list[Term]:
        """The terms from the squares to the root; for a logarithm, the linear ones before too."""
        position, last = self._algebra.position, self._terms[root]
        terms, front = {root: last}, dict[SourceNode, Term]()
        compresses = last.kind == "log" or 0 < self._degrees.get(root.outputs[0], 0) < 1
        needed = dict.fromkeys(last.operands, last.kind != "length")  # Whether as a root.
        while made := [node for name in needed if (node := self._maker(name))]:
            node = max(made, key=position.__getitem__)
            as_root = sum(needed.pop(name, False) for name in node.outputs)
            members = {*terms, *front}
            readers = [r for y in node.outputs for r in self._outside_readers(y, members)]
            readers = [r for r in readers if not r or r.op != "Shape"]
            is_free = node in self._algebra.free
            # The unit runs in the root's place, so other readers must come after that.
            can_wait = is_free and all(not r or position[r] > position[root] for r in readers)
            if can_wait and node.outputs[0] in self._degrees:
                term = terms[node] = self._terms[node]
                wants_roots = term.kind not in ("length", "square")
            elif as_root:
                return []
            elif is_free and not readers and compresses and (linear := self._front(node)):
                term, wants_roots = front.setdefault(node, linear), False
            else:
                continue
            needed |= {x: wants_roots or needed.get(x, False) for x in term.operands}
        amplifies = any(term.kind in ("factor", "product") for term in front.values())
        if amplifies and all(term.kind != "variance" for term in terms.values()):
            terms |= front
        return self._with_shape_readers(terms, position[root])

    def _front(self, node: SourceNode) -> Term | None:
        term = _linear(self._graph, node)
        operands = term.operands if term else ()
        is_plain = all(is_float(self._graph, x) and x not in self._degrees for x in operands)
        return replace(term, is_linear=True) if term and operands and is_plain else None

    def _with_shape_readers(self, terms: dict[SourceNode, Term], end: int) -> list[Term]:
        """In order. Sizes that are worked out from a member before the unit's place join it."""
        position, pending = self._algebra.position, list(terms)
        while pending:
            for reader in (r for y in pending.pop().outputs for r in self._graph.readers[y]):
                if reader not in terms and (reader.op == "Shape" or position[reader] < end):
                    if reader.outputs[0] not in self._of_shapes:
                        return []
                    terms[reader] = Term("plain", reader)
                    pending.append(reader)
        return sorted(terms.values(), key=lambda term: position[term.node])
