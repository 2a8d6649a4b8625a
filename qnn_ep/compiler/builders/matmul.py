"""Matrix products."""

from __future__ import annotations

from math import prod

import numpy as np

from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, Unsupported, builder, require
from qnn_ep.compiler.toolkit.maths import add, multiply, require_float


def linear(b: Emitter, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ w.T + bias`, for a matrix `w` and a vector `bias`."""
    shape = *x.shape[:-1], w.shape[0]
    if not w.is_constant or x.is_constant or (bias and not bias.is_constant):
        return add(b, _batched(b, x, b.transpose(w, (1, 0))), bias)
    rows = b.reshape(x, (-1, x.shape[-1]))
    y = b.emit(Op.FullyConnected, rows, w, bias, shape=(rows.shape[0], w.shape[0]))
    return b.reshape(y, shape)


@builder("MatMul", limits="float types")
def matmul(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    require_float(x)
    require(x.rank and y.rank, "a scalar has no matrix product")
    if y.rank == 1:
        return b.squeeze(matmul(b, x, b.unsqueeze(y, 1)), -1)
    if x.rank == 1:
        return b.squeeze(matmul(b, b.unsqueeze(x, 0), y), -2)
    require(x.shape[-1] == y.shape[-2], f"{list(x.shape)} does not multiply {list(y.shape)}")
    if y.is_constant and prod(y.shape[:-2]) == 1:
        w = b.transpose(b.reshape(y, y.shape[-2:]), (1, 0))
        return linear(b, b.with_rank(x, y.rank), w)
    return _batched(b, x, y)


def _batched(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    try:
        batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    except ValueError:
        raise Unsupported(f"{list(x.shape)} and {list(y.shape)} do not broadcast") from None
    shape = *batch, x.shape[-2], y.shape[-1]
    if not x.size or not y.size:
        return b.full(shape, 0, x.dtype)
    x, y = b.with_rank(x, len(shape)), b.with_rank(y, len(shape))
    if len(batch) > 2:  # HTP multiplies tensors of at most four axes.
        x, y = (_with_two_batch_axes(b, operand, batch) for operand in (x, y))
        batch = prod(batch[:-1]), batch[-1]
    return b.reshape(b.emit(Op.MatMul, x, y, shape=(*batch, *shape[-2:])), shape)


def _with_two_batch_axes(b: Emitter, x: Tensor, batch: tuple[int, ...]) -> Tensor:
    if prod(x.shape[:-3]) > 1:
        x = b.broadcast_to(x, (*batch[:-1], *x.shape[-3:]))
    return b.reshape(x, (-1, *x.shape[-3:]))


def _scaled_operands(
    b: Emitter, x: Tensor, w: Tensor, alpha: float
) -> tuple[Tensor, Tensor, float]:
    """Move a factor to where it costs nothing, or keeps the product in range. Returns the rest."""
    if w.is_constant and not w.quantized:
        return x, multiply(b, w, alpha), 1.0
    return (multiply(b, x, alpha), w, 1.0) if abs(alpha) < 1 else (x, w, alpha)


@builder("Gemm", limits="float types")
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
    require_float(x)
    require(x.rank == w.rank == 2, "Gemm takes matrices")
    x = b.transpose(x, (1, 0)) if transA else x
    w = b.transpose(w, (1, 0)) if transB else w
    require(x.shape[1] == w.shape[0], f"{list(x.shape)} does not multiply {list(w.shape)}")
    x, w, alpha = _scaled_operands(b, x, w, alpha)
    c = multiply(b, c, beta) if c and beta else None
    if alpha == 1 and w.is_constant and c and prod(c.shape[:-1]) == 1:
        bias = b.broadcast_to(b.reshape(c, (c.size,)), w.shape[1:])
        return linear(b, x, b.transpose(w, (1, 0)), bias)
    return add(b, multiply(b, matmul(b, x, w), alpha), c)


@builder("FusedMatMul", domain="com.microsoft", limits="float types")
@builder("TransposeMatMul", domain="com.microsoft", limits="float types")
def fused_matmul(
    b: Emitter,
    x: Tensor,
    y: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(operand: Tensor, swap: int, rotate: int) -> Tensor:
        operand = b.moveaxis(operand, 0, -2) if rotate and operand.rank > 2 else operand
        return b.moveaxis(operand, -1, -2) if swap and operand.rank > 1 else operand

    require_float(x)
    x, y = arranged(x, transA, transBatchA), arranged(y, transB, transBatchB)
    x, y, alpha = _scaled_operands(b, x, y, alpha)
    return multiply(b, matmul(b, x, y), alpha)
