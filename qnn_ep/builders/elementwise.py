"""Arithmetic, element by element."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from qnn_ep.lowering import Emitter, Op, Tensor, builder, require
from qnn_ep.qnn.ops import OpDef
from qnn_ep.source import DTYPES

ONE_TO_ONE = {
    "Abs": Op.ElementWiseAbs,
    "Add": Op.ElementWiseAdd,
    "And": Op.ElementWiseAnd,
    "Ceil": Op.ElementWiseCeil,
    "Cos": Op.ElementWiseCos,
    "Div": Op.ElementWiseDivide,
    "Equal": Op.ElementWiseEqual,
    "Exp": Op.ElementWiseExp,
    "Floor": Op.ElementWiseFloor,
    "Greater": Op.ElementWiseGreater,
    "GreaterOrEqual": Op.ElementWiseGreaterEqual,
    "Less": Op.ElementWiseLess,
    "LessOrEqual": Op.ElementWiseLessEqual,
    "Log": Op.ElementWiseLog,
    "Mul": Op.ElementWiseMultiply,
    "Neg": Op.ElementWiseNeg,
    "Not": Op.ElementWiseNot,
    "Or": Op.ElementWiseOr,
    "Relu": Op.Relu,
    "Round": Op.ElementWiseRound,
    "Sigmoid": Op.Sigmoid,
    "Sign": Op.ElementWiseSign,
    "Sin": Op.ElementWiseSin,
    "Sqrt": Op.ElementWiseSquareRoot,
    "Sub": Op.ElementWiseSubtract,
    "Tanh": Op.Tanh,
    "Where": Op.ElementWiseSelect,
    "Xor": Op.ElementWiseXor,
}


def one_to_one(op: OpDef) -> Callable[..., Tensor]:
    return lambda b, *inputs: b.emit(op, *inputs)


def variadic(op: OpDef) -> Callable[..., Tensor]:
    return lambda b, *inputs: reduce(lambda x, y: b.emit(op, x, y), inputs)


for onnx_name, qnn_op in ONE_TO_ONE.items():
    builder(onnx_name)(one_to_one(qnn_op))
builder("Sum")(variadic(Op.ElementWiseAdd))
builder("Max")(variadic(Op.ElementWiseMaximum))
builder("Min")(variadic(Op.ElementWiseMinimum))


@builder("Reciprocal")
def reciprocal(b: Emitter, x: Tensor) -> Tensor:
    return b.emit(Op.ElementWiseDivide, b.scalar(1, like=x), x)


@builder("Pow")
def power(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    return b.emit(Op.ElementWisePower, x, b.cast(y, x.dtype))


@builder("Clip", since=11)
def clip(b: Emitter, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = b.onnx.Max(x, low) if low else x
    return b.emit(Op.ElementWiseMinimum, x, high) if high else x


@builder("Erf")
def erf(b: Emitter, x: Tensor) -> Tensor:
    x = b.emit(Op.ReluMinMax, x, min_value=-4.0, max_value=4.0)
    cubic = b.onnx.Mul(b.onnx.Mul(x, x), b.scalar(0.10091, like=x))
    return b.emit(Op.Tanh, b.onnx.Mul(x, b.onnx.Add(cubic, b.scalar(1.12838, like=x))))


@builder("Gelu")
def gelu(b: Emitter, x: Tensor, *, approximate: str = "none") -> Tensor:
    return b.emit(Op.Gelu, x)


@builder("HardSwish")
def hard_swish(b: Emitter, x: Tensor) -> Tensor:
    return b.emit(Op.HardSwish, x)


@builder("LeakyRelu")
def leaky_relu(b: Emitter, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return b.emit(Op.Prelu, x, b.scalar(alpha, like=x))


@builder("Cast")
def cast(b: Emitter, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    require(to in DTYPES, f"QNN has no counterpart of ONNX type {to}")
    return b.cast(x, DTYPES[to])
