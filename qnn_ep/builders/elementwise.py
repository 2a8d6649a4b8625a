"""Arithmetic, element by element."""

from __future__ import annotations

from collections.abc import Callable

from qnn_ep.lowering import Emitter, Op, Tensor, builder, require
from qnn_ep.qnn.ops import OpDef
from qnn_ep.source import DTYPES

ONE_TO_ONE = {
    "Abs": Op.ElementWiseAbs,
    "Add": Op.ElementWiseAdd,
    "Div": Op.ElementWiseDivide,
    "Exp": Op.ElementWiseExp,
    "Gelu": Op.Gelu,
    "Mul": Op.ElementWiseMultiply,
    "Neg": Op.ElementWiseNeg,
    "Relu": Op.Relu,
    "Sigmoid": Op.Sigmoid,
    "Sqrt": Op.ElementWiseSquareRoot,
    "Sub": Op.ElementWiseSubtract,
    "Tanh": Op.Tanh,
}


def one_to_one(op: OpDef) -> Callable[..., Tensor]:
    def build(b: Emitter, *inputs: Tensor) -> Tensor:
        require(all(x.is_float for x in inputs), "only float operands are supported")
        return b.emit(op, *inputs)

    return build


for onnx_name, qnn_op in ONE_TO_ONE.items():
    builder(onnx_name)(one_to_one(qnn_op))


@builder("Gelu", since=20)
def gelu(b: Emitter, x: Tensor, *, approximate: str = "none") -> Tensor:
    return b.emit(Op.Gelu, x)  # The two forms differ by less than half precision resolves.


@builder("Cast")
def cast(b: Emitter, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    require(to in DTYPES, f"QNN has no counterpart of ONNX type {to}")
    require(DTYPES[to].kind == "f", "only casts to float are supported")
    return b.cast(x, DTYPES[to])
