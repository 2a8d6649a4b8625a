"""Operators whose weights are packed in blocks of a few bits.

Matrices are expanded here, and `optimize/low_bit.py` packs them again where the chip has a form.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

import numpy as np

from qnn_ep.compiler.builders.quantization import dequantize
from qnn_ep.compiler.toolkit import Const, Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.toolkit.positions import gather_at, non_negative
from qnn_ep.ir import constants
from qnn_ep.ir.encodings import UINT8, Grid
from qnn_ep.ir.tensor import FLOAT32, Array, Shape

_LARGE_TABLE = 1 << 18  # In bytes. Expanding a smaller one costs too little memory to matter.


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
        is_table = data.rank == 2 and axis == 1 and b.axis(data, gather_axis) == 0
        if is_table and _stays_packed(b, data, indices, length, block_size):
            return _looked_up(b, data, indices, scales, zero_points, bits)
        if bits < 8:
            data = _unpacked(data.value, bits, (*data.shape[:-1], length))
    table = dequantize(b, data, scales, zero_points, axis=axis, block_size=block_size)
    y: Tensor = b.onnx.Gather(table, indices, axis=gather_axis)
    return y


def _stays_packed(b: Emitter, data: Tensor, indices: Tensor, length: int, block_size: int) -> bool:
    is_large = data.size >= _LARGE_TABLE and indices.size <= data.shape[0] // 4
    is_regular = data.dtype == UINT8 and length % block_size == 0 and not indices.is_constant
    return b.target.is_htp and is_large and is_regular


def _looked_up(
    b: Emitter, packed: Tensor, indices: Tensor, scales: Array, zero_points: Array, bits: int
) -> Tensor:
    """Gathers rows of bytes and expands only those, in floats, which hold any byte exactly."""
    c, rows = Calc(b), b.reshape(non_negative(b, indices, packed.shape[0]), (-1,))
    grid = Grid(UINT8, 1.0, 0)
    found = gather_at(b, replace(packed, encoding=grid.encoding), rows)
    rest = b.cast(b.emit(Op.Dequantize, found, dtype=FLOAT32), scales.dtype)
    fields, rest = [], b.reshape(rest, (rows.size, scales.shape[1], -1, 1))
    for _ in range(8 // bits - 1):
        upper = c.floor(c.mul(rest, 2.0**-bits))
        fields.append(c.sub(rest, c.mul(upper, 2.0**bits)))
        rest = upper
    steps = b.reshape(b.concat([*fields, rest], 3), (*rest.shape[:2], -1))

    def by_block(table: Array) -> Tensor:
        if (table == table.flat[0]).all():
            return b.constant(table.flat[0], scales.dtype)
        return b.unsqueeze(gather_at(b, b.constant(table, scales.dtype), rows), 2)

    values = c.mul(c.sub(steps, by_block(zero_points)), by_block(scales))
    return b.reshape(values, (*indices.shape, -1))
