"""Runs a source graph on ONNX Runtime's CPU provider."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qnn_ep._util.reference import cpu_session
from qnn_ep.ir.source import ELEMENT_TYPES, SourceGraph, SourceNode, Value
from qnn_ep.ir.tensor import Array

# Larger constants are fed like inputs: that copies nothing, and has no limit of 2 GB.
_INLINE_ELEMENTS = 1024


class CpuGraph:
    """Takes inputs of any shape."""

    def __init__(self, graph: SourceGraph) -> None:
        needed = dict.fromkeys(name for node in graph.nodes for name in node.reads)
        free = [graph.values[name] for name in needed if name not in graph.producers]
        self._fed = [value.name for value in free if not _is_inline(value)]
        proto = helper.make_graph(
            [_node(node) for node in graph.nodes],
            "graph",
            [_declared(graph.values[name]) for name in self._fed],
            [helper.make_empty_tensor_value_info(name) for name in graph.outputs],
            [_initializer(value) for value in free if _is_inline(value)],
        )
        opsets = [helper.make_opsetid(*pair) for pair in graph.opsets.items()]
        model = helper.make_model(proto, opset_imports=opsets, ir_version=10)
        self._session = cpu_session(model.SerializeToString())
        self._outputs = graph.outputs

    def run(self, values: Mapping[str, Value]) -> dict[str, Array]:
        """`values` has the data of the inputs and of the constants."""
        results = self._session.run(None, {name: values[name].array for name in self._fed})
        return dict(zip(self._outputs, results, strict=True))


def _is_inline(value: Value) -> bool:
    if not value.is_constant or value.dtype is None:
        return False
    is_packed = ELEMENT_TYPES[value.dtype] != value.element_type
    return is_packed or prod(value.static_shape or ()) <= _INLINE_ELEMENTS


def _declared(value: Value) -> onnx.ValueInfoProto:
    if not value.element_type:
        return helper.make_empty_tensor_value_info(value.name)
    return helper.make_tensor_value_info(value.name, value.element_type, None)


def _initializer(value: Value) -> onnx.TensorProto:
    dtype = helper.tensor_dtype_to_np_dtype(value.element_type)
    return numpy_helper.from_array(np.asarray(value.array).astype(dtype), value.name)


def _subgraph(graph: SourceGraph) -> onnx.GraphProto:
    return helper.make_graph(
        [_node(node) for node in graph.nodes],
        graph.name or "subgraph",
        [_declared(graph.values[name]) for name in graph.inputs],
        [_declared(graph.values[name]) for name in graph.outputs],
        [_initializer(value) for value in graph.values.values() if value.data is not None],
    )


def _node(node: SourceNode) -> onnx.NodeProto:
    proto = helper.make_node(node.op, node.inputs, node.outputs, domain=node.domain)
    proto.attribute.extend(_attribute(name, value) for name, value in node.attributes.items())
    return proto


def _attribute(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, SourceGraph):
        value = _subgraph(value)
    elif isinstance(value, np.ndarray):
        value = numpy_helper.from_array(value)
    elif value == ():
        return helper.make_attribute(name, [], attr_type=onnx.AttributeProto.INTS)
    return helper.make_attribute(name, value)
