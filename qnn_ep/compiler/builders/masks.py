"""The nodes that fusions make to keep values in half-precision range. Only HTP needs them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder
from qnn_ep.compiler.toolkit.attention import (
    MODERATE_MASK,
    RESOLVED_MASK,
    levelled,
    lowest,
    with_mask,
)
from qnn_ep.compiler.toolkit.maths import add, multiply, reduced, subtract
from qnn_ep.compiler.toolkit.roots import Root, Roots
from qnn_ep.ir.source import FUSED
from qnn_ep.ir.tensor import FLOAT16, HALF_MAX, Array


def _is_resolved(mask: Tensor) -> Array:
    """Where float32 keeps a score beside the mask, while `levelled` would take it for huge."""
    sizes = np.abs(mask.value, dtype=np.float64)
    return (sizes > MODERATE_MASK) & (sizes < RESOLVED_MASK) & (mask.dtype != FLOAT16)


@builder("Saturate", domain=FUSED)
def saturate(b: Emitter, x: Tensor, *, only_folded: bool = False, is_fill: bool = False) -> Tensor:
    if not b.target.is_htp or (only_folded and not x.is_constant):
        return x
    if x.is_constant and is_fill and (resolved := _is_resolved(x)).any():
        x = b.constant(np.where(resolved, np.copysign(MODERATE_MASK, x.value), x.value), x.dtype)
    return b.emit(Op.ReluMinMax, x, min_value=-HALF_MAX, max_value=HALF_MAX)


@builder("MaskProduct", domain=FUSED)
def mask_product(b: Emitter, x: Tensor, mask: Tensor, *, whole: bool, is_fill: bool) -> Tensor:
    """`x * mask`, saturated. `whole` says that `x` holds whole numbers."""
    first = saturate(b, mask, is_fill=is_fill)
    y = b.emit(Op.ElementWiseMultiply, x, first)
    if whole or first is mask:
        return y
    # A small fraction of a huge number is still huge, so the rest of the factor follows.
    most = MODERATE_MASK if is_fill and _is_resolved(mask).any() else HALF_MAX
    rest = np.clip(np.abs(mask.value.astype(np.float64)) / most, 1, HALF_MAX)
    y = b.emit(Op.ElementWiseMultiply, y, b.constant(rest, mask.dtype))
    return b.emit(Op.ReluMinMax, y, min_value=-most, max_value=most)


@builder("WithMask", domain=FUSED)
def masked_scores(b: Emitter, scores: Tensor, mask: Tensor) -> Tensor:
    """The exact form costs 5 to 25% of a model's cycles, so it is for masks known to need it."""
    if mask.is_constant:
        return with_mask(b, scores, saturate(b, mask))
    return add(b, scores, levelled(b, mask))


@builder("Levelled", domain=FUSED)
def levelled_mask(b: Emitter, mask: Tensor, *, axis: int, sign: int, has_huge: bool) -> Tensor:
    """The term to add before a Softmax on `axis`, which counts from the end."""
    rows = b.with_rank(multiply(b, saturate(b, mask, is_fill=True), sign), max(mask.rank, -axis))
    if has_huge:
        rows = levelled(b, rows, axis)
    elif b.target.is_htp:
        rows = subtract(b, rows, reduced(b, Op.ReduceMax, rows, [axis]))
    return b.reshape(rows, mask.shape)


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
def floored_log(
    b: Emitter, x: Tensor, *operands: Tensor, bounds: Sequence[tuple[str, float]]
) -> Tensor:
    """The logarithm of `x` after an Add or Max of a floor that half precision rounds away."""
    x = b.with_rank(x, max(operand.rank for operand in operands))
    if b.target.is_htp and not x.is_constant:
        return Roots(b, ()).log(Root(x).within(bounds))
    for op, value in bounds:
        x = getattr(b.onnx, op)(x, b.scalar(value, like=x))
    return b.emit(Op.ElementWiseLog, x)
