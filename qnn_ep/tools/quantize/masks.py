"""Softens attention masks, whose -3.4e38 would take the whole range of a quantized tensor."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir

from qnn_ep.compiler.fusions.masks import CARRIERS
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode, array_of
from qnn_ep.tools.model.samples import Samples
from qnn_ep.tools.quantize.prepare import runs

_MASKED = -1000.0  # From here down, a constant only says that a key does not count.
_NEGLIGIBLE = 12  # exp(-12) is under half a step of a 16-bit Softmax.
_PASSING = CARRIERS | {"Cast", "Mul"}
_INDIFFERENT = ("Equal", "IsInf", "IsNaN", "Shape")


def soften_masks(graph: OnnxGraph, samples: Samples) -> dict[str, float]:
    """Changes the model. Returns a value that each tensor on a mask's way must be able to hold.

    The samples may have no masked key, and so their ranges do not show that.
    """
    masks = [(x, node, way) for x, node in _huge_constants(graph) if (way := _way(graph, node))]
    scores = [name for *_, way in masks for name in way if _is_softmaxed(graph, name)]
    reach = dict.fromkeys(scores, 0.0)
    for values in runs(graph, scores, samples) if masks else ():
        for name in reach:
            unmasked = values[name][values[name] > _MASKED]
            reach[name] = max(reach[name], float(np.abs(unmasked).max(initial=0)))
    held: dict[str, float] = {}
    for mask, first, way in masks:
        largest = max(reach.get(name, 0.0) for name in way)
        softened = -(2 * largest + _NEGLIGIBLE)
        _soften(graph, mask, first, softened)
        held |= {name: min(softened, held.get(name, 0.0)) for name in way}
        if first.op == "Mul":  # Its other factor is 1 for a masked key.
            held |= {name: 1.0 for name in first.reads if name != mask}
    return held


def mask_inputs(graph: OnnxGraph) -> set[str]:
    """The inputs that are only added to scores before a Softmax."""
    readers = {str(x.name): graph.readers[str(x.name)] for x in graph.model.graph.inputs}
    return {
        name
        for name, nodes in readers.items()
        if nodes and all(node.op in CARRIERS and _way(graph, node) for node in nodes)
    }


def _soften(graph: OnnxGraph, name: str, node: OnnxNode, softened: float) -> None:
    array = array_of(graph.initializers[name] if name else node.attributes["value"])
    changed = onnx_ir.tensor(np.where(array <= _MASKED, np.float32(softened), array))
    if name:
        graph.values[name].const_value = graph.initializers[name] = changed
    else:
        node.definition.attributes.add(onnx_ir.AttrTensor("value", changed))


def _huge_constants(graph: OnnxGraph) -> Iterator[tuple[str, OnnxNode]]:
    """Each initializer's name with its reader. The value of a ConstantOfShape has no name."""
    for node in graph.nodes:
        tensors = {x: graph.initializers.get(x) for x in node.reads} if node.op in _PASSING else {}
        if node.op == "ConstantOfShape":
            tensors = {"": node.attributes.get("value")}
        for name, tensor in tensors.items():
            is_float = tensor is not None and tensor.dtype == onnx_ir.DataType.FLOAT
            if tensor is not None and is_float and array_of(tensor).min(initial=0) <= _MASKED:
                yield name, node


def _is_softmaxed(graph: OnnxGraph, name: str) -> bool:
    return any(reader.op == "Softmax" for reader in graph.readers[name])


def _way(graph: OnnxGraph, first: OnnxNode) -> list[str]:
    """The tensors from here to Softmax. Empty if a huge value could be seen in any other way."""
    way = list(first.outputs)
    for name in way:
        if name in graph.outputs:
            return []
        for reader in graph.readers[name]:
            if reader.op in _PASSING:
                way += [y for y in reader.outputs if y not in way]
            elif reader.op not in ("Softmax", *_INDIFFERENT):
                return []
    return way if any(_is_softmaxed(graph, name) for name in way) else []
