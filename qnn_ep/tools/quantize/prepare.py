"""Brings a float model into the form that is quantized."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter
from onnx.external_data_helper import load_external_data_for_model

from qnn_ep.errors import InputError
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.measure.subject import Feed
from qnn_ep.tools.model.editing import simplified
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode

_OPSET = 21  # The first whose QuantizeLinear has 4 and 16 bits.
_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "QGemm", "Integer", "NBits", "Bnb4")


def require_float32(model: onnx.ModelProto, path: Path) -> None:
    for node in model.graph.node:
        if node.op_type == "EPContext":
            raise InputError(f"'{path}' is compiled; give the float model that it was made from")
        if any(word in node.op_type for word in _QUANTIZED):
            raise InputError(
                f"'{path}' is already quantized: it has a {node.op_type}. Give the float model"
            )
    if any(x.data_type == onnx.TensorProto.FLOAT16 for x in model.graph.initializer):
        raise InputError(f"'{path}' has float16 weights; export it in float32")


def prepared(path: Path, scratch: Path) -> OnnxGraph:
    """With constants folded, norms and Gelu fused, and a constant of its own for each reader."""
    model = simplified(path, {}, _folder(scratch, "folded")).model
    weights = {x.name for x in model.graph.initializer}
    inputs = [x for x in model.graph.input if x.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    if (opset := next(x.version for x in model.opset_import if not x.domain)) < _OPSET:
        try:
            model = version_converter.convert_version(model, _OPSET)
        except RuntimeError as error:
            raise InputError(
                f"cannot convert '{path}' from opset {opset} to {_OPSET}: {error}"
            ) from None
    model.ir_version = max(model.ir_version, 10)
    converted = scratch / "folded" / "converted.onnx"
    converted.write_bytes(model.SerializeToString())
    # ONNX Runtime fuses into operators only if the opset has them.
    graph = simplified(converted, {}, _folder(scratch, "fused"))
    _name_nodes(graph.model)
    _unshare_constants(graph)
    return OnnxGraph(graph.model, scratch / "fused")


def _folder(scratch: Path, name: str) -> Path:
    (scratch / name).mkdir()
    return scratch / name


def _name_nodes(model: onnx.ModelProto) -> None:
    """ONNX Runtime's quantizer tells nodes apart by their names."""
    uses = Counter(node.name for node in model.graph.node)
    for number, node in enumerate(model.graph.node):
        if not node.name or uses[node.name] > 1:
            node.name = f"{node.name or node.op_type}#{number}"


def _unshare_constants(graph: OnnxGraph) -> None:
    """Each reader may need its own precision."""
    for name, tensor in graph.initializers.items():
        places = [
            (node.proto, place)
            for node in dict.fromkeys(graph.readers[name])
            for place, read in enumerate(node.proto.input)
            if read == name and tensor.data_type == onnx.TensorProto.FLOAT
        ]
        for number, (node, place) in enumerate(places[1:]):
            copy = graph.model.graph.initializer.add()
            copy.CopyFrom(tensor)
            node.input[place] = copy.name = f"{name}#{number}"


def loaded(graph: OnnxGraph, constants: Iterable[tuple[str, Array]] = ()) -> onnx.ModelProto:
    """A copy that holds its weights, with other values for some."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    by_name = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, array in constants:
        by_name[name].CopyFrom(numpy_helper.from_array(array.astype(np.float32), name))
    load_external_data_for_model(model, graph.folder)
    return model


def with_constants(
    graph: OnnxGraph, constants: Iterable[tuple[str, Array]], scratch: Path, name: str
) -> OnnxGraph:
    path = _folder(scratch, name) / "model.onnx"
    onnx.save(loaded(graph, constants), path, save_as_external_data=True, location="weights")
    return OnnxGraph(onnx.load(path, load_external_data=False), path.parent)


def runs(graph: OnnxGraph, tensors: Sequence[str], feeds: Iterable[Feed]) -> Iterator[Feed]:
    """For each sample: its inputs, the outputs and these tensors, from the CPU provider."""
    session = graph.on_cpu(graph.exposing(name for name in tensors if name in graph.producers))
    names = [each.name for each in session.get_outputs()]
    for feed in feeds:
        try:
            results = zip(names, session.run(None, feed), strict=True)
        except ORT_ERRORS as error:
            raise InputError(f"the model does not run on a sample: {error}") from None
        yield feed | {name: y for name, y in results if isinstance(y, np.ndarray)}


def attributes(node: OnnxNode) -> Mapping[str, int]:
    return {each.name: helper.get_attribute_value(each) for each in node.proto.attribute}
