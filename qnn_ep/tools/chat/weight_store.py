"""Keeps rounded weights in a file, so that memory does not grow with a model's depth."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir
from onnx_ir import ExternalTensor

from qnn_ep.ir.tensor import Array
from qnn_ep.tools.chat.gptq import BLOCK, Matrix
from qnn_ep.tools.model.editing import appended, tidied
from qnn_ep.tools.model.graph import OnnxGraph, array_of


class Stored(NamedTuple):
    steps: ExternalTensor
    scales: ExternalTensor


class WeightStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def keep(self, array: Array) -> ExternalTensor:
        return appended(self.folder / "weights", array)

    def adopted(self, model: onnx_ir.Model) -> OnnxGraph:
        """Tidied, and with all the external weights that it still reads in this store."""
        tidied(model, self.folder)
        for x in model.graph.initializers.values():
            if isinstance(kept := x.const_value, ExternalTensor) and kept.base_dir != self.folder:
                x.const_value = self.keep(array_of(kept))
        return OnnxGraph(model, self.folder)

    def packed(self, matrix: Matrix) -> Stored:
        """As MatMulNBits takes 4 bits: [outputs, blocks, bytes], with 8 added."""
        blocks = (matrix.steps.T + 8).astype(np.uint8).reshape(-1, len(matrix.scales), BLOCK)
        return Stored(
            self.keep(blocks[..., ::2] | blocks[..., 1::2] << 4), self.keep(matrix.scales.T)
        )


def matrix_of(graph: OnnxGraph, name: str) -> Array | None:
    """Float32 weights with two axes, which may be stored transposed. They are mapped, not read."""
    if (node := graph.producers.get(name)) and node.op == "Transpose":
        stored = matrix_of(graph, node.reads[0])
        return None if stored is None else stored.transpose(node.attributes.get("perm"))
    tensor = graph.initializers.get(name)
    if tensor is None or tensor.dtype != onnx_ir.DataType.FLOAT or len(tensor.shape) != 2:
        return None
    if isinstance(tensor, ExternalTensor):
        return np.memmap(tensor.path, "<f4", "r", tensor.offset or 0, tensor.shape.numpy())
    return tensor.numpy()
