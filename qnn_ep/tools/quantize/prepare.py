"""Brings a float model into the form that is quantized."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import onnx_ir
from onnx import version_converter

from qnn_ep.errors import InputError
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.tools.measure.runners import Cpu
from qnn_ep.tools.model.editing import as_proto, exposing, simplified
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.inputs import Feed

_OPSET = 21  # The first whose QuantizeLinear has 4 and 16 bits.
_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "QGemm", "Integer", "NBits", "Bnb4")


def require_float32(graph: OnnxGraph, path: Path) -> None:
    for node in graph.nodes:
        if node.op == "EPContext":
            raise InputError(f"'{path}' is compiled; give the float model that it was made from")
        if any(word in node.op for word in _QUANTIZED):
            raise InputError(
                f"'{path}' is already quantized: it has a {node.op}. Give the float model"
            )
    if any(x.dtype == onnx_ir.DataType.FLOAT16 for x in graph.initializers.values()):
        raise InputError(f"'{path}' has float16 weights; export it in float32")


def prepared(path: Path, scratch: Path) -> OnnxGraph:
    """With constants folded, norms and Gelu fused, and a constant of its own for each reader."""
    folded = simplified(path, {}, scratch / "folded").model
    for weights in [x for x in folded.graph.inputs if x.is_initializer()]:
        folded.graph.inputs.remove(weights)
    model = as_proto(folded)
    if (opset := folded.opset_imports[""]) < _OPSET:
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
    graph = simplified(converted, {}, scratch / "fused")
    _name_nodes(graph.model.graph)
    _unshare_constants(graph.model.graph)
    return OnnxGraph(graph.model, graph.folder)


def _name_nodes(graph: onnx_ir.Graph) -> None:
    """ONNX Runtime's quantizer tells nodes apart by their names."""
    uses = Counter(node.name for node in graph)
    for number, node in enumerate(graph):
        if not node.name or uses[node.name] > 1:
            node.name = f"{node.name or node.op_type}#{number}"


def _unshare_constants(graph: onnx_ir.Graph) -> None:
    """Each reader may need its own precision."""
    for name, shared in list(graph.initializers.items()):
        uses = [use for use in shared.uses() if use.node.graph is graph]
        for number, (node, place) in enumerate(
            uses[1:] if shared.dtype == onnx_ir.DataType.FLOAT else ()
        ):
            copy = onnx_ir.Value(name=f"{name}#{number}", const_value=shared.const_value)
            graph.register_initializer(copy)
            node.replace_input_with(place, copy)


def runs(graph: OnnxGraph, tensors: Sequence[str], feeds: Iterable[Feed]) -> Iterator[Feed]:
    """For each sample: its inputs, the outputs and these tensors, from the CPU provider."""
    cpu = Cpu(exposing(graph, filter(graph.producers.__contains__, tensors)))
    for feed in feeds:
        try:
            yield feed | cpu.infer(feed)
        except ORT_ERRORS as error:
            raise InputError(f"the model does not run on a sample: {error}") from None
