"""Operators that pick elements by index."""

from __future__ import annotations

import numpy as np

from qnn_ep.lowering import Emitter, Op, Tensor, builder, require


def non_negative(b: Emitter, indices: Tensor, size: int | tuple[int, ...]) -> Tensor:
    """QNN does not count indices from the end."""
    if indices.is_constant:
        return b.constant(np.where(indices.value < 0, indices.value + size, indices.value))
    negative = b.emit(Op.ElementWiseLess, indices, b.scalar(0, like=indices))
    shifted = b.emit(Op.ElementWiseAdd, indices, b.constant(size, indices.dtype))
    return b.emit(Op.ElementWiseSelect, negative, shifted, indices)


@builder("Gather")
def gather(b: Emitter, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = b.axis(x, axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    positions = non_negative(b, b.with_rank(indices, 1), x.shape[axis])
    y = b.emit(Op.Gather, x, positions, shape=before + positions.shape + after, axis=axis)
    return b.reshape(y, before + indices.shape + after)


@builder("GatherElements")
def gather_elements(b: Emitter, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = b.axis(x, axis)
    positions = non_negative(b, indices, x.shape[axis])
    return b.emit(Op.GatherElements, x, positions, shape=indices.shape, axis=axis)


@builder("GatherND")
def gather_nd(b: Emitter, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    end = batch_dims + indices.shape[-1]
    positions = non_negative(b, indices, x.shape[batch_dims:end])
    shape = indices.shape[:-1] + x.shape[end:]
    return b.emit(Op.GatherNd, x, positions, shape=shape, batch_dims=batch_dims)


@builder("ScatterND")
def scatter_nd(
    b: Emitter, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    require(reduction == "none", "reductions are not supported")
    positions = non_negative(b, indices, x.shape[: indices.shape[-1]])
    return b.emit(Op.ScatterNd, x, positions, updates, shape=x.shape)
