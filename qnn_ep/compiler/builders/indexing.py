"""Operators that pick elements by index."""

from __future__ import annotations

from math import prod

import numpy as np

from qnn_ep.compiler.toolkit import Const, Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.toolkit.positions import (
    element_positions,
    flat_positions,
    gather_at,
    non_negative,
)
from qnn_ep.ir.tensor import INT32


@builder("Gather")
def gather(b: Emitter, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = b.axis(x, axis)
    return gather_at(b, x, non_negative(b, indices, x.shape[axis]), axis)


def require_element_indices(x: Tensor, indices: Tensor, axis: int) -> None:
    require(indices.rank == x.rank, "the indices and the data differ in rank")
    fits = all(i == axis or n <= x.shape[i] for i, n in enumerate(indices.shape))
    require(fits, "the indices are larger than the data on another axis")


@builder("GatherElements")
def gather_elements(b: Emitter, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = b.axis(x, axis)
    require_element_indices(x, indices, axis)
    positions = non_negative(b, indices, x.shape[axis])
    reached = [range(x.shape[i] if i == axis else n) for i, n in enumerate(indices.shape)]
    x = b.select_ranges(x, reached)
    return b.emit(Op.GatherElements, x, positions, shape=indices.shape, axis=axis)


@builder("GatherND")
def gather_nd(b: Emitter, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    """As a Gather of rows, which has none of GatherNd's limits on rank and type."""
    require(batch_dims < indices.rank and indices.shape[-1], "the indices name no axis")
    end = batch_dims + indices.shape[-1]
    batch, sizes = x.shape[:batch_dims], x.shape[batch_dims:end]
    require(
        end <= x.rank and indices.shape[:batch_dims] == batch, "the indices do not fit the data"
    )
    positions = flat_positions(b, non_negative(b, indices, sizes), sizes)
    if prod(batch) > 1:
        starts = np.arange(prod(batch)).reshape(batch + (1,) * (positions.rank - batch_dims))
        positions = Calc(b).add(positions, starts * prod(sizes))
    rows = b.reshape(x, (prod(x.shape[:end]), prod(x.shape[end:])))
    picked = gather_at(b, rows, b.reshape(positions, (positions.size,)))
    return b.reshape(picked, positions.shape + x.shape[end:])


@builder("ArrayFeatureExtractor", domain="ai.onnx.ml")
def array_feature_extractor(b: Emitter, x: Tensor, indices: Tensor) -> Tensor:
    return gather(b, b.with_rank(x, 2), b.reshape(indices, (indices.size,)), axis=-1)


@builder("Compress")
def compress(b: Emitter, x: Tensor, condition: Const, *, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = b.reshape(x, (x.size,)), 0
    kept = np.flatnonzero(condition.reshape(-1)[: x.shape[b.axis(x, axis)]])
    return b.take(x, kept, axis)


@builder("OneHot")
def one_hot(b: Emitter, indices: Tensor, depth: Const, values: Tensor, *, axis: int = -1) -> Tensor:
    c, size = Calc(b), int(depth.item())
    require(size > 0 and values.size == 2, "it needs a positive depth and two values")
    require(-indices.rank - 1 <= axis <= indices.rank, f"axis {axis} is out of range")
    axis %= indices.rank + 1
    indices = b.cast(indices, INT32 if indices.dtype.itemsize < 4 else np.int64)
    indices = b.unsqueeze(c.where(c.less(indices, 0), c.add(indices, size), indices), axis)
    hot = c.equal(indices, b.cast(c.iota(size, indices.rank - 1 - axis), indices.dtype))
    values = b.reshape(values, (2,))
    return c.where(hot, b.slice(values, 0, 1, 2), b.slice(values, 0, 0, 1))


@builder("Trilu")
@builder("Trilu", domain="com.microsoft")
def trilu(b: Emitter, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require(x.rank >= 2, "the input must have at least two axes")
    c, (rows, columns) = Calc(b), x.shape[-2:]
    offset = b.reshape(k, ()) if k else b.constant(0, np.int64)
    first = c.add(c.iota(rows, 1), b.cast(c.clip(offset, -rows, columns), INT32))
    kept = c.at_least(c.iota(columns), first) if upper else c.at_least(first, c.iota(columns))
    return c.where(kept, x, 0)


@builder("ReverseSequence")
def reverse_sequence(
    b: Emitter, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    require(x.rank >= 2 and {batch_axis, time_axis} == {0, 1}, "the axes must be 0 and 1")
    require(lengths.size == x.shape[batch_axis], "there must be one length for each sequence")
    if not x.size:
        return x
    c = Calc(b)
    ends = b.reshape(b.cast(lengths, INT32), (-1, 1) if batch_axis == 0 else (1, -1))
    steps = c.iota(x.shape[time_axis], 1 - time_axis)
    sources = c.where(c.less(steps, ends), c.sub(c.sub(ends, 1), steps), steps)
    positions = b.reshape(element_positions(b, sources, x.shape[:2], time_axis), (-1,))
    return b.reshape(gather_at(b, b.reshape(x, (positions.size, -1)), positions), x.shape)
