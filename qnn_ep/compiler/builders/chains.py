"""The steps of the forms in `fusions/chains.py`."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.emitter import broadcast_shape
from qnn_ep.compiler.toolkit import Emitter, Tensor, builder, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.toolkit.roots import log_add_exp
from qnn_ep.ir.source import FUSED
from qnn_ep.ir.tensor import INT32


@builder("InPlaceOf", domain=FUSED)
def in_place_of(b: Emitter, x: Tensor, *operands: Tensor) -> Tensor:
    return b.with_rank(x, max(operand.rank for operand in operands))


@builder("LogAddExp", domain=FUSED)
def sum_of_exponentials(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    for term, other in ((x, y), (y, x)):
        if other.is_constant and other.size == 1 and not other.value.any():
            return in_place_of(b, b.onnx.Softplus(term), x, y)
    return log_add_exp(b, x, y)


@builder("Times", domain=FUSED)
def times(b: Emitter, x: Tensor, *, factor: float) -> Tensor:
    return Calc(b).scaled(x, factor)


@builder("FromMean", domain=FUSED)
def from_mean(
    b: Emitter, mean: Tensor, terms: Tensor, count: Tensor | None = None, *, factor: float
) -> Tensor:
    """The sum of `terms`, times a factor or divided by a count."""
    require(terms.size, "there is nothing to sum")
    c, size = Calc(b), terms.size / mean.size
    if count is None:
        return mean if abs(factor * size - 1) < 1e-6 else c.mul(mean, factor * size)
    # The two ratios are in range whatever the count is.
    usual = c.min(c.max(count := b.reshape(count, ()), 1), size)
    return c.div(c.mul(mean, c.div(size, usual)), c.div(count, usual))


@builder("Spread", domain=FUSED)
def spread(b: Emitter, bias: Tensor, like: Tensor) -> Tensor:
    require(broadcast_shape(bias, like) == like.shape, "the bias adds elements")
    return b.constant(np.broadcast_to(bias.value, like.shape))


@builder("SameInRows", domain=FUSED)
def same_in_rows(b: Emitter, x: Tensor) -> tuple[Tensor, ...]:
    require(x.is_constant and x.size and x.rank > 1, "the bias cannot be followed")
    require(not np.ptp(x.value, axis=-1).any(), "the bias differs between keys")
    return ()


@builder("Quotient", domain=FUSED)
def quotient(b: Emitter, index: Tensor, *, by: int) -> Tensor:
    return Calc(b).div(b.cast(index, INT32), by)
