"""Operators whose weights are packed in blocks of a few bits. The weights are expanded once."""

from __future__ import annotations

from math import prod

import numpy as np

from qnn_ep.compiler.builders.quantization import dequantize
from qnn_ep.compiler.toolkit import Const, Emitter, Tensor, builder, require
from qnn_ep.ir import constants
from qnn_ep.ir.encodings import UINT8
from qnn_ep.ir.tensor import Array, Shape


def _unpacked(packed: Array, bits: int, shape: Shape) -> Tensor:
    """Each row of `packed` holds a row of `shape`, low bits first, and may be padded."""
    require(bits in (2, 4, 8), "only 2, 4 and 8 bits are supported")
    rows, length = prod(shape[:-1]), shape[-1]
    fits = packed.size % rows == 0 and packed.size // rows * 8 >= length * bits
    require(fits, f"the packed values do not fill the shape {list(shape)}")

    def unpack() -> Array:
        fields = [(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
        return np.stack(fields, -1).reshape(rows, -1)[:, :length]

    return constants.deferred(shape, UINT8, unpack)


@builder("MatMulNBits", domain="com.microsoft", limits="constant weights of 2, 4 or 8 bits")
def matmul_nbits(
    b: Emitter,
    x: Tensor,
    weights: Const,
    scales: Const,
    zero_points: Const | None = None,
    g_idx: Const | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    require(not weight_prepacked, "the weights are packed for another provider")
    in_order = g_idx is None or np.array_equal(g_idx[:K], np.arange(K) // block_size)
    require(in_order, "blocks that g_idx reorders are not supported")
    blocks = N, -(-K // block_size)
    require(scales.size == prod(blocks), "there must be one scale for each block")
    if zero_points is None:
        zeros = np.full(blocks, 1 << (bits - 1), UINT8)
    elif zero_points.dtype == UINT8:
        zeros = _unpacked(zero_points, bits, blocks).value
    else:
        require(zero_points.size == scales.size, "there must be one zero point for each block")
        zeros = zero_points.reshape(blocks)
    steps = _unpacked(weights, bits, (N, K))
    w = dequantize(b, steps, scales.reshape(blocks), zeros, axis=1, block_size=block_size)
    y: Tensor = b.onnx.Gemm(b.reshape(x, (-1, K)), w, bias, transB=1)
    return b.reshape(y, (*x.shape[:-1], N))


@builder("GatherBlockQuantized", domain="com.microsoft", limits="a constant table")
def gather_block_quantized(
    b: Emitter,
    data: Tensor,
    indices: Tensor,
    scales: Const,
    zero_points: Const | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    require(data.is_constant, "the table must be a constant")
    axis = b.axis(data, quantize_axis)
    # A uint4 table arrives as uint8, so only the scales tell it from a packed one.
    could_be_packed = data.dtype == UINT8 and axis == data.rank - 1
    length = data.shape[axis] * 8 // bits
    if bits == 8 or (could_be_packed and scales.shape[axis] == -(-length // block_size)):
        told_apart = bits != 4 or scales.shape[axis] != -(-data.shape[axis] // block_size)
        require(told_apart or data.value.max() > 15, "the table may or may not be packed")
        if zero_points is None:
            zero_points = np.full(scales.shape, 1 << (bits - 1), UINT8)
        elif bits < 8:
            zero_points = _unpacked(zero_points, bits, scales.shape).value
        if bits < 8:
            data = _unpacked(data.value, bits, (*data.shape[:-1], length))
    table = dequantize(b, data, scales, zero_points, axis=axis, block_size=block_size)
    y: Tensor = b.onnx.Gather(table, indices, axis=gather_axis)
    return y
