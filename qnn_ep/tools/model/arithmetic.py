"""How much arithmetic a node does: multiply-adds for products, and elements for the rest."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from qnn_ep.ir.source import SourceNode
from qnn_ep.ir.tensor import Shape

QUANTIZATION = ("QuantizeLinear", "DequantizeLinear")
MOVEMENT = frozenset({
    "Cast", "Concat", "Constant", "ConstantOfShape", "DepthToSpace", "Dropout", "Expand", "Flatten",
    "Gather", "Identity", "Pad", "Reshape", "Shape", "Size", "Slice", "SpaceToDepth", "Split",
    "Squeeze", "Tile", "Transpose", "Unsqueeze", *QUANTIZATION,
})  # fmt: skip
# The position of the weights among the inputs.
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "DeformConv": 1, "FusedConv": 1, "QLinearConv": 3}
_MATRIX_PRODUCTS = ("Gemm", "QGemm", "FusedGemm")
_RECURRENT = ("GRU", "LSTM", "RNN")


def naming_rank(op: str) -> int:
    """A layer of several nodes is named after the one whose op has the highest rank."""
    if op in _CONVOLUTIONS or op in _MATRIX_PRODUCTS or op == "ConvTranspose" or "MatMul" in op:
        return 3
    return 0 if op in (*QUANTIZATION, "Constant") else 1 if op in MOVEMENT else 2


def arithmetic(node: SourceNode, shape_of: Callable[[str], Shape]) -> int:
    if node.op in MOVEMENT:
        return 0
    inputs = [shape_of(name) if name else () for name in node.inputs]
    outputs = [shape_of(name) for name in node.outputs if name]
    result = outputs[0] if outputs else ()
    if node.op in _CONVOLUTIONS:
        return prod(result) * prod(inputs[_CONVOLUTIONS[node.op]][1:])
    if node.op == "ConvTranspose":
        return prod(inputs[0]) * prod(inputs[1][1:])
    if node.op in _MATRIX_PRODUCTS:
        return prod(inputs[0]) * prod(result[-1:])
    if "MatMul" in node.op:
        return prod(result) * prod(inputs[0][-1:])
    if node.op in _RECURRENT:
        return prod(inputs[0][:2]) * (prod(inputs[1]) + prod(inputs[2]))
    if node.op == "Einsum":
        terms = str(node.attributes.get("equation", "")).replace(" ", "").split("->")[0].split(",")
        return max(_einsum_steps(terms, inputs), prod(result))
    if node.op.endswith("Attention") and len(inputs[0]) >= 3:
        keys = inputs[1] if len(inputs) > 1 and len(inputs[1]) >= 3 else inputs[0]
        return 2 * prod(result) * keys[-2]
    return max(map(prod, (*inputs, *outputs)), default=0)


def _einsum_steps(terms: list[str], shapes: list[Shape]) -> int:
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=False):
        head, _, tail = term.partition("...")
        sizes |= zip(head, shape, strict=False)
        sizes |= zip(tail[::-1], shape[::-1], strict=False)
        sizes["..."] = max(sizes.get("...", 1), prod(shape[len(head) : len(shape) - len(tail)]))
    return prod(sizes.values())
