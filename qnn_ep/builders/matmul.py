"""Matrix products."""

from __future__ import annotations

import numpy as np

from qnn_ep.lowering import Emitter, Op, Tensor, builder, require


def linear(b: Emitter, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ w.T + bias`, for a matrix `w` and a vector `bias`."""
    rows = b.reshape(x, (-1, x.shape[-1]))
    y = b.emit(Op.FullyConnected, rows, w, bias, shape=(rows.shape[0], w.shape[0]))
    return b.reshape(y, (*x.shape[:-1], w.shape[0]))


@builder("MatMul")
def matmul(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    require(x.is_float, "only float operands are supported")
    if y.rank == 1:
        return b.squeeze(matmul(b, x, b.unsqueeze(y, 1)), -1)
    if x.rank == 1:
        return b.squeeze(matmul(b, b.unsqueeze(x, 0), y), -2)
    if y.rank == 2 and y.is_constant:
        return linear(b, x, b.transpose(y, (1, 0)))
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return b.emit(Op.MatMul, x, y, shape=(*batch, x.shape[-2], y.shape[-1]))


@builder("Gemm")
def gemm(
    b: Emitter,
    x: Tensor,
    w: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    x = b.transpose(x, (1, 0)) if transA else x
    w = b.transpose(w, (1, 0)) if transB else w
    if c is not None and beta != 1:
        c = b.onnx.Mul(c, b.scalar(beta, like=c))
    if alpha == 1 and w.is_constant and c and c.is_constant and c.shape == w.shape[1:]:
        return linear(b, x, b.transpose(w, (1, 0)), c)
    y = matmul(b, x, w)
    y = y if alpha == 1 else b.onnx.Mul(y, b.scalar(alpha, like=y))
    return y if c is None else b.onnx.Add(y, c)
