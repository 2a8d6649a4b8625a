"""Finds float arithmetic on indices, which half precision holds exactly only up to 2,048."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from math import inf

from qnn_ep.compiler.fusions.algebra import MOVES, is_float, orders
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.ir.tensor import Tensor

_EXACT = 2048
_PICKS = MOVES | {"Concat", "GatherElements", "GatherND", "Where"}
_STEPS = frozenset({"Ceil", "Equal", "Floor", "Mod", "Round"})
_ARITHMETIC = _PICKS | _STEPS | {"Add", "Div", "Mul", "Neg", "Sub"}


def index_count(graph: SourceGraph, name: str) -> float:
    """How many elements an index picks among: infinity if that is open, and 0 for no index."""
    while (node := graph.producers.get(name)) and node.op in _PICKS - {"Concat", "Where"}:
        name = node.inputs[0]
    if node is None or node.op not in ("ArgMax", "ArgMin", "TopK") or name != node.outputs[-1]:
        return 0
    shape = graph.values[node.inputs[0]].shape
    size = shape[node.attributes.get("axis", -1 if node.op == "TopK" else 0)] if shape else ""
    return inf if isinstance(size, str) else size


def inexact_indices(graph: SourceGraph, exact: Collection[SourceNode]) -> Iterator[SourceNode]:
    """Each Cast of a large index whose last digit counts, with the arithmetic that follows it."""
    for cast in (node for node in graph.nodes if node.op == "Cast" and node not in exact):
        if is_float(graph, cast.inputs[0]) or not is_float(graph, cast.outputs[0]):
            continue
        if index_count(graph, cast.inputs[0]) <= _EXACT + 1:
            continue
        cone, pending, counts = {cast}, [(cast.outputs[0], True)], False
        while pending:
            name, is_whole = pending.pop()
            counts |= is_whole and name in graph.output_names
            for node in graph.readers[name]:
                if node.op in _ARITHMETIC and node not in cone:
                    cone.add(node)
                    floats = [y for y in node.outputs if y and is_float(graph, y)]
                    counts |= node.op in _STEPS or not floats
                    pending += [(y, is_whole and node.op in _PICKS) for y in floats]
        if counts:
            yield from cone


def shifted_boxes(graph: SourceGraph, tensors: Mapping[str, Tensor]) -> Iterator[SourceNode]:
    """The nodes that move each class's boxes far apart, so that one NMS serves all classes."""

    def behind(name: str) -> list[SourceNode]:
        chain: list[SourceNode] = []
        while (not chain or chain[0].op in MOVES) and (node := graph.producers.get(name)):
            chain, name = [node, *chain], "".join(node.inputs[:1])
        return chain

    def width(name: str) -> object:
        shape = tensors[name].shape if name in tensors else graph.values[name].shape
        return shape[-1] if shape else None

    for nms in (node for node in graph.nodes if node.op == "NonMaxSuppression"):
        outer = behind(nms.inputs[0])
        for _, shift in orders(outer[0]) if outer and outer[0].op in ("Add", "Sub", "Sum") else ():
            inner = behind(shift)
            if inner and inner[0].op == "Mul":
                casts = (n for x in inner[0].inputs for n in behind(x) if n.op == "Cast")
                by_class = any(not is_float(graph, cast.inputs[0]) for cast in casts)
                if by_class or (width(shift), width(outer[0].outputs[0])) == (1, 4):
                    yield from (*inner, *outer)
