"""Finds dynamically quantized layers, and makes them float layers with quantized weights.

HTP fixes every scale when it compiles, so it cannot round an input to a scale found at run time.
The input is left unrounded, which is nearer to the float model. This is not among the `fusions`,
because one DynamicQuantizeLinear may serve several layers, which must all go together.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from qnn_ep.compiler.unit import Unit
from qnn_ep.ir.source import SourceGraph, SourceNode

_FLOAT_OPS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}


class _Layer(NamedTuple):
    members: tuple[SourceNode, ...]
    steps: tuple[SourceNode, ...]


def group_dynamic(
    graph: SourceGraph, units: list[Unit], free: Collection[SourceNode]
) -> list[Unit]:
    """`free` has the nodes that are units of their own, and may be taken."""
    roots = [u.root for u in units if u.root.op == "DynamicQuantizeLinear" and u.root in free]
    if not roots:
        return units
    position = {node: index for index, node in enumerate(graph.nodes)}
    found = {}
    for root in roots:
        layers = [_layer(graph, root, reader) for reader in graph.readers[root.outputs[0]]]
        if not layers or None in layers:
            continue
        nodes = {root, *(node for layer in layers if layer for node in layer.members)}
        steps = tuple(step for layer in layers if layer for step in layer.steps)
        inner = {y for node in nodes for y in node.outputs} - {s.outputs[0] for s in steps}
        closed = all(nodes.issuperset(graph.readers[name]) for name in inner)
        if closed and graph.output_names.isdisjoint(inner) and all(n in free for n in nodes):
            members = tuple(sorted(nodes, key=position.__getitem__))
            found[root] = Unit(root, members, steps, tuple(map(Unit.of, members)))
    taken = {node for unit in found.values() for node in unit.members} - found.keys()
    return [found.get(unit.root, unit) for unit in units if unit.root not in taken]


def _layer(graph: SourceGraph, source: SourceNode, node: SourceNode) -> _Layer | None:
    """From `node`, which reads the integers of `source`, to the first real value."""
    x, (integers, scale, zero_point) = source.inputs[0], source.outputs
    if node.op == "DequantizeLinear" and node.inputs == source.outputs:
        return _Layer((node,), (SourceNode("Identity", (x,), node.outputs),))
    if node.op not in _FLOAT_OPS or node.domain or node.inputs[0] != integers:
        return None
    if node.inputs[2:3] != (zero_point,):
        return None
    cast = graph.sole_reader(node.outputs[0])
    rescale = graph.sole_reader(cast.outputs[0]) if cast and cast.op == "Cast" else None
    if cast is None or rescale is None or rescale.op != "Mul":
        return None
    scales = graph.producers.get(rescale.other_input(cast.outputs[0]))
    if scales is None or scales.op != "Mul" or scale not in scales.inputs:
        return None
    w, w_scale, w_zero = node.inputs[1], scales.other_input(scale), (*node.inputs, "")[3]
    if not all(graph.values[name].is_constant for name in (w, w_scale, w_zero) if name):
        return None
    shape = graph.values[w_scale].shape
    by_column = node.op == "MatMulInteger" and shape == (graph.values[w].shape or ())[-1:]
    if shape not in ((), (1,)) and not by_column:
        return None
    real = f"{rescale.outputs[0]}\0weights"
    steps = (
        SourceNode("DequantizeLinear", (w, w_scale, w_zero), (real,), {"axis": -1}),
        SourceNode(_FLOAT_OPS[node.op], (x, real), rescale.outputs, node.attributes),
    )
    return _Layer((node, cast, scales, rescale), steps)
