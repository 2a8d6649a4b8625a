"""Finds the values from which a graph takes indices. HTP does not notice one out of range."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from qnn_ep.compiler.padding.caches import has_given_length
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.ir.source.kinds import MOVES, READS_ONLY_SHAPES
from qnn_ep.ir.source.slicing import computed_from

# Their results are in range by their nature, or because the model has seen to that.
_BOUNDING = ("ArgMax", "ArgMin", "Clip", "Max", "Min", "Mod", "NonZero", "TopK")


class Lookup(NamedTuple):
    origin: str  # An input, or the result of arithmetic. Its elements become the indices.
    data: str
    axis: int | None  # None if the indices are for several.


def lookups(graph: SourceGraph) -> list[Lookup]:
    """Those whose indices depend on the values of the inputs."""
    found = [each for node in graph.nodes for each in _operands(graph, node)]
    given = [name for name in graph.inputs if found and not graph.values[name].is_constant]
    by_value = (node for node in graph.nodes if node.op not in READS_ONLY_SHAPES)
    varying = {*given, *(y for node in computed_from(given, by_value) for y in node.outputs)}
    traced = (x._replace(origin=name) for x in found for name in _origins(graph, x.origin))
    return list(dict.fromkeys(each for each in traced if each.origin in varying))


def _operands(graph: SourceGraph, node: SourceNode) -> Iterator[Lookup]:
    inputs, axis = node.inputs, node.attributes.get("axis", node.attributes.get("gather_axis", 0))
    if node.op in (
        "Gather",
        "GatherBlockQuantized",
        "GatherElements",
        "Scatter",
        "ScatterElements",
    ):
        yield Lookup(inputs[1], inputs[0], axis)
    elif node.op in ("GatherND", "ScatterND"):
        yield Lookup(inputs[1], inputs[0], None)
    elif has_given_length(graph, node):
        yield from (Lookup(length, inputs[3], 2) for length in inputs[5:7])
    elif node.op == "RotaryEmbedding" and len(node.reads) == 4:
        yield Lookup(inputs[1], inputs[2], 0) if node.domain else Lookup(inputs[3], inputs[1], 0)


def _origins(graph: SourceGraph, name: str) -> Iterator[str]:
    pending, seen = [name], {name}
    while pending:
        maker, sources = graph.producers.get(name := pending.pop()), tuple[str, ...]()
        if maker and (maker.op in MOVES or (maker.op == "Cast" and _is_whole(graph, maker))):
            sources = maker.inputs[:1]
        elif maker and maker.op in ("Concat", "Where"):
            sources = maker.inputs[maker.op == "Where" :]
        elif not maker or maker.op not in _BOUNDING:
            yield name
        pending += (source for source in sources if source not in seen)
        seen.update(sources)


def _is_whole(graph: SourceGraph, cast: SourceNode) -> bool:
    dtype = graph.values[cast.inputs[0]].dtype
    return dtype is not None and dtype.kind != "f"
