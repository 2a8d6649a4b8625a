"""Determinants and inverses of small matrices, by cofactors."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.calc import Calc

_LIMITS = "matrices of 2 or 3 rows"


def _entries(b: Emitter, x: Tensor) -> Tensor:
    """One row for each matrix."""
    require(x.shape[-2:] in ((2, 2), (3, 3)), f"only square {_LIMITS} are supported")
    return b.reshape(x, (-1, x.shape[-1] ** 2))


def _expanded(c: Calc, entries: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The cofactors, laid out like the entries, and the determinant."""
    b, (row, column) = c.b, np.divmod(np.arange(size**2), size)

    def shifted(down: int, right: int) -> Tensor:
        return b.take(entries, (row + down) % size * size + (column + right) % size, 1)

    if size == 2:
        cofactors = c.mul(shifted(1, 1), np.array([1, -1, -1, 1]))
    else:
        cofactors = c.sub(c.mul(shifted(1, 1), shifted(2, 2)), c.mul(shifted(1, 2), shifted(2, 1)))
    terms = c.mul(b.slice(entries, 1, 0, size), b.slice(cofactors, 1, 0, size))
    return cofactors, c.reduce(Op.ReduceSum, terms, 1)


@builder("Det", limits=_LIMITS)
def determinant(b: Emitter, x: Tensor) -> Tensor:
    return b.reshape(_expanded(Calc(b), _entries(b, x), x.shape[-1])[1], x.shape[:-2])


@builder("Inverse", domain="com.microsoft", limits=_LIMITS)
def inverse(b: Emitter, x: Tensor) -> Tensor:
    """Each row is first scaled to at most 1, so that the products stay within half precision."""
    c = Calc(b)
    require(x.rank >= 2, "the input must have at least two axes")
    scale = c.reduce(Op.ReduceMax, c.abs(x), -1)
    cofactors, det = _expanded(c, _entries(b, c.div(x, scale)), x.shape[-1])
    transposed = c.div(b.reshape(c.div(cofactors, det), x.shape), scale)
    return b.moveaxis(transposed, -1, -2)
