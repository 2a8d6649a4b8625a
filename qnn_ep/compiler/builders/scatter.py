"""Operators that write elements by index. Each becomes a scatter of a matrix's rows."""

from __future__ import annotations

from math import prod

import numpy as np

from qnn_ep.compiler.builders.elementwise import widened
from qnn_ep.compiler.builders.indexing import require_element_indices
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.toolkit.positions import element_positions, flat_positions, non_negative
from qnn_ep.ir.tensor import INT32

_NATIVE_REDUCTIONS = {"add": 1, "mul": 2}
_DENSE_ELEMENTS = 1 << 22
_LIMITS = "with reduction max or min, the data's rows times the updates are at most 2^22"


def _scatter_rows(
    b: Emitter, x: Tensor, row_count: int, positions: Tensor, updates: Tensor, reduction: str
) -> Tensor:
    if not updates.size:
        return x
    rows = b.reshape(x, (row_count, -1))
    positions = b.reshape(positions, (positions.size, 1))
    updates = b.reshape(updates, (positions.size, rows.shape[1]))
    if reduction == "none":
        return b.reshape(b.emit(Op.ScatterNd, rows, positions, updates, shape=rows.shape), x.shape)
    rows, updates = widened(b, rows), widened(b, updates)
    if reduction in _NATIVE_REDUCTIONS:
        code = _NATIVE_REDUCTIONS[reduction]
        y = b.emit(Op.ScatterNd, rows, positions, updates, shape=rows.shape, reduction=code)
    else:
        require(reduction in ("max", "min"), f"there is no reduction '{reduction}'")
        y = _scatter_extreme(Calc(b), rows, positions, updates, reduction == "max")
    return b.reshape(b.cast(y, x.dtype), x.shape)


def _scatter_extreme(
    c: Calc, rows: Tensor, positions: Tensor, updates: Tensor, largest: bool
) -> Tensor:
    """QNN has no such scatter, so each update gets a copy of the data, and these are reduced."""
    fits = rows.size * positions.size <= _DENSE_ELEMENTS
    require(fits, "QNN has no scatter by max or min, and this one is too large to spell out")
    hit = c.equal(c.b.unsqueeze(positions, 1), c.iota(rows.shape[0], 1))
    copies = c.where(hit, c.b.unsqueeze(updates, 1), rows)
    if largest:
        return c.max(rows, c.reduce(Op.ReduceMax, copies, 0))
    return c.min(rows, c.reduce(Op.ReduceMin, copies, 0))


@builder("ScatterND", limits=_LIMITS)
def scatter_nd(
    b: Emitter, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    require(indices.rank and 0 < indices.shape[-1] <= x.rank, "the indices do not fit the data")
    sizes, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    require(updates.shape == indices.shape[:-1] + rest, "the updates do not fit the indices")
    positions = flat_positions(b, non_negative(b, indices, sizes), sizes)
    return _scatter_rows(b, x, prod(sizes), positions, updates, reduction)


@builder("ScatterElements", limits=_LIMITS)
@builder("Scatter")
def scatter_elements(
    b: Emitter,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    """QNN's own ScatterElements misplaces updates: on CPU, and on a long last axis on HTP."""
    axis = b.axis(x, axis)
    require_element_indices(x, indices, axis)
    require(updates.shape == indices.shape, "the updates do not fit the indices")
    if not updates.size:
        return x
    positions = element_positions(b, non_negative(b, indices, x.shape[axis]), x.shape, axis)
    return _scatter_rows(b, x, x.size, positions, updates, reduction)


@builder("TensorScatter")
def tensor_scatter(
    b: Emitter,
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    c, axis = Calc(b), b.axis(cache, axis)
    require(axis > 0, "the sequence axis cannot be the batch axis")
    require(mode in ("linear", "circular"), f"there is no mode '{mode}'")
    batch, heads, length = cache.shape[0], prod(cache.shape[1:axis]), cache.shape[axis]
    starts = b.cast(write_indices, INT32) if write_indices else b.full((batch,), 0, INT32)
    steps = c.add(b.reshape(starts, (batch, 1, 1)), c.iota(update.shape[axis]))
    steps = c.mod(steps, length) if mode == "circular" else steps
    positions = c.add(steps, np.arange(batch * heads).reshape(batch, heads, 1) * length)
    return _scatter_rows(b, cache, batch * heads * length, positions, update, "none")
