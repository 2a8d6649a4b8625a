"""Finds the caches of a graph: inputs that come back as outputs, with new rows."""

from __future__ import annotations

from collections.abc import Iterable

from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.ir.source.kinds import READS_ONLY_SHAPES
from qnn_ep.ir.source.slicing import backward_slice

# The operands of attention ops that hold a cache.
_CACHE_OPERANDS = {"Attention": (4, 5), "GroupQueryAttention": (3, 4), "MultiHeadAttention": (6, 7)}
SCATTERS = ("ScatterElements", "ScatterND", "TensorScatter")


def cache_inputs(graph: SourceGraph) -> set[str]:
    """Those that may grow."""
    found: set[str] = set()
    for node in graph.nodes:
        if node.op == "Concat" and node.outputs[0] in graph.output_names:
            found.add(node.inputs[0])
        places = _CACHE_OPERANDS.get(node.op, ())
        found.update(name for place, name in enumerate(node.inputs) if place in places)
    return found.intersection(graph.inputs)


def buffers(graph: SourceGraph, nodes: Iterable[SourceNode]) -> dict[str, str]:
    """The inputs that these nodes write rows into, with the outputs that may be bound to them."""
    pairs: list[tuple[str, str]] = []
    for node in nodes:
        if node.op == "GroupQueryAttention":
            pairs += zip(node.inputs[3:5], node.outputs[1:3], strict=False)
        elif node.op in SCATTERS and node.attributes.get("reduction", "none") == "none":
            writers = [each for each in graph.readers[node.inputs[0]] if each.op in SCATTERS]
            pairs += [(node.inputs[0], node.outputs[0])] if len(writers) == 1 else []
    inputs = {x for x in graph.inputs if not graph.values[x].is_constant}
    return {x: y for x, y in pairs if x in inputs and y in graph.output_names}


def has_given_length(graph: SourceGraph, node: SourceNode) -> bool:
    """Whether it is a GroupQueryAttention whose total length is data, and not a size."""
    if node.op != "GroupQueryAttention" or len(node.inputs) < 7:
        return False
    whole, length = graph.whole, node.inputs[6]
    makers = backward_slice(filter(None, [whole.producers.get(length)]), whole.producers)
    is_size = any(each.op in READS_ONLY_SHAPES for each in makers)
    return not is_size and not graph.values[length].is_constant


def grows_by_value(graph: SourceGraph, node: SourceNode) -> bool:
    """Whether that length may decide the new cache's shape. A buffer keeps its declared one."""
    if not has_given_length(graph, node):
        return False
    shapes = (x and graph.values[x].shape for x in (node.inputs[3], (*node.outputs, "")[1]))
    before, after = (shape[2] if shape else None for shape in shapes)
    is_buffer = before == after or (isinstance(before, int) and not isinstance(after, int))
    return not (before and is_buffer)
