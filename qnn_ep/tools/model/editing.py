"""Models that are derived from the user's. Each is a clone, which shares the original's weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import onnxruntime as ort

from qnn_ep.errors import InputError
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.ir.source.slicing import needed_for
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.model.files import EditedModel, source_and_config
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode, array_of
from qnn_ep.tools.model.inputs import Feed, settings_for

OURS = "qnn_ep.tools/"  # Starts the names that are added to a model.


def model_from_text(text: str, weights: Mapping[str, Array]) -> bytes:
    """From ONNX's textual syntax."""
    tensors = [onnx_ir.tensor(np.asarray(x), name=name) for name, x in weights.items()]
    return bytes(as_proto(onnx_ir.from_onnx_text(text, tensors)).SerializeToString())


def cloned(graph: OnnxGraph) -> tuple[onnx_ir.Model, dict[str, onnx_ir.Value]]:
    """A model to edit, and its values by name."""
    model = graph.model.clone()
    return model, onnx_ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)


def as_proto(model: onnx_ir.Model) -> onnx.ModelProto:
    for weights in model.graph.initializers.values():
        if not weights.is_graph_input() and not weights.is_graph_output():
            weights.type = weights.shape = None  # A tensor has both, so it needs no declaration.
    return onnx_ir.serde.serialize_model(model)


def serialized(model: onnx_ir.Model, original: OnnxGraph) -> EditedModel:
    return EditedModel(as_proto(model).SerializeToString(), original.folder)


def self_contained(model: onnx_ir.Model) -> onnx.ModelProto:
    """With its external data inside. The tensors are read one by one, so none is held twice."""
    for weights in model.graph.initializers.values():
        if isinstance(stored := weights.const_value, onnx_ir.ExternalTensor):
            read = partial(_in_memory, stored)
            weights.const_value = onnx_ir.LazyTensor(read, stored.dtype, stored.shape)
    return as_proto(onnx_ir.external_data.load_to_model(model))  # That takes those of subgraphs.


def _in_memory(stored: onnx_ir.ExternalTensor) -> onnx_ir.TensorProtocol:
    return onnx_ir.Tensor(array_of(stored), stored.dtype)


def declare(value: onnx_ir.Value, like: Array) -> None:
    value.type = onnx_ir.TensorType(onnx_ir.DataType.from_numpy(like.dtype))
    value.shape = onnx_ir.Shape(like.shape)


def forget_shapes(model: onnx_ir.Model) -> None:
    """Of the inner tensors, for an edit after which they may be wrong."""
    for value in (y for node in model.graph for y in node.outputs if not y.is_graph_output()):
        value.type = value.shape = None


def lift_branch(choice: onnx_ir.Node, branch: onnx_ir.Graph, prefix: str) -> list[onnx_ir.Value]:
    """Gives its results. Its nodes and weights move before the If, and get a `prefix`."""
    outer, nodes, results = choice.graph, list(branch), list(branch.outputs)
    assert outer
    branch.outputs.clear()
    branch.remove(nodes)
    weights = [branch.initializers.pop(name) for name in list(branch.initializers)]
    for value in (*weights, *(y for node in nodes for y in node.outputs if y.name)):
        value.name = f"{prefix}{value.name}"  # The other branch may have the same names.
    for value in weights:
        outer.register_initializer(value)
    outer.insert_before(choice, nodes)
    return results


def exposing(graph: OnnxGraph, tensors: Iterable[str]) -> EditedModel:
    """The model with more outputs."""
    model, values = cloned(graph)
    model.graph.outputs.extend(values[x] for x in dict.fromkeys(tensors) if x not in graph.outputs)
    return serialized(model, graph)


def measuring(graph: OnnxGraph, tensors: Iterable[str]) -> EditedModel:
    """The model with outputs for the shapes of these tensors, in this order, and no others."""
    model, values = cloned(graph)
    model.graph.outputs.clear()
    for name in tensors:
        shape = onnx_ir.Value(name=f"{OURS}shape/{name}")
        model.graph.append(onnx_ir.node("Shape", [values[name]], outputs=[shape]))
        model.graph.outputs.append(shape)
    return serialized(model, graph)


