"""Normalizations, and Softmax."""

from __future__ import annotations

from math import prod

from qnn_ep.lowering import Emitter, Op, Tensor, builder, require


@builder("Softmax", since=13)
def softmax(b: Emitter, x: Tensor, *, axis: int = -1) -> Tensor:
    last = x.rank - 1  # HTP normalises only the last axis.
    y = b.emit(Op.Softmax, b.moveaxis(x, axis, last), axis=last)
    return b.moveaxis(y, last, axis)


@builder("Softmax")
def softmax_over_trailing_axes(b: Emitter, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = b.axis(x, axis)
    rows = b.reshape(x, (*x.shape[:axis], prod(x.shape[axis:])))
    return b.reshape(softmax(b, rows), x.shape)


@builder("LayerNormalization")
def layer_norm(
    b: Emitter,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    require(b.axis(x, axis) == x.rank - 1, "only the last axis is normalised")
    require(all(p.shape == x.shape[-1:] for p in (scale, bias) if p), "scale must be a vector")
    return b.emit(Op.LayerNorm, x, scale, bias, shape=x.shape, axes=[x.rank - 1], epsilon=epsilon)
