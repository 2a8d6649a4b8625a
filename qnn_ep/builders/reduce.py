"""Reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from qnn_ep.lowering import Const, Emitter, Op, Tensor, builder
from qnn_ep.qnn.ops import OpDef
from qnn_ep.qnn.tensor import INT64


def _reduction(op: OpDef) -> Callable[..., Tensor]:
    def build(
        b: Emitter,
        x: Tensor,
        over: Const | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = b.axes(x, axes if over is None else over)
        if not chosen and (noop_with_empty_axes or not x.rank):
            return x
        chosen = chosen or tuple(range(x.rank))
        kept = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
        y = b.emit(op, x, shape=kept, axes=chosen, keep_dims=True)
        return y if keepdims else b.reshape(y, (n for i, n in enumerate(kept) if i not in chosen))

    return build


for _op in (Op.ReduceMax, Op.ReduceMean, Op.ReduceMin, Op.ReduceProd, Op.ReduceSum):
    builder(_op.name)(_reduction(_op))


@builder("ArgMax")
def argmax(b: Emitter, x: Tensor, *, axis: int = 0, keepdims: int = 1) -> Tensor:
    axis = b.axis(x, axis)
    kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    y = b.emit(Op.Argmax, x, shape=kept, dtype=INT64, axis=axis, keep_dims=True)
    return y if keepdims else b.squeeze(y, axis)


@builder("CumSum")
def cumsum(b: Emitter, x: Tensor, axis: Const, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = b.axis(x, axis.item())
    return b.emit(Op.CumulativeSum, x, axis=along, exclusive=exclusive, reverse=reverse)
