"""Between a quantized tensor and its plain integers, for ops that know nothing of encodings.

HTP drops a Cast or Reshape that only changes the encoding, so that takes arithmetic here.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qnn_ep.compiler.quantize.conversions import convert
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor
from qnn_ep.ir.encodings import Grid
from qnn_ep.ir.ops import OpDef
from qnn_ep.ir.tensor import FLOAT32, INT32


def raw_integers(b: Emitter, x: Tensor) -> Tensor:
    """The integers that the quantized `x` stores, as a tensor with no encoding."""
    if x.is_constant:
        return replace(x, encoding=None)
    grid = Grid.of(x)
    if b.target.is_htp:
        counted = _relabelled(b, x, grid.unsigned()._replace(scale=1.0))
        steps = b.emit(Op.Convert, counted, dtype=INT32)
    else:
        values = b.emit(Op.Dequantize, x, dtype=FLOAT32)
        values = b.emit(Op.ElementWiseDivide, values, b.scalar(grid.scale, like=values))
        steps = b.cast(b.emit(Op.ElementWiseRound, values), INT32)
    return _shifted(b, steps, grid.zero_point, Tensor(x.shape, x.dtype))


def dequantize_as(b: Emitter, x: Tensor, grid: Grid) -> Tensor:
    """The real values that the integers of `x` stand for on `grid`, whatever encoding it has."""
    if x.encoding == grid.encoding:
        return b.emit(Op.Dequantize, x, dtype=FLOAT32)
    if not b.target.is_htp:
        steps = b.cast(b.cast(raw_integers(b, x) if x.encoding else x, INT32), FLOAT32)
        steps = b.emit(Op.ElementWiseSubtract, steps, b.scalar(grid.zero_point, like=steps))
        return b.emit(Op.ElementWiseMultiply, steps, b.scalar(grid.scale, like=steps))
    grid = grid.unsigned()
    if not x.encoding:
        counts = _shifted(b, x, -np.iinfo(x.dtype).min, Tensor(x.shape, INT32))
        x = b.emit_into(Op.Cast, [counts], [Grid(grid.dtype, 1.0, 0).tensor(x.shape)])[0]
    return b.emit(Op.Dequantize, _relabelled(b, x, grid), dtype=FLOAT32)


def _relabelled(b: Emitter, x: Tensor, grid: Grid) -> Tensor:
    """The same integers, on the unsigned `grid`."""
    old = Grid.of(x).unsigned()
    x = convert(b, x, old)
    if shift := old.zero_point - grid.zero_point:
        moved = old._replace(zero_point=grid.zero_point)
        zero = 0 if shift > 0 else -shift
        addend = _scalar(old._replace(zero_point=zero), zero + shift)
        x = _apply(b, Op.ElementWiseAdd, x, addend, moved)
    return x if old.scale == grid.scale else rescaled(b, x, grid.scale / old.scale, grid)


def rescaled(b: Emitter, x: Tensor, factor: float, grid: Grid) -> Tensor:
    """`x` times a positive `factor`, rounded to `grid`. Both are unsigned, and equally wide."""
    middle = 1 << (8 * grid.dtype.itemsize - 1)  # A small integer would cost precision.
    operand = _scalar(Grid(grid.dtype, factor / middle, 0), middle)
    return _apply(b, Op.ElementWiseMultiply, x, operand, grid)


def _scalar(grid: Grid, stored: int) -> Tensor:
    return Tensor((1,), grid.dtype, grid.encoding, np.array([stored], grid.dtype))


def _apply(b: Emitter, op: OpDef, x: Tensor, operand: Tensor, grid: Grid) -> Tensor:
    flat = b.reshape(x, x.stored_shape)
    return b.reshape(b.emit_into(op, [flat, operand], [grid.tensor(flat.shape)])[0], x.shape)


def _shifted(b: Emitter, x: Tensor, offset: int, y: Tensor) -> Tensor:
    """Makes `y` as `x + offset`. Both are stored as int32."""
    if offset:
        return b.emit_into(Op.ElementWiseAdd, [x, b.constant(offset, INT32)], [y])[0]
    return b.emit_into(Op.Reshape, [x], [y])[0]