def cut(
    graph: OnnxGraph, nodes: Sequence[OnnxNode], outputs: Iterable[str], arrays: Mapping[str, Array]
) -> tuple[onnx_ir.Model, Feed]:
    """A model of these nodes alone, and its inputs.

    `arrays` has what the nodes read from others. An output that it has too gets that shape.
    """
    whole, made = graph.model, {name for node in nodes for name in node.outputs}
    reads = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
    view = onnx_ir.GraphView(
        [graph.values[name] for name in reads],
        [graph.values[name] for name in outputs],
        nodes=[node.definition for node in nodes],
        opset_imports=whole.opset_imports,
        name="layer",
    )
    model = onnx_ir.Model(
        view.clone(), ir_version=max(whole.ir_version, 4), functions=[*whole.functions.values()]
    )
    forget_shapes(model)
    feed: Feed = {}
    for name, x in zip(reads, list(model.graph.inputs), strict=True):
        if name in graph.from_shapes:
            x.const_value = onnx_ir.tensor(arrays[name], name=name)
        if x.const_value is None:
            declare(x, feed.setdefault(name, arrays[name]))
            continue
        model.graph.register_initializer(x)
        # From IR version 4 on, weights that are also an input are not constant. They stay so.
        if whole.ir_version < 4 or not graph.values[name].is_graph_input():
            model.graph.inputs.remove(x)
    for y in (y for y in model.graph.outputs if y.name in arrays):
        declare(y, arrays[str(y.name)])
    return model, feed


def tidied(model: onnx_ir.Model, folder: Path | None) -> OnnxGraph:
    """After an edit: in order, and without the nodes and weights that no output needs."""
    graph = model.graph
    graph.sort()
    nodes = OnnxGraph(model, folder).nodes
    unused = set(nodes).difference(needed_for((str(y.name) for y in graph.outputs), nodes))
    graph.remove([node.definition for node in unused], safe=True)
    for name, x in list(graph.initializers.items()):
        if not (x.uses() or x.is_graph_input() or x.is_graph_output()):
            del graph.initializers[name]
    return OnnxGraph(model, folder)


def appended(path: Path, array: Array) -> onnx_ir.ExternalTensor:
    """The array as external data, at the end of a file."""
    with path.open("ab") as file:
        offset, length = file.tell(), file.write(np.ascontiguousarray(array).data)
    return onnx_ir.ExternalTensor(
        path.name, offset, length, onnx_ir.DataType.from_numpy(array.dtype),
        shape=onnx_ir.Shape(array.shape), name="", base_dir=path.parent,
    )  # fmt: skip


def with_constants(
    graph: OnnxGraph, constants: Iterable[tuple[str, Array]], file_name: str
) -> OnnxGraph:
    """With other values for some float32 weights, which go to a file in the graph's folder."""
    assert graph.folder
    model, values = cloned(graph)
    (path := graph.folder / file_name).unlink(missing_ok=True)
    for name, array in constants:
        values[name].const_value = appended(path, np.asarray(array, "<f4"))
    return OnnxGraph(model, graph.folder)


def simplified(model: Path | EditedModel, dims: Mapping[str, int], folder: Path) -> OnnxGraph:
    """The model as a provider gets it: with its sizes fixed, and its constants folded.

    Its weights are written to `folder`, so that no message comes near protobuf's 2 GB.
    """
    folder.mkdir(exist_ok=True)
    source, config = source_and_config(model)
    config |= {
        "session.optimized_model_external_initializers_file_name": "simplified.data",
        "session.disable_prepacking": "1",
    }
    path, settings = folder / "simplified.onnx", settings_for(dims, config)
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = str(path)
    try:
        ort.InferenceSession(source, settings, ["CPUExecutionProvider"])
    except ORT_ERRORS as error:
        name = f"'{model}'" if isinstance(model, Path) else "the model"
        raise InputError(f"ONNX Runtime cannot open {name}: {error}") from None
    return OnnxGraph.load(path)
