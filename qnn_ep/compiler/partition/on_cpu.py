"""Runs a source graph on ONNX Runtime's CPU provider."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import threading
from collections.abc import Callable, Mapping
from functools import cache
from math import prod
from typing import Any

import numpy as np
import onnxruntime as ort

from qnn_ep._util.reference import cpu_session
from qnn_ep.ir.source import ELEMENT_TYPES, PACKED, SourceGraph, SourceNode, Value
from qnn_ep.ir.tensor import Array, Shape

# Larger constants are fed like inputs: that copies nothing, and has no limit of 2 GB.
_INLINE_ELEMENTS = 1024
# The field and the type of an ONNX attribute that holds one such value, and that holds several.
_ATTRIBUTES: dict[type, tuple[tuple[str, str], tuple[str, str]]] = {
    int: (("i", "INT"), ("ints", "INTS")),
    float: (("f", "FLOAT"), ("floats", "FLOATS")),
    bytes: (("s", "STRING"), ("strings", "STRINGS")),
}


class CpuGraph:
    """Takes inputs of any shape."""

    def __init__(self, graph: SourceGraph) -> None:
        self._fed, model = _model(graph, _declared)
        self._session, self._outputs = cpu_session(model), graph.outputs

    def run(self, values: Mapping[str, Value], seconds: float | None = None) -> dict[str, Array]:
        """`values` has the data of the inputs and of the constants. After `seconds`, it fails."""
        feed, settings = {name: values[name].array for name in self._fed}, ort.RunOptions()
        timer = threading.Timer(seconds or 0, setattr, (settings, "terminate", True))
        if seconds is not None:
            timer.start()
        try:
            return dict(zip(self._outputs, self._session.run(None, feed, settings), strict=True))
        finally:
            timer.cancel()


def inferred_shapes(graph: SourceGraph) -> dict[str, Shape]:
    """Of the outputs whose shapes follow from those of the inputs. Nothing is run."""
    outputs = cpu_session(_model(graph, _declared_with_shape)[1]).get_outputs()
    # ONNX Runtime reports an unknown rank as a scalar's.
    known = (y for y in outputs if y.shape or graph.values[y.name].shape == ())
    return {y.name: tuple(y.shape) for y in known if all(isinstance(n, int) for n in y.shape)}


def _model(graph: SourceGraph, declare: Callable[[Value], Any]) -> tuple[list[str], bytes]:
    """The names of its inputs, and the model."""
    needed = dict.fromkeys(name for node in graph.nodes for name in node.reads)
    free = [graph.values[name] for name in needed if name not in graph.producers]
    fed = [value for value in free if not _is_inline(value)]
    model = _model_class()(
        ir_version=10,
        opset_import=[{"domain": d, "version": v} for d, v in graph.opsets.items()],
        graph={
            "name": "graph",
            "node": [_node(node) for node in graph.nodes],
            "input": list(map(declare, fed)),
            "output": [{"name": name} for name in graph.outputs],
            "initializer": [_initializer(value) for value in free if _is_inline(value)],
        },
    )
    return [value.name for value in fed], model.SerializeToString()


@cache
def _model_class() -> Any:
    """ONNX's own ModelProto, without the rest of `onnx`, which takes most of a second to import."""
    package = importlib.util.find_spec("onnx")
    assert package
    folders = package.submodule_search_locations
    spec = importlib.machinery.PathFinder.find_spec("onnx_ml_pb2", folders)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ModelProto


def _is_inline(value: Value) -> bool:
    if not value.is_constant or value.dtype is None:
        return False
    return value.element_type in PACKED or prod(value.static_shape or ()) <= _INLINE_ELEMENTS


def _declared(value: Value) -> dict[str, Any]:
    if not value.element_type:
        return {"name": value.name}
    return {"name": value.name, "type": {"tensor_type": {"elem_type": value.element_type}}}


def _declared_with_shape(value: Value) -> dict[str, Any]:
    declared = _declared(value)
    if value.static_shape is not None:
        sizes = [{"dim_value": size} for size in value.static_shape]
        declared["type"]["tensor_type"]["shape"] = {"dim": sizes}
    return declared


def _initializer(value: Value) -> dict[str, Any]:
    return {"name": value.name, **_tensor(np.asarray(value.array), value.element_type)}


def _tensor(array: Array, element_type: int) -> dict[str, Any]:
    data = array
    if element_type in PACKED:
        bits = PACKED[element_type][0]
        fields = np.pad(array.reshape(-1).view(np.uint8), (0, -array.size % (8 // bits)))
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        data = ((fields.reshape(-1, shifts.size) % (1 << bits)) << shifts).sum(1, np.uint8)
    return {"data_type": element_type, "dims": array.shape, "raw_data": data.tobytes()}


def _subgraph(graph: SourceGraph) -> dict[str, Any]:
    return {
        "name": graph.name or "subgraph",
        "node": [_node(node) for node in graph.nodes],
        "input": [_declared(graph.values[name]) for name in graph.inputs],
        "output": [_declared(graph.values[name]) for name in graph.outputs],
        "initializer": [_initializer(v) for v in graph.values.values() if v.data is not None],
    }


def _node(node: SourceNode) -> dict[str, Any]:
    return {
        "op_type": node.op,
        "domain": node.domain,
        "input": node.inputs,
        "output": node.outputs,
        "attribute": [{"name": name, **_attribute(x)} for name, x in node.attributes.items()],
    }


def _attribute(value: Any) -> dict[str, Any]:
    if isinstance(value, SourceGraph):
        return {"type": "GRAPH", "g": _subgraph(value)}
    if isinstance(value, np.ndarray):
        return {"type": "TENSOR", "t": _tensor(value, ELEMENT_TYPES[value.dtype])}
    given = value if isinstance(value, tuple) else (value,)
    items = [x.encode(errors="surrogateescape") if isinstance(x, str) else x for x in given]
    one, several = _ATTRIBUTES[type(items[0]) if items else int]
    field, kind = several if isinstance(value, tuple) else one
    return {"type": kind, field: items if isinstance(value, tuple) else items[0]}
