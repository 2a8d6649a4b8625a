"""QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qnn_ep.compiler.quantize.raw import dequantize_as
from qnn_ep.compiler.toolkit import Const, Emitter, Op, Tensor, builder, require
from qnn_ep.errors import Unsupported
from qnn_ep.ir import constants
from qnn_ep.ir.encodings import INT8, INT16, UINT8, UINT16, Grid
from qnn_ep.ir.source import DTYPES, FUSED
from qnn_ep.ir.tensor import FLOAT32, Array, Blocks, DType, Encoding

_ACTIVATION_TYPES = (UINT8, INT8, UINT16, INT16)
_QUANTIZE_LIMITS = "constant scales; 8 or 16 bits; on HTP, per axis or block only in 8 bits"
_DEQUANTIZE_LIMITS = "constant scales; below 8 bits only constants, and on HTP int32 too"


class _Parameters:
    """Scales and zero points: for a whole tensor, for each index of an axis, or for blocks."""

    def __init__(
        self, b: Emitter, x: Tensor, scale: Array, zero: Array | None, axis: int, block_size: int
    ) -> None:
        self.scale = scale.astype(np.float32, copy=False)
        self.zero = np.zeros(scale.shape, INT8) if zero is None else zero
        require(self.zero.size in (1, scale.size), "the scales and zero points do not pair up")
        require(np.isfinite(self.scale).all(), "a scale is not finite")
        self._shape, self._block_size = x.shape, block_size
        self.axis = None if scale.size == 1 else b.axis(x, axis)
        if self.axis is not None:
            size = x.shape[self.axis]
            expected: tuple[int, ...] = (size,)
            if block_size:
                blocks = -(-size // block_size)
                expected = (*x.shape[: self.axis], blocks, *x.shape[self.axis + 1 :])
            require(scale.shape == expected, f"the scales should have the shape {list(expected)}")

    def encoding(self) -> Encoding | None:
        """None where QNN has no form for them."""
        if (self.scale <= 0).any() or (self._block_size and self.axis is not None):
            return None
        zero_points = np.broadcast_to(self.zero.ravel(), self.scale.size)
        return Encoding(tuple(self.scale.ravel().tolist()), tuple(zero_points.tolist()), self.axis)

    def spread(self, values: Array) -> Array:
        """Scales or zero points as float32, shaped to broadcast against the tensor."""
        values = values.astype(np.float32)
        if self.axis is None or values.size == 1:
            return values.reshape(())
        if not self._block_size:
            return values.reshape(-1, *[1] * (len(self._shape) - 1 - self.axis))
        return values.take(np.arange(self._shape[self.axis]) // self._block_size, self.axis)

    def blocks(self, x: Tensor) -> Blocks | None:
        if x.rank != 2 or self.axis is None or not self._block_size:
            return None
        zero = self.zero.reshape(self.scale.shape if self.zero.size > 1 else ())
        zeros = np.broadcast_to(zero, self.scale.shape)
        return Blocks(x, self.scale, zeros, self.axis, self._block_size)

    def grid(self, dtype: DType) -> Grid | None:
        if self.axis is not None or self.scale.item() <= 0:
            return None
        return Grid(dtype, self.scale.item(), int(self.zero.item()))


@builder("QuantizeLinear", limits=_QUANTIZE_LIMITS)
@builder("QuantizeLinear", domain="com.microsoft", limits=_QUANTIZE_LIMITS)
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
    dtype = DTYPES.get(output_dtype or 2) if zero_point is None else zero_point.dtype
    if dtype is None or dtype not in _ACTIVATION_TYPES:
        raise Unsupported("QNN quantizes only to integers of 8 or 16 bits")
    require(x.is_float, "only floats are quantized")
    given = _Parameters(b, x, scale, zero_point, axis, block_size)
    if x.is_constant:
        limits = np.iinfo(dtype)
        scales, zeros = given.spread(given.scale), given.spread(given.zero)
        return constants.deferred(
            x.shape,
            dtype,
            lambda: (np.rint(x.value / scales) + zeros).clip(limits.min, limits.max),
            x,
        )
    x = b.cast(x, FLOAT32)
    grid = given.grid(dtype)
    if grid is None:
        wide = dtype.itemsize == 2 and b.target.is_htp
        require(not wide, "half precision cannot quantize to 16 bits with several scales")
        steps = b.emit(Op.ElementWiseMultiply, x, b.constant(1 / given.spread(given.scale)))
        grid = Grid(dtype, 1.0, int(given.zero.min()))
        offsets = given.spread(given.zero) - grid.zero_point
        x = b.emit(Op.ElementWiseAdd, steps, b.constant(offsets)) if offsets.any() else steps
    return b.emit_into(Op.Quantize, [x], [grid.tensor(x.shape)])[0]


@builder("DequantizeLinear", quantized=True, limits=_DEQUANTIZE_LIMITS)
@builder("DequantizeLinear", domain="com.microsoft", quantized=True, limits=_DEQUANTIZE_LIMITS)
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
    dtype = DTYPES.get(output_dtype) if output_dtype else scale.dtype
    if dtype is None:
        raise Unsupported("QNN has no counterpart of the output type")
    given = _Parameters(b, x, scale, zero_point, axis, block_size)
    if x.is_constant:
        return _dequantized_constant(x, given, dtype)
    if x.dtype not in _ACTIVATION_TYPES:
        require(not b.target.is_htp, f"half precision cannot hold the steps of an {x.dtype}")
        steps, zero = b.cast(x, FLOAT32), 0
    elif grid := given.grid(x.dtype):
        return b.cast(dequantize_as(b, x, grid), dtype)
    else:
        narrow = x.dtype.itemsize == 1 or not b.target.is_htp
        require(narrow, "half precision cannot dequantize 16 bits with several scales")
        zero = int(given.zero.min())
        steps = dequantize_as(b, x, Grid(x.dtype, 1.0, zero))
    if (offsets := given.spread(given.zero) - zero).any():
        steps = b.emit(Op.ElementWiseSubtract, steps, b.constant(offsets))
    y = b.emit(Op.ElementWiseMultiply, steps, b.constant(given.spread(given.scale)))
    return b.cast(y, dtype)


def _dequantized_constant(x: Tensor, given: _Parameters, dtype: DType) -> Tensor:
    def compute() -> Array:
        values = x.value.astype(np.float32)
        values -= given.spread(given.zero)
        values *= given.spread(given.scale)
        return values

    encoding = given.encoding()
    quantized = replace(x, encoding=encoding) if encoding else None
    real = constants.deferred(x.shape, dtype, compute, x)
    return replace(real, quantized=quantized, blocks=given.blocks(x))


@builder("DynamicQuantizeLinear", limits="only in the layers that dynamic quantization writes")
def dynamic_quantize(b: Emitter, x: Tensor) -> Tensor:
    raise Unsupported(
        "QNN has no scales that change at run time, and its outputs do not only feed "
        "MatMulInteger or ConvInteger layers with constant weights"
    )


@builder("Unwrap", domain=FUSED, quantized=True)
def unwrap(b: Emitter, x: Tensor, like: Tensor, *, encoding: Encoding | None = None) -> Tensor:
    """The real values that the integers of `x` stand for in `encoding`, or in that of `like`."""
    return dequantize(b, x, *_as_inputs(encoding or like.encoding, like.dtype))


@builder("Wrap", domain=FUSED, quantized=True)
def wrap(b: Emitter, x: Tensor, like: Tensor, *, encoding: Encoding | None = None) -> Tensor:
    """The inverse of Unwrap."""
    return quantize(b, x, *_as_inputs(encoding or like.encoding, like.dtype))


def _as_inputs(encoding: Encoding | None, dtype: DType) -> tuple[Array, Array]:
    if encoding is None:
        raise Unsupported("the input is not quantized")
    return np.array(encoding.scales, np.float32), np.array(encoding.zero_points, dtype)
