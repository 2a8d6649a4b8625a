"""Tells shape arithmetic from data, and notes what both were in a run."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from math import prod

from qnn_ep.ir.source import SourceGraph, SourceNode, Value
from qnn_ep.ir.source.cpu import CpuGraph
from qnn_ep.ir.source.kinds import LAYERS, READS_ONLY_SHAPES
from qnn_ep.ir.tensor import Array, Shape

# With more weights than this, a product is a layer of the model, and belongs on the NPU.
_LAYER_ELEMENTS = 1024


def host_values(graph: SourceGraph, keyed: Collection[str]) -> set[str]:
    """What follows from shapes alone, such as positions and causal masks.

    A graph for one shape has these folded into constants. For a padded one the host computes them
    in each run, at the true sizes.
    """
    weights = {name for name, value in graph.values.items() if value.is_constant}
    found = set(keyed)
    for node in graph.nodes:
        reads, types = node.reads, (graph.values[y].dtype for y in node.outputs if y)
        if weights.issuperset(reads):
            is_index = all(t is not None and (t.kind == "b" or t.itemsize == 8) for t in types)
            (found if is_index else weights).update(node.outputs)
            continue
        has_no_data = all(name in found or name in weights for name in reads)
        if node.op in READS_ONLY_SHAPES or (has_no_data and not _is_layer(graph, node, weights)):
            found.update(node.outputs)
    # A DequantizeLinear stays with the nodes that it makes quantized.
    dequantized = (node.outputs[0] for node in graph.nodes if node.op == "DequantizeLinear")
    return found - {y for y in dequantized if y in found and _leaves(graph, y, found)} - {""}


def _is_layer(graph: SourceGraph, node: SourceNode, weights: Collection[str]) -> bool:
    shapes = (graph.values[x].static_shape for x in node.reads if x in weights)
    return node.op in LAYERS and any(s is None or prod(s) > _LAYER_ELEMENTS for s in shapes)


def _leaves(graph: SourceGraph, name: str, host: Collection[str]) -> bool:
    """Whether the NPU, or whoever reads the outputs, needs this value of the host's."""
    results = (y for reader in graph.readers[name] for y in reader.outputs if y)
    return name in graph.output_names or any(y not in host for y in results)


@dataclass(eq=False)
class Observation:
    shapes: Mapping[str, Shape]  # Of every input and computed value.
    arrays: Mapping[str, Array]  # Of the host's values that are needed elsewhere.


def observe(graph: SourceGraph, host: Collection[str], given: Mapping[str, Value]) -> Observation:
    """By a run on the CPU provider, whose exceptions pass."""
    made = [name for name in graph.producers if graph.values[name].element_type]
    measures = [SourceNode("Shape", (name,), (f"{name} shape",)) for name in made]
    edge = [name for name in host if _leaves(graph, name, host)]
    outputs = (*(node.outputs[0] for node in measures), *(x for x in edge if x in graph.producers))
    results = CpuGraph(replace(graph, nodes=[*graph.nodes, *measures], outputs=outputs)).run(given)
    shapes = {name: tuple(results[f"{name} shape"].tolist()) for name in made}
    shapes |= {name: given[name].tensor.shape for name in graph.inputs}
    return Observation(
        shapes, {x: results[x] if x in results else given[x].tensor.copy() for x in edge}
    )
