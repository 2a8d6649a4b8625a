"""Operators that find the largest or smallest elements."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import numpy as np

from qnn_ep.compiler.toolkit import Const, Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.ir.ops import OpDef
from qnn_ep.ir.tensor import INT64

_TOP_K_LIMITS = "on HTP k is at most 510, or 2^24 over the axis; an axis of integers is short"


def _position(b: Emitter, op: OpDef, x: Tensor, axis: int) -> Tensor:
    """Of the first extreme element. The axis stays."""
    require(x.shape[axis], "the axis is empty")
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if x.shape[axis] == 1:
        return b.full(shape, 0, INT64)
    return b.emit(op, x, shape=shape, dtype=INT64, axis=axis, keep_dims=True)


def _arg_extreme(op: OpDef) -> Callable[..., Tensor]:
    def build(
        b: Emitter, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        c, axis = Calc(b), b.axis(x, axis)
        if select_last_index:
            y = c.sub(x.shape[axis] - 1, _position(b, op, c.reverse(x, axis), axis))
        else:
            y = _position(b, op, x, axis)
        return y if keepdims else b.squeeze(y, axis)

    return build


builder("ArgMax")(_arg_extreme(Op.Argmax))
builder("ArgMin")(_arg_extreme(Op.Argmin))


@builder("Hardmax", since=13)
def hardmax(b: Emitter, x: Tensor, *, axis: int = -1) -> Tensor:
    c, axis = Calc(b), b.axis(x, axis)
    if not x.size:
        return x
    positions = b.cast(c.iota(x.shape[axis], x.rank - 1 - axis), INT64)
    return b.cast(c.equal(_position(b, Op.Argmax, x, axis), positions), x.dtype)


@builder("Hardmax")
def hardmax_over_trailing_axes(b: Emitter, x: Tensor, *, axis: int = 1) -> Tensor:
    rows = b.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))
    return b.reshape(hardmax(b, rows), x.shape)


@builder("TopK", since=10, limits=_TOP_K_LIMITS)
def top_k(
    b: Emitter, x: Tensor, k: Const, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    last = b.moveaxis(x, axis, -1)
    *others, length = last.shape
    count = int(k.item())
    require(0 <= count <= length, f"k is {count}, and the axis has {length} elements")
    results = _top_of_rows(b, b.reshape(last, (prod(others), length)), count, bool(largest))
    return [b.moveaxis(b.reshape(y, (*others, count)), -1, axis) for y in results]


@builder("TopK", limits=_TOP_K_LIMITS)
def top_k_by_attribute(b: Emitter, x: Tensor, *, k: int, axis: int = -1) -> list[Tensor]:
    return top_k(b, x, np.array(k), axis=axis)


def _top_of_rows(b: Emitter, rows: Tensor, k: int, largest: bool) -> tuple[Tensor, ...]:
    shape = (rows.shape[0], k)
    if 0 in shape:
        return b.full(shape, 0, rows.dtype), b.full(shape, 0, INT64)
    if rows.is_constant:
        keys = rows.value if not largest else -rows.value if rows.is_float else ~rows.value
        order = np.argsort(keys, kind="stable")[:, :k]
        return b.constant(np.take_along_axis(rows.value, order, 1)), b.constant(order, INT64)
    if k == 1:
        value = Calc(b).reduce(Op.ReduceMax if largest else Op.ReduceMin, rows, 1)
        return value, _position(b, Op.Argmax if largest else Op.Argmin, rows, 1)
    outputs = [rows.like(shape), Tensor(shape, INT64)]
    return b.emit_into(Op.TopK, [rows], outputs, k=k, largest=largest)
