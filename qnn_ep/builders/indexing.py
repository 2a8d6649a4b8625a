"""Operators that pick elements by index."""

from __future__ import annotations

import numpy as np

from qnn_ep.lowering import Emitter, Op, Tensor, builder


def non_negative(b: Emitter, indices: Tensor, size: int) -> Tensor:
    """QNN does not count indices from the end."""
    if indices.is_constant:
        return b.constant(np.where(indices.value < 0, indices.value + size, indices.value))
    negative = b.emit(Op.ElementWiseLess, indices, b.scalar(0, like=indices))
    shifted = b.emit(Op.ElementWiseAdd, indices, b.scalar(size, like=indices))
    return b.emit(Op.ElementWiseSelect, negative, shifted, indices)


@builder("Gather")
def gather(b: Emitter, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = b.axis(x, axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    positions = non_negative(b, b.with_rank(indices, 1), x.shape[axis])
    y = b.emit(Op.Gather, x, positions, shape=before + positions.shape + after, axis=axis)
    return b.reshape(y, before + indices.shape + after)
