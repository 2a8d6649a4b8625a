"""The records of a source graph as ONNX's protobuf messages. A dict stands for a message."""

from __future__ import annotations

import importlib.machinery
import importlib.util
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from qnn_ep.ir.source.graph import ELEMENT_TYPES, PACKED, SourceGraph, SourceNode, Value
from qnn_ep.ir.tensor import Array

# The field and the type of an ONNX attribute that holds one such value, and that holds several.
_ATTRIBUTES: dict[type, tuple[tuple[str, str], tuple[str, str]]] = {
    int: (("i", "INT"), ("ints", "INTS")),
    float: (("f", "FLOAT"), ("floats", "FLOATS")),
    bytes: (("s", "STRING"), ("strings", "STRINGS")),
}


@cache
def model_class() -> Any:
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


def data_locations(message: Any) -> Iterator[Any]:
    """The entries that name a file of external data, anywhere in a model."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from data_locations(inner)


def declared(value: Value) -> dict[str, Any]:
    if not value.element_type:
        return {"name": value.name}
    return {"name": value.name, "type": {"tensor_type": {"elem_type": value.element_type}}}


def declared_with_shape(value: Value) -> dict[str, Any]:
    info = declared(value)
    if value.shape is not None:
        sizes = [_dimension(size) for size in value.shape]
        info["type"]["tensor_type"]["shape"] = {"dim": sizes}
    return info


def _dimension(size: int | str) -> dict[str, Any]:
    return {"dim_value": size} if isinstance(size, int) else {"dim_param": size or None}


def initializer(value: Value) -> dict[str, Any]:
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
        "node": [node_message(node) for node in graph.nodes],
        "input": [declared(graph.values[name]) for name in graph.inputs],
        "output": [declared(graph.values[name]) for name in graph.outputs],
        "initializer": [initializer(v) for v in graph.values.values() if v.data is not None],
    }


def node_message(node: SourceNode) -> dict[str, Any]:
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
