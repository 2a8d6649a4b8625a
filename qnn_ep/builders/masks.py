"""The nodes that `fusions.masks` makes. They change values on HTP only."""

from __future__ import annotations

import numpy as np

from qnn_ep.lowering import Emitter, Op, Tensor, builder
from qnn_ep.lowering.fused import FUSED
from qnn_ep.qnn.tensor import HALF_MAX


@builder("Saturate", domain=FUSED)
def saturate(b: Emitter, x: Tensor) -> Tensor:
    if not b.target.is_htp:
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
