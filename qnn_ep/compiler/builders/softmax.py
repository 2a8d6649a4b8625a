"""Softmax and its logarithm."""

from __future__ import annotations

from math import prod

from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder
from qnn_ep.compiler.toolkit.maths import require_float
from qnn_ep.ir.ops import OpDef
from qnn_ep.ir.source import FUSED


def _on_last_axis(
    b: Emitter, op: OpDef, x: Tensor, axis: int, with_later_axes: bool = False, **params: float
) -> Tensor:
    """HTP normalizes only the last axis, of at most four."""
    require_float(x)
    axis = b.axis(x, axis)
    if with_later_axes:
        rows = b.reshape(x, (*x.shape[:axis], prod(x.shape[axis:])))
        return b.reshape(_on_last_axis(b, op, rows, axis, False, **params), x.shape)
    moved = b.moveaxis(x, axis, -1)
    rows = moved if x.rank <= 4 else b.reshape(moved, (prod(moved.shape[:-3]), *moved.shape[-3:]))
    y = b.emit(op, rows, shape=rows.shape, dtype=None, axis=rows.rank - 1, **params)
    return b.moveaxis(b.reshape(y, moved.shape), -1, axis)


@builder("Softmax", since=13)
def softmax(b: Emitter, x: Tensor, *, axis: int = -1) -> Tensor:
    return _on_last_axis(b, Op.Softmax, x, axis)


@builder("Softmax")
def softmax_over_trailing_axes(b: Emitter, x: Tensor, *, axis: int = 1) -> Tensor:
    return _on_last_axis(b, Op.Softmax, x, axis, with_later_axes=True)


@builder("LogSoftmax", since=13)
def log_softmax(b: Emitter, x: Tensor, *, axis: int = -1) -> Tensor:
    return _on_last_axis(b, Op.LogSoftmax, x, axis)


@builder("LogSoftmax")
def log_softmax_over_trailing_axes(b: Emitter, x: Tensor, *, axis: int = 1) -> Tensor:
    return _on_last_axis(b, Op.LogSoftmax, x, axis, with_later_axes=True)


@builder("ScaledSoftmax", domain=FUSED)
def scaled_softmax(
    b: Emitter, x: Tensor, *, beta: float, axis: int, with_later_axes: bool
) -> Tensor:
    return _on_last_axis(b, Op.Softmax, x, axis, with_later_axes, beta=beta)
