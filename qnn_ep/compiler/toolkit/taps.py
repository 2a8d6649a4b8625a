"""Gathers and weighted sums along one axis, with positions and weights that are known now."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qnn_ep.compiler.emitter import Emitter
from qnn_ep.compiler.toolkit.maths import around, multiply, reduced, resized
from qnn_ep.ir.ops import Op
from qnn_ep.ir.tensor import Array, Tensor

CONSTANT, REFLECT, EDGE = 0, 2, 3  # The schemes of QNN's Pad.
# Up to this size, a dense matrix is faster than gathering, and sums in more than half precision.
_DENSE_ELEMENTS = 1 << 20


def gather_taps(b: Emitter, x: Tensor, axis: int, positions: Array) -> Tensor:
    """For positions [output, tap]: [before the axis, output, tap, after the axis]."""
    flat = b.take(around(b, x, axis), positions.reshape(-1), 1)
    return b.reshape(flat, (flat.shape[0], *positions.shape, flat.shape[2]))


def weighted_taps(b: Emitter, x: Tensor, axis: int, positions: Array, weights: Array) -> Tensor:
    """`y[i] = sum(x[positions[i]] * weights[i])`. A position out of range reads the edge."""
    size, count = x.shape[axis], len(positions)
    positions = positions.clip(0, size - 1)
    shape = resized(x.shape, axis, count)
    if np.all(np.count_nonzero(weights, axis=1) == 1) and np.all(weights.sum(axis=1) == 1):
        chosen = positions[weights != 0]
        if np.array_equal(chosen, np.arange(size)):
            return x
        return b.reshape(gather_taps(b, x, axis, chosen[:, None]), shape)
    if size * count > _DENSE_ELEMENTS:
        terms = multiply(b, gather_taps(b, x, axis, positions), weights[..., None])
        return b.reshape(reduced(b, Op.ReduceSum, terms, [2]), shape)
    matrix = np.zeros((size, count))
    np.add.at(matrix, (positions, np.arange(count)[:, None]), weights)
    rows = b.moveaxis(around(b, x, axis), 1, 2)
    return b.reshape(b.moveaxis(b.onnx.MatMul(rows, b.constant(matrix, x.dtype)), 2, 1), shape)


def spread_out(b: Emitter, w: Tensor, axis: int, dilation: int) -> Tensor:
    """A kernel with zeros between its taps."""
    taps = w.shape[axis]
    if dilation == 1 or taps == 1:
        return w
    with_zero = b.concat([w, b.full(resized(w.shape, axis, 1), 0, w.dtype)], axis)
    order = [taps if i % dilation else i // dilation for i in range((taps - 1) * dilation + 1)]
    return b.take(with_zero, order, axis)


def padded_by_gather(b: Emitter, x: Tensor, pairs: Sequence[Sequence[int]], mode: Any) -> Tensor:
    """`mode` is numpy's, for any padding that repeats elements."""
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            indices = np.pad(np.arange(x.shape[axis]), (before, after), mode)
            y = b.take(around(b, x, axis), indices, 1)
            x = b.reshape(y, resized(x.shape, axis, indices.size))
    return x
