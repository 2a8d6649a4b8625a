"""QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qnn_ep.lowering import Const, Emitter, Op, Tensor, builder, require
from qnn_ep.qnn import constants
from qnn_ep.qnn.tensor import Encoding
from qnn_ep.source import DTYPES


def _encoding(b: Emitter, x: Tensor, scale: Const, zero: Const | None, axis: int) -> Encoding:
    zeros = np.zeros(scale.size, int) if zero is None else zero
    per_axis = b.axis(x, axis) if scale.size > 1 else None
    return Encoding(tuple(scale.ravel().tolist()), tuple(zeros.ravel().tolist()), per_axis)


@builder("QuantizeLinear")
@builder("QuantizeLinear", domain="com.microsoft")
def quantize(
    b: Emitter,
    x: Tensor,
    scale: Const,
    zero_point: Const | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    require(scale.size == 1 and not block_size, "activations must be quantized per tensor")
    dtype = DTYPES.get(output_dtype or 2) if zero_point is None else zero_point.dtype
    require(dtype, "QNN has no counterpart of the output type")
    assert dtype
    y = Tensor(x.shape, dtype, _encoding(b, x, scale, zero_point, axis))
    return b.emit_into(Op.Quantize, [x], [y])[0]


@builder("DequantizeLinear", quantized=True)
@builder("DequantizeLinear", domain="com.microsoft", quantized=True)
def dequantize(
    b: Emitter,
    x: Tensor,
    scale: Const,
    zero_point: Const | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    require(not block_size, "block quantization is not supported")
    encoding = _encoding(b, x, scale, zero_point, axis)
    if x.is_constant:
        real = constants.deferred(x.shape, scale.dtype, lambda: encoding.dequantize(x.value))
        return replace(real, quantized=replace(x, encoding=encoding))
    require(x.encoding == encoding, "the input was quantized with another scale or zero point")
    return b.emit(Op.Dequantize, x, dtype=scale.dtype)
