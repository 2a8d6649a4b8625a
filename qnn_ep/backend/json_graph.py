"""A lowered graph as JSON, with the keys that Qualcomm's provider and its viewers use."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from qnn_ep._util.files import PRIVATE, atomic_write
from qnn_ep.backend.executable import op_name
from qnn_ep.backend.marshal import Role, data_type
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.tensor import Tensor

_UNDEFINED = 0x7FFFFFFF


def write_json(graph: Graph, name: str, folder: Path) -> None:
    names = {x: name for edge in (graph.inputs, graph.outputs) for name, x in edge.items()}
    roles = dict.fromkeys(graph.inputs.values(), Role.INPUT)
    roles |= dict.fromkeys(graph.outputs.values(), Role.OUTPUT)
    nodes = {}
    for index, node in enumerate(graph.nodes):
        label = op_name(node, index)
        for side, tensors in (("in", node.inputs), ("out", node.outputs)):
            for position, x in enumerate(tensors):
                names.setdefault(x, f"{label}.{side}{position}")
        nodes[label] = _node(node, label, names)
    described = {
        name: _tensor(x, number, roles.get(x, Role.STATIC if x.is_constant else Role.INTERNAL))
        for number, (x, name) in enumerate(names.items(), 1)
    }
    document = {
        "model.cpp": "N/A",
        "model.bin": "N/A",
        "op_types": sorted({node.op.name for node in graph.nodes}),
        "graph": {"tensors": described, "nodes": nodes},
    }
    with atomic_write(folder / (re.sub(r"[^\w.-]", "_", name) + ".json"), PRIVATE) as partial:
        partial.write_text(json.dumps(document, indent=1) + "\n")


def _tensor(x: Tensor, number: int, role: Role) -> dict[str, Any]:
    encoding = x.encoding
    return {
        "id": number,
        "type": role,
        "dataFormat": 0,
        "data_type": data_type(x.stored_dtype, encoding is not None),
        "dims": x.stored_shape,
        "quant_params": {
            "definition": 1 if encoding else _UNDEFINED,
            "encoding": int(encoding.axis is not None) if encoding else _UNDEFINED,
            "scale_offset": {
                "scale": encoding.scales[0] if encoding else 0.0,
                "offset": -encoding.zero_points[0] if encoding else 0,
            },
        },
    }


def _node(node: Node, label: str, names: dict[Tensor, str]) -> dict[str, Any]:
    scalars, tensors = {}, {}
    for key, value in node.params.items():
        code = data_type(node.op.params[key] or node.inputs[0].stored_dtype)
        if isinstance(value, tuple):
            tensors[key] = {
                f"{label}.{key}": {"data_type": code, "dims": np.shape(value), "data": value}
            }
        else:
            scalars[key] = {code: value}
    return {
        "package": node.op.package,
        "type": node.op.name,
        "input_names": [names[x] for x in node.inputs],
        "output_names": [names[y] for y in node.outputs],
        "scalar_params": scalars,
        "tensor_params": tensors,
        "onnx_nodes": node.origin,
    }
