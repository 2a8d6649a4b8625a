"""The nodes that fusions make to keep values in half-precision range. Only HTP needs them."""

from __future__ import annotations

from math import log

import numpy as np

from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder
from qnn_ep.compiler.toolkit.attention import levelled, lowest, with_mask
from qnn_ep.compiler.toolkit.maths import add, reduced
from qnn_ep.ir.source import FUSED
from qnn_ep.ir.tensor import HALF_MAX


@builder("Saturate", domain=FUSED)
def saturate(b: Emitter, x: Tensor, *, only_folded: bool = False) -> Tensor:
    if not b.target.is_htp or (only_folded and not x.is_constant):
        return x
    return b.emit(Op.ReluMinMax, x, min_value=-HALF_MAX, max_value=HALF_MAX)


@builder("MaskProduct", domain=FUSED)
def mask_product(b: Emitter, x: Tensor, mask: Tensor, *, whole: bool) -> Tensor:
    """`x * mask`, saturated. `whole` says that `x` holds whole numbers."""
    first = saturate(b, mask)
    y = b.emit(Op.ElementWiseMultiply, x, first)
    if whole or first is mask:
        return y
    # A small fraction of a huge number is still huge, so the rest of the factor follows.
    rest = np.clip(np.abs(mask.value.astype(np.float64)) / HALF_MAX, 1, HALF_MAX)
    return saturate(b, b.emit(Op.ElementWiseMultiply, y, b.constant(rest, mask.dtype)))


@builder("WithMask", domain=FUSED)
def masked_scores(b: Emitter, scores: Tensor, mask: Tensor) -> Tensor:
    """The exact form costs 5 to 25% of a model's cycles, so it is for masks known to need it."""
    if mask.is_constant:
        return with_mask(b, scores, saturate(b, mask))
    return add(b, scores, levelled(b, mask))


@builder("AllMasked", domain=FUSED)
def all_masked(b: Emitter, weights: Tensor, mask: Tensor) -> Tensor:
    """Where a Softmax is NaN, because its mask is minus infinity all along a row."""
    best = reduced(b, Op.ReduceMax, b.with_rank(mask, weights.rank), [weights.rank - 1])
    flags = b.emit(Op.ElementWiseLess, best, b.scalar(lowest(b, mask) / 2, like=mask))
    return b.broadcast_to(flags, weights.shape)


@builder("NeverNan", domain=FUSED)
def never_nan(b: Emitter, x: Tensor) -> Tensor:
    return b.full(x.shape, False, bool)


@builder("FlooredLog", domain=FUSED)
def floored_log(b: Emitter, x: Tensor, *, floor: float, added: bool) -> Tensor:
    """log(x + floor) or log(max(x, floor)), for a floor that half precision rounds away."""
    guard = Op.ElementWiseAdd if added else Op.ElementWiseMaximum
    y = b.emit(Op.ElementWiseLog, b.emit(guard, x, b.scalar(floor, like=x)))
    if not b.target.is_htp:
        return y
    positive = b.emit(Op.ElementWiseGreater, x, b.scalar(0, like=x))
    return b.emit(Op.ElementWiseSelect, positive, y, b.scalar(log(floor), like=x))
