"""Keeps rounded weights in a file, so that memory does not grow with a model's depth."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir
from onnx_ir import ExternalTensor

from qnn_ep.ir.tensor import Array
from qnn_ep.tools.chat.gptq import BLOCK, Matrix
from qnn_ep.tools.model.editing import appended
from qnn_ep.tools.model.graph import OnnxGraph

_WIDE_BLOCK = 256  # MatMulNBits's largest. In 8 bits, all blocks of a channel have one scale.


class Stored(NamedTuple):
    """The operands and the attributes of a MatMulNBits."""

    steps: ExternalTensor
    scales: ExternalTensor
    attributes: dict[str, int]


class WeightStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def keep(self, array: Array) -> ExternalTensor:
        return appended(self.folder / "weights", array)

    def product(self, matrix: Matrix) -> Stored:
        (inputs, outputs), bits = matrix.steps.shape, matrix.bits
        block = BLOCK if bits == 4 else max(int(np.gcd(inputs, _WIDE_BLOCK)), 16)
        rows = np.zeros((outputs, -(-inputs // block) * block), np.uint8)
        rows[:, :inputs] = matrix.steps.T.view(np.uint8)
        rows += 1 << (bits - 1)
        rows = rows.reshape(outputs, -1, block)
        packed = rows[..., ::2] | rows[..., 1::2] << 4 if bits == 4 else rows
        scales = np.broadcast_to(matrix.scales.T, rows.shape[:2])
        # An accuracy level of 1 keeps the CPU provider from rounding the activations again.
        sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": block, "accuracy_level": 1}
        return Stored(self.keep(packed), self.keep(scales), sizes)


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
