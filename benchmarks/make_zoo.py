"""Write the zoo's models into a folder, with seeded weights and no download.

A name ends in _a8w8 or _a16w8 for QDQ, and in _dynamic for symbolic axes.
Needs torch, transformers, onnxscript and onnxruntime.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
from onnxruntime.quantization.execution_providers import qnn
from torch import Tensor, nn
from zoo import DYNAMO, NAMES, OUTPUTS, SYMBOLIC, ZOO

Feed = dict[str, np.ndarray]


class Positional(nn.Module):
    """Takes tensors in order, and returns a head's outputs, or else the last hidden state."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: Tensor) -> Any:
        result = self.model(**dict(zip(self.names, tensors, strict=True)))
        if not isinstance(result, dict):
            return result
        return tuple(result[key] for key in OUTPUTS if key in result) or result["last_hidden_state"]


@torch.no_grad()
def initialise(model: nn.Module, inputs: Sequence[Tensor]) -> None:
    """Give norms and layer scales values that matter, and each layer an output of order 1."""
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 or (
            parameter.squeeze().ndim <= 1 and parameter.std(correction=0) < 1e-6
        )
        if is_scale and "bias" not in name:
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(
                0,
                0.2
                if parameter.ndim == 1 or "lstm" in name or "gru" in name or "in_proj" in name
                else 0.5,
            )

    def rescale(layer: nn.Module, args: Sequence[Tensor], output: Tensor) -> Tensor:
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.running_mean.normal_(0, 0.2)
            layer.running_var.uniform_(0.7, 1.4)
        elif (size := output.square().mean().sqrt()) > 0:
            weight = (
                layer.parametrizations.weight.original0
                if hasattr(layer, "parametrizations")
                else layer.weight
            )
            weight /= size
        return layer.forward(*args)

    kinds = nn.Linear, nn.modules.conv._ConvNd, nn.modules.batchnorm._BatchNorm
    hooks = [
        layer.register_forward_hook(rescale)
        for layer in model.modules()
        if isinstance(layer, kinds)
    ]
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "experts" in name:
            parameter /= 0.5 * parameter.shape[-1] ** 0.5
    model(*inputs)
    for hook in hooks:
        hook.remove()


def export(name: str, path: Path, axes: Sequence[int]) -> list[Feed]:
    build, draw = ZOO[name]
    feed = draw()
    model, inputs = Positional(build(), list(feed)).eval(), tuple(feed.values())
    initialise(model, inputs)
    options = (
        {"dynamo": True, "external_data": False, "verbose": False}
        if name in DYNAMO
        else {"dynamo": False, "opset_version": 17}
    )
    if axes:
        options["dynamic_axes"] = {key: {axis: f"axis{axis}" for axis in axes} for key in feed}
    with torch.no_grad():
        torch.onnx.export(model, inputs, path, input_names=list(feed), **options)
    used = [tensor.name for tensor in onnx.load(path).graph.input]
    return [
        {key: sample[key].numpy() for key in used} for sample in [feed, *(draw() for _ in range(8))]
    ]


def quantize_file(path: Path, feeds: Sequence[Feed], bits: int) -> None:
    """ONNX Runtime's recipe for QNN, after folding constants and softening masks of -3.4e38."""

    samples = iter(feeds)

    class Reader(CalibrationDataReader):
        def get_next(self) -> Feed | None:
            return next(samples, None)

    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = folded = f"{folder}/folded.onnx"
        ort.InferenceSession(
            path, options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
        )
        model = onnx.load(folded)
        for tensor in model.graph.initializer:
            if (value := onnx.numpy_helper.to_array(tensor)).dtype == np.float32 and (
                value < -1e30
            ).any():
                tensor.CopyFrom(
                    onnx.numpy_helper.from_array(np.maximum(value, np.float32(-50)), tensor.name)
                )
        onnx.save(model, folded)
        source = (
            f"{folder}/fused.onnx"
            if qnn.qnn_preprocess_model(folded, f"{folder}/fused.onnx")
            else folded
        )
        activations = QuantType.QUInt16 if bits == 16 else QuantType.QUInt8
        quantize(
            source,
            path,
            qnn.get_qnn_qdq_config(
                source, Reader(), activation_type=activations, weight_type=QuantType.QUInt8
            ),
        )


def make(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    path = folder / f"{name}.onnx"
    base, variant = (name, "") if name in ZOO else name.rsplit("_", 1)
    feed, *calibration = export(base, path, SYMBOLIC[base] if variant == "dynamic" else ())
    if variant.endswith("w8"):
        quantize_file(path, calibration, int(variant[1:-2]))
    np.savez(path.with_suffix(".inputs.npz"), **feed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="the models (default: all)")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"the zoo has no '{min(unknown)}'")
    torch.set_num_threads(1)
    torch.backends.mha.set_fastpath_enabled(False)  # That path cannot be exported.
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.names or NAMES:
        make(name, args.folder)
        print(name, flush=True)


if __name__ == "__main__":
    main()
