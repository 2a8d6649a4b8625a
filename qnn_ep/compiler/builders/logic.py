"""Comparisons, boolean logic, selection and casts."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.builders.elementwise import one_to_one
from qnn_ep.compiler.emitter import broadcast_shape
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.ir.source import DTYPES
from qnn_ep.ir.tensor import BOOL, HALF_MAX, DType

ONE_TO_ONE = {
    "And": Op.ElementWiseAnd,
    "Greater": Op.ElementWiseGreater,
    "GreaterOrEqual": Op.ElementWiseGreaterEqual,
    "Less": Op.ElementWiseLess,
    "LessOrEqual": Op.ElementWiseLessEqual,
    "Not": Op.ElementWiseNot,
    "Or": Op.ElementWiseOr,
    "Xor": Op.ElementWiseXor,
}
_TYPES = "no strings, bfloat16, 8-bit floats or types of less than a byte"

for _name, _op in ONE_TO_ONE.items():
    builder(_name)(one_to_one(_op))


def numpy_type(code: int) -> DType:
    require(code in DTYPES, f"QNN has no counterpart of ONNX type {code}")
    return DTYPES[code]


@builder("Equal")
def equal(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    if b.target.is_htp and x.is_float and x.is_constant and y.is_constant:
        # A mask that was brought into half-precision range must still equal its fill value.
        x, y = (_masks_as_infinity(b, operand) for operand in (x, y))
    return Calc(b).equal(x, y)


def _masks_as_infinity(b: Emitter, x: Tensor) -> Tensor:
    value = x.value.astype(np.float64)
    is_mask = (np.abs(value) >= 1e8) | np.isin(np.abs(value) / HALF_MAX, (1, 2, 3, 4))
    return b.constant(np.where(is_mask, np.copysign(np.inf, value), value))


@builder("Where")
def where(b: Emitter, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if condition.is_constant and condition.value.all() == condition.value.any():
        return b.broadcast_to(x if condition.value.all() else y, broadcast_shape(condition, x, y))
    return Calc(b).where(condition, x, y)


@builder(
    "IsNaN", limits="on HTP only of float16, or of what is dequantized or the result of a Softmax"
)
def is_nan(b: Emitter, x: Tensor) -> Tensor:
    return b.emit(Op.IsNan, x)


@builder("IsInf", limits="on HTP only of float16")
def is_inf(b: Emitter, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if not (detect_negative or detect_positive):
        return b.full(x.shape, False, BOOL)
    return b.emit(Op.IsInf, x, detect_negative=detect_negative, detect_positive=detect_positive)


@builder("Cast", since=6, limits=_TYPES)
def cast(b: Emitter, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return b.cast(x, numpy_type(to))


@builder("CastLike", limits=_TYPES)
def cast_like(
    b: Emitter, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return b.cast(x, like.dtype)


@builder("BitCast", limits="between integers of 8 or 16 bits")
def bit_cast(b: Emitter, x: Tensor, *, to: int) -> Tensor:
    dtype = numpy_type(to)
    require(dtype.itemsize == x.dtype.itemsize, "the types differ in size")
    if x.is_constant:
        return b.constant(np.array(x.value).view(dtype))
    narrow = x.dtype.kind != "f" and dtype.kind in "iu" and dtype.itemsize < 4
    require(narrow or dtype == x.dtype, f"QNN does not keep the bits of {x.dtype} as {dtype}")
    return b.cast(x, dtype)


@builder("Binarizer", domain="ai.onnx.ml")
def binarizer(b: Emitter, x: Tensor, *, threshold: float = 0.0) -> Tensor:
    require(x.is_float, "only float input is supported")
    return b.cast(Calc(b).greater(x, threshold), x.dtype)
