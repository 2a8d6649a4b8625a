"""Between a quantized tensor and its plain integers, for ops that know nothing of encodings."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qnn_ep.lowering import Emitter, Op, Tensor
from qnn_ep.passes.conversions import convert
from qnn_ep.qnn.encodings import Grid
from qnn_ep.qnn.tensor import FLOAT32, INT32


def raw_integers(b: Emitter, x: Tensor) -> Tensor:
    """The integers that the quantized `x` stores, as a tensor with no encoding."""
    if x.is_constant:
        return replace(x, encoding=None)
    grid = Grid.of(x)
    if not b.target.is_htp:
        values = b.emit(Op.Dequantize, x, dtype=FLOAT32)
        steps = b.emit(Op.ElementWiseDivide, values, b.scalar(grid.scale, like=values))
        return _shifted(b, b.cast(b.emit(Op.ElementWiseRound, steps), INT32), grid.zero_point, x)
    # On HTP a Cast ignores the encoding of an unsigned tensor, and only of that.
    unsigned = convert(b, x, grid.unsigned())
    if grid.is_wide:
        counted = _relabelled(b, unsigned, Grid(unsigned.dtype, 1.0, 0))
        integers = b.emit(Op.Convert, counted, dtype=INT32)
    else:
        integers = b.emit(Op.Cast, unsigned, dtype=INT32)
    return _shifted(b, integers, np.iinfo(x.dtype).min, x)


def dequantize_as(b: Emitter, x: Tensor, grid: Grid) -> Tensor:
    """The real values that the integers of `x` stand for on `grid`, whatever encoding it has."""
    if x.encoding == grid.encoding:
        return b.emit(Op.Dequantize, x, dtype=FLOAT32)
    if not b.target.is_htp:
        steps = b.cast(_plain(b, x), FLOAT32)
        steps = b.emit(Op.ElementWiseSubtract, steps, b.scalar(grid.zero_point, like=steps))
        return b.emit(Op.ElementWiseMultiply, steps, b.scalar(grid.scale, like=steps))
    if x.encoding:
        unsigned = convert(b, x, Grid.of(x).unsigned())
    else:
        unsigned = _shifted(b, x, -np.iinfo(x.dtype).min, Tensor(x.shape, INT32))
    return b.emit(Op.Dequantize, _relabelled(b, unsigned, grid.unsigned()), dtype=FLOAT32)


def _plain(b: Emitter, x: Tensor) -> Tensor:
    return raw_integers(b, x) if x.encoding else x


def _relabelled(b: Emitter, x: Tensor, grid: Grid) -> Tensor:
    return b.emit_into(Op.Cast, [x], [grid.tensor(x.shape)])[0]


def _shifted(b: Emitter, x: Tensor, offset: int, like: Tensor) -> Tensor:
    """`x + offset`, with the type of `like`. Both types are stored as int32."""
    y = Tensor(x.shape, like.dtype)
    if offset:
        return b.emit_into(Op.ElementWiseAdd, [x, b.constant(offset, INT32)], [y])[0]
    return b.emit_into(Op.Reshape, [x], [y])[0]
