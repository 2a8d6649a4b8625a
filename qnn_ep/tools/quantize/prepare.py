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
from qnn_ep.tools.model.graph import OnnxGraph, array_of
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
    model.ir_version = max(model.ir_version, 10)  # Under 4, all weights would have to be inputs.
    if (opset := folded.opset_imports[""]) < _OPSET:
        try:
            model = version_converter.convert_version(model, _OPSET)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise InputError(
                f"cannot convert '{path}' from opset {opset} to {_OPSET}: {error}"
            ) from None
    converted = scratch / "folded" / "converted.onnx"
    converted.write_bytes(model.SerializeToString())
    # ONNX Runtime fuses into operators only if the opset has them.
    return tidied(simplified(converted, {}, scratch / "fused"))


def tidied(graph: OnnxGraph) -> OnnxGraph:
    """Changes the model, so that each node has a name, and constants of its own."""
    _split_residuals(graph.model.graph)
    _name_nodes(graph.model.graph)
    _unshare_constants(graph.model.graph)
    return OnnxGraph(graph.model, graph.folder)


def _split_residuals(graph: onnx_ir.Graph) -> None:
    """ONNX Runtime fuses any sum into a Gemm, but its quantizer needs a bias of one axis."""
    for node in [x for x in graph if x.op_type == "Gemm" and len(x.inputs) == 3]:
        addend, (total,) = node.inputs[2], node.outputs
        bias = addend.const_value if addend and addend.is_initializer() else None
        if bias is not None and len(bias.shape) == 1:
            continue
        if addend and bias is not None and bias.shape[-1:] == (bias.size,):
            flat = onnx_ir.tensor(array_of(bias).reshape(-1))
            name = f"{addend.name}#{len(graph.initializers)}"
            graph.register_initializer(row := onnx_ir.Value(name=name, const_value=flat))
            node.replace_input_with(2, row)
        elif addend and node.attributes.get_float("beta", 1) == 1:
            result = onnx_ir.Value(name=total.name, type=total.type, shape=total.shape)
            total.replace_all_uses_with(result, replace_graph_outputs=True)
            total.name = f"{total.name}/product"
            node.resize_inputs(2)
            graph.insert_after(node, onnx_ir.node("Add", [total, addend], outputs=[result]))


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
        keeps = len(uses) == len(shared.uses())  # Or else a subgraph keeps the original.
        is_float = shared.dtype == onnx_ir.DataType.FLOAT
        for number, (node, place) in enumerate(uses[keeps:] if is_float else ()):
            copy_name = f"{name}#{number}#{len(graph.initializers)}"
            copy = onnx_ir.Value(name=copy_name, const_value=shared.const_value)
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
