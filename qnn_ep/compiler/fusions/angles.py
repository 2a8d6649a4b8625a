"""Finds the angles of Sin and Cos that half precision cannot hold, as in rotary embeddings.

At position 3,000 a step of half precision is 2 radians. The first run, at position 0, would not
show that, so these angles are recognised when planning. An integer times constant frequencies is
computed exactly on the NPU. Any other such angle is left to the CPU.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from qnn_ep.compiler.unit import Unit
from qnn_ep.ir.source import FUSED, SourceGraph, SourceNode

_PERIODIC = ("Cos", "Sin")
_RESHAPES = frozenset({
    "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze",
})  # fmt: skip
# Each element of the first output is one of the first input's, or for Concat of any input's.
_MOVES = _RESHAPES | {"Concat", "Gather", "Slice", "Split"}
_LINEAR = _MOVES | {"Add", "Cast", "CumSum", "Div", "Mul", "Neg", "Pad", "Resize", "Sub"}
# From here on half precision is off by over 0.01 radians, which costs 40 dB.
_LARGE = 32.0
# Frequencies that span this ratio are there to tell large positions or times apart.
_WIDE_RATIO = 100.0


def group_angles(
    graph: SourceGraph, units: list[Unit], free: Collection[SourceNode], known: Collection[str]
) -> list[Unit]:
    """Makes one unit of each product of positions and frequencies, from the Cast on.

    `free` has the nodes that may be taken, and `known` the values that fold to constants.
    """
    found = {}
    for node in (unit.root for unit in units if unit.root in free):
        if node.op in ("Mul", "Div", "MatMul") and (unit := _phase_unit(graph, node, free, known)):
            found[node] = unit
    taken = {node for unit in found.values() for node in unit.members} - found.keys()
    return [found.get(unit.root, unit) for unit in units if unit.root not in taken]


def _phase_unit(
    graph: SourceGraph, root: SourceNode, free: Collection[SourceNode], known: Collection[str]
) -> Unit | None:
    varying = [name for name in root.inputs if name not in known]
    if len(varying) != 1 or (root.op == "Div" and varying[0] != root.inputs[0]):
        return None
    is_elementwise = root.op != "MatMul" or _is_outer_product(graph, root)
    if not is_elementwise or not _is_angle(graph.whole, root):
        return None
    chain, name = [root], varying[0]
    while _is_float(graph, name):
        node = graph.producers.get(name)
        if node is None or node not in free or graph.sole_reader(name) is None:
            return None
        if node.op not in _RESHAPES | {"Cast", "Div", "Mul"} or node.inputs[0] in known:
            return None
        if node.op in ("Div", "Mul") and not _is_scalar(graph, node.inputs[1]):
            return None
        chain.insert(0, node)
        name = node.inputs[0]

    # The moves are made on the integers, and the scalar factors go into the frequencies.
    steps, factor = [], 1.0
    for node in chain[:-1]:
        if node.op in _RESHAPES:
            moved = f"{node.outputs[0]} as integers"
            steps.append(replace(node, inputs=(name, *node.inputs[1:]), outputs=(moved,)))
            name = moved
        elif node.op != "Cast":
            number = float(graph.values[node.inputs[1]].tensor.item())
            factor = factor * number if node.op == "Mul" else factor / number
    inputs, attributes = (name, root.other_input(varying[0])), {"factor": factor, "op": root.op}
    steps.append(SourceNode("Phase", inputs, root.outputs, attributes, FUSED))
    return Unit(root, tuple(chain), tuple(steps))


def _is_float(graph: SourceGraph, name: str) -> bool:
    dtype = graph.values[name].dtype
    return dtype is not None and dtype.kind == "f"


def _is_scalar(graph: SourceGraph, name: str) -> bool:
    value = graph.values[name]
    return value.data is not None and value.shape in ((), (1,)) and bool(value.tensor.item())


def _is_outer_product(graph: SourceGraph, node: SourceNode) -> bool:
    """Then broadcasting gives the same as MatMul does."""
    left, right = (graph.values[name].shape or () for name in node.inputs)
    return min(len(left), len(right)) >= 2 and 1 in (left[-1], right[-2])


def _is_angle(graph: SourceGraph, origin: SourceNode) -> bool:
    """Whether every path from the node leads through moves to Sin or Cos, so turns do not count."""
    pending, seen = [origin], {origin}
    while pending:
        for name in filter(None, pending.pop().outputs):
            if name in graph.output_names or not graph.readers[name]:
                return False
            for reader in graph.readers[name]:
                if reader.op in _PERIODIC or reader.op == "Shape" or reader in seen:
                    continue
                is_float_cast = reader.op == "Cast" and _is_float(graph, reader.outputs[0])
                if reader.op not in _MOVES and not is_float_cast:
                    return False
                seen.add(reader)
                pending.append(reader)
    return True


def inexact_angles(
    graph: SourceGraph, exact: Collection[str], folded: Collection[str]
) -> Iterator[SourceNode]:
    """Each Sin or Cos of a large angle, with the arithmetic that makes the angle.

    `exact` has the values that are reduced to one turn, and `folded` those that are constant.
    """
    for periodic in (node for node in graph.nodes if node.op in _PERIODIC):
        cone, pending, is_large = {periodic}, [periodic.inputs[0]], False
        while pending:
            name = pending.pop()
            node = graph.producers.get(name)
            if node is None or node in cone or name in exact or name in folded:
                continue
            is_outer = node.op == "MatMul" and _is_outer_product(graph, node)
            if _is_float(graph, name) and (node.op in _LINEAR or is_outer):
                cone.add(node)
                pending += node.reads
                is_large |= _makes_large(graph, node)
        if is_large:
            yield from cone


def _makes_large(graph: SourceGraph, node: SourceNode) -> bool:
    if node.op == "Cast":
        source = graph.values[node.inputs[0]].dtype
        return source is not None and source.kind in "iu" and source.itemsize > 1
    constants = (graph.constant(name) for name in node.inputs)
    constant = next((array for array in constants if array is not None), None)
    if node.op not in ("Div", "MatMul", "Mul") or constant is None or not constant.any():
        return node.op == "CumSum"
    sizes = np.abs(constant[constant != 0], dtype=np.float64)
    factors = 1 / sizes if node.op == "Div" and graph.constant(node.inputs[0]) is None else sizes
    # A network's learned factors can span any ratio, but are not sorted, and widen nothing.
    is_table = sizes.size > 2 and len(set(np.sign(np.diff(sizes)))) == 1
    return bool(factors.min() >= _LARGE or (is_table and sizes.max() >= _WIDE_RATIO * sizes.min()))
