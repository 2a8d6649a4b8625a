"""Index arithmetic for gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np

from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.ir.tensor import INT32, Array


def non_negative(b: Emitter, indices: Tensor, size: int | Sequence[int]) -> Tensor:
    """QNN does not count indices from the end. Several sizes go with the last axis."""
    sizes = np.asarray(size)
    if indices.is_constant:
        given = indices.value
        require(((-sizes <= given) & (given < sizes)).all(), "an index is out of range")
        return b.constant(np.where(given < 0, given + sizes, given), INT32)
    require(sizes.all(), "the indexed axis is empty")
    c, indices = Calc(b), b.cast(indices, INT32)
    return c.where(c.less(indices, 0), c.add(indices, sizes), indices)


def flat_positions(b: Emitter, coordinates: Tensor, sizes: Sequence[int]) -> Tensor:
    """Turns the last axis, of non-negative coordinates, into one row-major position."""
    c = Calc(b)
    terms = [
        c.scaled(b.slice(coordinates, -1, axis, axis + 1), prod(sizes[axis + 1 :]))
        for axis in range(len(sizes))
    ]
    return b.squeeze(reduce(c.add, terms), -1)


def element_positions(b: Emitter, indices: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """Row-major positions in `shape`, for non-negative indices that count along one axis."""
    c, grid = Calc(b), list(np.indices(indices.shape, INT32, sparse=True))
    grid[axis] = np.zeros_like(grid[axis])
    starts: Array = np.ravel_multi_index(grid, shape)
    return c.add(c.scaled(indices, prod(shape[axis + 1 :])), starts)


def gather_at(b: Emitter, x: Tensor, positions: Tensor, axis: int = 0) -> Tensor:
    """Gather at positions that are not negative."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if positions.is_constant and positions.size == 1 and not x.is_constant:
        y = b.slice(x, axis, positions.value.item(), positions.value.item() + 1)
    elif positions.is_constant and _keeps_all(positions.value, x.shape[axis]):
        y = x
    else:
        listed = b.with_rank(positions, 1)
        y = b.emit(Op.Gather, x, listed, shape=before + listed.shape + after, axis=axis)
    return b.reshape(y, before + positions.shape + after)


def _keeps_all(positions: Array, size: int) -> bool:
    return positions.size == size and np.array_equal(positions.reshape(-1), np.arange(size))
