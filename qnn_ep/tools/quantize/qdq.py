"""Has ONNX Runtime's quantizer write a plan as QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorData, TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from qnn_ep.ir.tensor import Array
from qnn_ep.tools.model.editing import forget_shapes, self_contained, with_constants
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.quantize.branches import sunk
from qnn_ep.tools.quantize.choice import FLOAT, Precisions
from qnn_ep.tools.quantize.network import NORMS, Activation, Layer, Network
from qnn_ep.tools.quantize.statistics import Channels, Range
from qnn_ep.tools.quantize.weights import rounded

_UNSIGNED = {8: QuantType.QUInt8, 16: QuantType.QUInt16}
_SIGNED = {4: QuantType.QInt4, 8: QuantType.QInt8, 16: QuantType.QInt16}
_MOST_INLINE_BYTES = 2**31 - 2**26  # Protobuf's limit, less room for the nodes.


@dataclass(eq=False)
class QdqWriter:
    graph: OnnxGraph
    network: Network
    ranges: Mapping[Activation, Mapping[int, Range]]
    inputs: Mapping[Layer, Channels]
    branches: Mapping[str, str]  # See `Hoisted`.

    def write(self, plan: Precisions, path: Path) -> list[Path]:
        """Returns the model's files. Weights past 2 GB go into one of their own."""
        overrides = dict(self._activation_overrides(plan))
        seen = {
            name: TensorData(lowest=np.float32(o["rmin"]), highest=np.float32(o["rmax"]))
            for name, (o,) in overrides.items()
        }
        graph = with_constants(self.graph, self._rounded_constants(plan, overrides), "rounded")
        # The quantizer needs only types, and its shape inference does not know every operator.
        forget_shapes(graph.model)
        for name in seen:
            graph.values[name].dtype = onnx_ir.DataType.FLOAT
        model = self_contained(graph.model)
        add_infer_metadata(model)
        layers = [layer for layer, precision in plan.items() if precision != FLOAT]
        nodes = [node for layer in layers for node in (layer.node, *layer.followers)]
        nodes += [node for each in self.ranges if each.names[0] in seen for node in each.moves]
        quantized = QDQQuantizer(
            model,
            per_channel=False,
            reduce_range=False,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt16,
            tensors_range=TensorsData(CalibrationMethod.MinMax, seen),
            nodes_to_quantize=[node.label for node in nodes] or [""],  # None would mean all.
            nodes_to_exclude=[],
            op_types_to_quantize=sorted({node.op for node in self.graph.nodes}),
            extra_options={"TensorQuantOverrides": overrides, "MinimumRealRange": 1e-4},
        )
        with _without_root_warnings():
            quantized.quantize_model()
        quantized.model.topological_sort()
        model = quantized.model.model
        model = sunk(model, self.branches) if self.branches else model
        if sum(len(x.raw_data) for x in model.graph.initializer) <= _MOST_INLINE_BYTES:
            path.write_bytes(model.SerializeToString())
            return [path]
        data = path.with_name(f"{path.name}.data")
        onnx.save(model, path, "protobuf", save_as_external_data=True, location=data.name)
        return [path, data]

    def _activation_overrides(self, plan: Precisions) -> Iterator[tuple[str, list[dict[str, Any]]]]:
        for activation, by_bits in self.ranges.items():

            def encoding(bits: int, by_bits: Mapping[int, Range] = by_bits) -> dict[str, Any]:
                low, high = map(np.float32, by_bits[bits])
                return {"quant_type": _UNSIGNED[bits], "rmin": low, "rmax": high}

            widths = [plan[layer].activations for layer in activation.layers]
            source = activation.source
            bits = (source and plan[source].activations) or max(filter(None, widths), default=None)
            if not bits:
                continue
            clamped = [node.reads[0] for node in source.followers] if source else []
            for name in (*clamped, *activation.names):
                readers = (layer for layer, read in activation.readers if read == name)
                others = {x.node.label for x in readers if plan[x].activations not in (bits, None)}
                other_bits = 8 if bits == 16 else 16
                converted = {"convert": encoding(other_bits) | {"recv_nodes": others}}
                yield name, [encoding(bits) | (converted if others else {})]

    def _rounded_constants(
        self, plan: Precisions, overrides: dict[str, list[dict[str, Any]]]
    ) -> Iterator[tuple[str, Array]]:
        """Adds their encodings to `overrides`."""
        for layer, (bits, weight_bits) in plan.items():
            for name in layer.constants if bits else ():
                is_gain = layer.node.op in NORMS and bits == 16  # HTP needs that symmetric.
                overrides[name] = [{"quant_type": _UNSIGNED[bits or 0], "symmetric": is_gain}]
            if layer.weights and weight_bits:
                result = rounded(self.graph, layer.weights, self.inputs.get(layer), weight_bits)
                zero = np.zeros((), np.int16 if weight_bits == 16 else np.int8)
                common = {"quant_type": _SIGNED[weight_bits], "zero_point": zero}
                common |= {} if result.axis is None else {"axis": result.axis}
                overrides[layer.weights.name] = [
                    common | {"scale": np.array(scale)} for scale in result.scales
                ]
                yield from result.constants.items()


@contextmanager
def _without_root_warnings() -> Iterator[None]:
    """The quantizer tells the root logger of each shape operand that it rightly skips."""
    root = logging.getLogger()
    root.addFilter(silence := logging.Filter("nothing"))
    try:
        yield
    finally:
        root.removeFilter(silence)
