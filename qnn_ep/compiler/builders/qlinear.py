"""The QOperator format. Each operator is lowered as DequantizeLinear, the float one, and
QuantizeLinear, which are then folded like any others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qnn_ep.compiler.builders.quantization import dequantize, quantize
from qnn_ep.compiler.toolkit import Const, Emitter, Tensor, builder, require
from qnn_ep.ir.tensor import Array

_LIMITS = "constant scales and zero points; activations per tensor"


def _operator(name: str, domain: str = "com.microsoft") -> Callable[[Any], Any]:
    return builder(name, domain=domain, quantized=True, limits=_LIMITS)


def _activation(b: Emitter, x: Tensor, scale: Array, zero: Array | None) -> Tensor:
    require(scale.size == 1, "an activation must have one scale")
    return _weights(b, x, scale, zero, 0)


def _weights(b: Emitter, w: Tensor, scale: Array, zero: Array | None, axis: int) -> Tensor:
    require(scale.size == 1 or scale.ndim == 1, "the scales must be a vector")
    if zero is not None and zero.size > scale.size:
        scale = np.broadcast_to(scale.ravel(), zero.shape)
    return dequantize(b, w, scale.astype(np.float32), zero, axis=axis)


def _result(b: Emitter, y: Tensor, scale: Array, zero: Array | None, like: Tensor) -> Tensor:
    require(scale.size == 1, "the output must have one scale")
    return quantize(b, y, scale, np.zeros((), like.dtype) if zero is None else zero)


def _channels_first(
    b: Emitter, x: Tensor, channels_last: int, compute: Callable[[Tensor], Tensor]
) -> Tensor:
    return b.moveaxis(compute(b.moveaxis(x, -1, 1)), 1, -1) if channels_last else compute(x)


@_operator("QLinearConv", "")
@_operator("QLinearConv")
def qlinear_conv(
    b: Emitter,
    x: Tensor,
    x_scale: Const,
    x_zero_point: Const,
    w: Tensor,
    w_scale: Const,
    w_zero_point: Const,
    y_scale: Const,
    y_zero_point: Const,
    bias: Tensor | None = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Tensor:
    real = _activation(b, x, x_scale, x_zero_point)
    kernel = _weights(b, w, w_scale, w_zero_point, 0)
    offsets = bias and _weights(b, bias, x_scale.ravel() * w_scale.ravel(), None, 0)
    y = _channels_first(b, real, channels_last, lambda t: b.onnx.Conv(t, kernel, offsets, **window))
    return _result(b, y, y_scale, y_zero_point, x)


@_operator("QLinearMatMul", "")
def qlinear_matmul(
    b: Emitter,
    x: Tensor,
    x_scale: Const,
    x_zero_point: Const,
    w: Tensor,
    w_scale: Const,
    w_zero_point: Const,
    y_scale: Const,
    y_zero_point: Const,
) -> Tensor:
    real = _activation(b, x, x_scale, x_zero_point)
    y = b.onnx.MatMul(real, _weights(b, w, w_scale, w_zero_point, -1))
    return _result(b, y, y_scale, y_zero_point, x)


@_operator("QGemm")
def qgemm(
    b: Emitter,
    x: Tensor,
    x_scale: Const,
    x_zero_point: Const,
    w: Tensor,
    w_scale: Const,
    w_zero_point: Const,
    c: Tensor | None = None,
    y_scale: Const | None = None,
    y_zero_point: Const | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    w_scale = w_scale.ravel() * np.float32(alpha)
    real = _activation(b, x, x_scale, x_zero_point)
    weights = _weights(b, w, w_scale, w_zero_point, 0 if transB else 1)
    if c is not None:
        if w_scale.size > 1:
            c = b.broadcast_to(c, (*c.shape[:-1], w_scale.size))
        c = _weights(b, c, x_scale.ravel() * w_scale, None, -1)
    y: Tensor = b.onnx.Gemm(real, weights, c, transA=transA, transB=transB)
    return y if y_scale is None else _result(b, y, y_scale, y_zero_point, x)


def _binary(op: str) -> Callable[..., Tensor]:
    def build(
        b: Emitter,
        x: Tensor,
        x_scale: Const,
        x_zero_point: Const | None = None,
        y: Tensor | None = None,
        y_scale: Const | None = None,
        y_zero_point: Const | None = None,
        z_scale: Const | None = None,
        z_zero_point: Const | None = None,
    ) -> Tensor:
        # The schema demands these three; only Python's order of defaults makes them optional.
        assert y is not None and y_scale is not None and z_scale is not None  # noqa: PT018
        left = _activation(b, x, x_scale, x_zero_point)
        right = _activation(b, y, y_scale, y_zero_point)
        return _result(b, getattr(b.onnx, op)(left, right), z_scale, z_zero_point, x)

    return build


def _unary(compute: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def build(
        b: Emitter,
        x: Tensor,
        x_scale: Const,
        x_zero_point: Const | None = None,
        y_scale: Const | None = None,
        y_zero_point: Const | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Tensor:
        assert y_scale is not None
        real = _activation(b, x, x_scale, x_zero_point)
        y = _channels_first(b, real, channels_last, lambda t: compute(b, t, **attributes))
        return _result(b, y, y_scale, y_zero_point, x)

    return build


def _same_as(op: str) -> Callable[..., Tensor]:
    return lambda b, x, **attributes: getattr(b.onnx, op)(x, **attributes)


def _softmax(b: Emitter, x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    if opset >= 13:
        return b.reshape(b.onnx.Softmax(x, axis=axis), x.shape)
    rows = b.reshape(x, (*x.shape[: b.axis(x, axis)], -1))
    return b.reshape(b.onnx.Softmax(rows, axis=-1), x.shape)


for _op in ("Add", "Mul"):
    _operator(f"QLinear{_op}")(_binary(_op))
for _op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid"):
    _operator(f"QLinear{_op}")(_unary(_same_as(_op)))
_operator("QLinearSoftmax")(_unary(_softmax))


def _from_triples(b: Emitter, operands: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor is followed by its scale and zero point."""
    triples = list(zip(operands[::3], operands[1::3], operands[2::3], strict=True))
    constant = all(scale.is_constant and zero.is_constant for _, scale, zero in triples)
    require(constant, "the scales and zero points must be constants")
    return [_activation(b, x, scale.value, zero.value) for x, scale, zero in triples]


