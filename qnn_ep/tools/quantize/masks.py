"""Softens attention masks, whose -3.4e38 would take the whole range of a quantized tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto, numpy_helper

from qnn_ep.compiler.fusions.masks import CARRIERS
from qnn_ep.tools.measure.subject import Feed
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode
from qnn_ep.tools.quantize.prepare import runs

_MASKED = -1000.0  # From here down, a constant only says that a key does not count.
_NEGLIGIBLE = 12  # exp(-12) is under half a step of a 16-bit Softmax.
_PASSING = CARRIERS | {"Cast", "Mul"}
_INDIFFERENT = ("Equal", "IsInf", "IsNaN", "Shape")


def soften_masks(graph: OnnxGraph, samples: Sequence[Feed]) -> dict[str, float]:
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
    for tensor, first, way in masks:
        largest = max(reach.get(name, 0.0) for name in way)
        softened = -(2 * largest + _NEGLIGIBLE)
        array = _values(graph, tensor)
        changed = np.where(array <= _MASKED, np.float32(softened), array)
        tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
        held |= {name: min(softened, held.get(name, 0.0)) for name in way}
        if first.op == "Mul":  # Its other factor is 1 for a masked key.
            held |= {name: 1.0 for name in first.reads if name != tensor.name}
    return held


def _values(graph: OnnxGraph, tensor: TensorProto) -> np.ndarray:
    is_named = graph.initializers.get(tensor.name) is tensor
    return np.asarray(graph.constant(tensor.name) if is_named else numpy_helper.to_array(tensor))


def _huge_constants(graph: OnnxGraph) -> Iterator[tuple[TensorProto, OnnxNode]]:
    for node in graph.nodes:
        tensors = [graph.initializers.get(x) for x in node.reads] if node.op in _PASSING else []
        if node.op == "ConstantOfShape":
            tensors = [attribute.t for attribute in node.proto.attribute]
        for tensor in tensors:
            is_float = tensor is not None and tensor.data_type == TensorProto.FLOAT
            if tensor and is_float and _values(graph, tensor).min(initial=0) <= _MASKED:
                yield tensor, node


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
