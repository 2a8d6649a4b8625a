"""Reads nodes of the user's model as the compiler's records, and puts records in their place."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir

from qnn_ep.ir.source import DTYPES, PACKED, SourceGraph, SourceNode, Value, array_value, messages
from qnn_ep.ir.source.slicing import needed_for
from qnn_ep.tools.measure.runners import Cpu
from qnn_ep.tools.model.editing import exposing, forget_shapes, serialized
from qnn_ep.tools.model.files import EditedModel
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode, array_of


def typed_values(graph: OnnxGraph) -> dict[str, Value]:
    """The inputs and the computed values, without shapes."""
    session = Cpu(exposing(graph, graph.producers)).session
    described = (*session.get_inputs(), *session.get_outputs())
    return {each.name: _declared(each.name, each.type) for each in described}


def source_graph(
    graph: OnnxGraph, part: Collection[OnnxNode], typed: dict[str, Value]
) -> SourceGraph:
    """These nodes, with those that prepare their weights."""
    of_weights, members = graph.static - graph.from_shapes, set(part)
    weights = (name for node in part for name in node.reads if name in of_weights)
    nodes = [*needed_for(weights, graph.nodes), *part]
    made = dict.fromkeys(name for node in nodes for name in node.outputs)
    read = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
    inputs = tuple(name for name in read if name not in graph.initializers)
    values = {name: typed[name] for name in (*inputs, *made)}
    values |= {name: _constant(graph, name) for name in read if name in graph.initializers}
    results = (name for node in part for name in node.outputs)
    outputs = tuple(y for y in results if y in graph.outputs or not members >= {*graph.readers[y]})
    opsets = dict(graph.model.opset_imports)
    records = [_source_node(node, opsets.get(node.definition.domain, 1)) for node in nodes]
    return SourceGraph(records, values, inputs, outputs, opsets)


def _declared(name: str, type_name: str) -> Value:
    word = type_name.removeprefix("tensor(").removesuffix(")").upper()
    code = onnx.TensorProto.DataType.Value(word) if type_name.startswith("tensor(") else 0
    return Value(name, code, DTYPES.get(code), None)


def _constant(graph: OnnxGraph, name: str) -> Value:
    array, code = np.asarray(graph.constant(name)), int(graph.initializers[name].dtype)
    array = array.astype(PACKED[code][1]) if code in PACKED else array
    return replace(array_value(name, array), element_type=code, is_constant=True)


def _source_node(node: OnnxNode, version: int) -> SourceNode:
    def plain(value: Any) -> Any:
        if isinstance(value, onnx_ir.TensorProtocol):
            return array_of(value)
        return tuple(map(plain, value)) if isinstance(value, list | tuple) else value

    whole, attributes = node.definition, {name: plain(x) for name, x in node.attributes.items()}
    inputs = tuple(str(x.name) if x else "" for x in whole.inputs)
    outputs = tuple(y.name or "" for y in whole.outputs)
    return SourceNode(node.op, inputs, outputs, attributes, whole.domain, version, node.label)


def spliced(
    graph: OnnxGraph,
    removed: Collection[OnnxNode],
    parts: Mapping[str, SourceGraph],
    intercepted: Iterable[tuple[str, str]] = (),
) -> EditedModel:
    """The parts make the values that the `removed` nodes made. Their inner names get their keys.

    They also make the model's `intercepted` outputs, whose old values they read by new names.
    """
    model, gone = graph.model.clone(), set(removed)
    forget_shapes(model)
    wanted = (*graph.outputs, *(name for part in parts.values() for name in part.inputs))
    kept = set(needed_for(wanted, (node for node in graph.nodes if node not in gone)))
    pairs = zip(graph.nodes, list(model.graph), strict=True)
    model.graph.remove([clone for node, clone in pairs if node not in kept])
    for name, new_name in intercepted:
        old = model.graph.outputs[place := graph.outputs.index(name)]
        model.graph.outputs[place] = onnx_ir.Value(name=name, type=old.type, shape=old.shape)
        old.name = new_name
    taken = {node.label for node in kept}
    for key, part in parts.items():
        # Nodes are joined by the names of their values when the model is serialized.
        added = onnx_ir.serde.deserialize_graph(_as_message(graph, part, f"@{key}", taken))
        added.remove(nodes := list(added))
        model.graph.extend(nodes)
        for name in list(added.initializers):
            model.graph.register_initializer(added.initializers.pop(name))
        for domain, version in part.opsets.items():
            model.opset_imports.setdefault(domain, version)
    return serialized(model, graph)


def _as_message(graph: OnnxGraph, part: SourceGraph, suffix: str, taken: set[str]) -> Any:
    reads = dict.fromkeys(name for node in part.nodes for name in node.reads)
    shared = {"", *part.inputs, *part.outputs, *graph.initializers}

    def own(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(name if name in shared else name + suffix for name in names)

    nodes: list[dict[str, Any]] = []
    for node in reversed(part.nodes):  # The last with a name keeps it, for the options to match.
        name = node.name if node.name not in taken else f"{node.name}{suffix}#{len(nodes)}"
        renamed = replace(node, inputs=own(node.inputs), outputs=own(node.outputs))
        nodes.append({"name": name, **messages.node_message(renamed)})
        taken.add(name)
    constants = (part.values[x] for x in reads if x not in shared and x not in part.producers)
    return onnx.GraphProto(
        input=[{"name": x} for x in reads if x in shared and x not in part.producers],
        node=nodes[::-1],
        initializer=[messages.initializer(replace(x, name=x.name + suffix)) for x in constants],
    )