@_operator("QLinearConcat")
def qlinear_concat(
    b: Emitter, y_scale: Const, y_zero_point: Const, *operands: Tensor, axis: int
) -> Tensor:
    y = b.concat(_from_triples(b, operands), axis)
    return _result(b, y, y_scale, y_zero_point, operands[0])


@_operator("QLinearWhere")
def qlinear_where(b: Emitter, condition: Tensor, *operands: Tensor) -> Tensor:
    *choices, scale, zero = operands
    require(scale.is_constant and zero.is_constant, "the output's scale must be a constant")
    y = b.onnx.Where(condition, *_from_triples(b, choices))
    return _result(b, y, scale.value, zero.value, choices[0])


@_operator("MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: Emitter,
    x: Tensor,
    w: Tensor,
    x_scale: Const,
    w_scale: Const,
    x_zero_point: Const | None = None,
    w_zero_point: Const | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    real = b.cast(_activation(b, x, x_scale, x_zero_point), x_scale.dtype)
    return dynamic_quantize_matmul(b, real, w, w_scale, w_zero_point, bias)


@builder(
    "DynamicQuantizeMatMul",
    domain="com.microsoft",
    quantized=True,
    limits="constant scales; the input is not rounded to 8 bits",
)
def dynamic_quantize_matmul(
    b: Emitter,
    x: Tensor,
    w: Tensor,
    w_scale: Const,
    w_zero_point: Const | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    weights = b.cast(_weights(b, w, w_scale, w_zero_point, -1), x.dtype)
    y: Tensor = b.onnx.MatMul(x, weights)
    return y if bias is None else b.onnx.Add(y, bias)
