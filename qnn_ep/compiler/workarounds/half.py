"""Constants that HTP's half precision cannot hold: rescaled, clamped where harmless, or declined.

Masks have been brought into range before, by `fusions.masks`, which can see what reads them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qnn_ep.compiler.fusions.masks import MASK_INFINITY
from qnn_ep.compiler.rule import Editor, Outputs, on_cpu, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor, Unsupported, require
from qnn_ep.ir.graph import Node, on_floats
from qnn_ep.ir.ops import CONTRACTIONS, ORDERINGS
from qnn_ep.ir.tensor import FLOAT32, HALF_MAX, HALF_MIN_NORMAL

# Larger weights and embedding tables are not read an extra time just to be checked.
_CHECKED_WEIGHTS = 1 << 20
_HALF_ROUNDING = 2.0**-11  # The relative error of rounding a normal number.


def _bounds(x: Tensor, node: Node) -> tuple[float, float]:
    """The least and the greatest element of a float constant, with zero. NaN if it has a NaN."""
    is_table = node.op in CONTRACTIONS or node.op is Op.Gather
    if not (x.is_constant and x.is_float) or (is_table and x.size > _CHECKED_WEIGHTS):
        return 0.0, 0.0
    value = x.value
    return float(value.min(initial=0)), float(value.max(initial=0))


def _peak(x: Tensor, node: Node) -> float:
    return max(map(abs, _bounds(x, node)))


def _underflows(x: Tensor, node: Node) -> bool:
    """Whether rounding costs even the largest element more than it costs a normal number."""
    peak = _peak(x, node)
    if not 0 < peak < HALF_MIN_NORMAL:
        return False
    return bool(np.abs(x.value.astype(np.float16) - x.value).max() > peak * _HALF_ROUNDING)


@rule(when=on_htp)
def constants_fit_half_precision(b: Editor, node: Node) -> Outputs:
    if node.op is Op.Pad and node.output.is_float:
        value = node.params.get("pad_constant_value", 0)
        require(abs(value) <= HALF_MAX, _beyond_range(value))
    for x in node.inputs:
        low, high = _bounds(x, node)
        if low >= -HALF_MAX and high <= HALF_MAX:
            continue
        require(not np.isnan(low), "a constant holds NaN, which HTP does not have")
        if node.op in (Op.ElementWiseEqual, Op.ElementWiseNotEqual) and x.size == 1:
            return _equals_infinity(b, node, x, HALF_MAX)
        harmless = (
            node.op in ORDERINGS
            or (node.op is Op.ElementWiseAdd and _is_sum_of_masks(x))
            or (node.op is Op.ElementWiseMaximum and high <= HALF_MAX)
            or (node.op is Op.ElementWiseMinimum and low >= -HALF_MAX)
        )
        require(harmless, _beyond_range(max(low, high, key=abs)))
        compares = node.op in ORDERINGS
        inputs = [_clamped(b, other) if compares or other is x else other for other in node.inputs]
        return b.reemit(node, inputs)
    return None


def _is_sum_of_masks(x: Tensor) -> bool:
    """Masks that were brought into range pass it again when they are added at build time."""
    counts = x.value[np.abs(x.value) > HALF_MAX] / -HALF_MAX
    return bool(np.isin(counts, (2, 3, 4)).all())


def _beyond_range(value: float) -> str:
    return f"the constant {value:.3g} is beyond the range of HTP's half precision"


def _equals_infinity(b: Editor, node: Node, constant: Tensor, largest: float) -> Sequence[Tensor]:
    """Masks are compared with their fill value. They are at, or past, the largest number."""
    first, second = node.inputs
    other, value = second if first is constant else first, constant.value.item()
    if abs(value) < MASK_INFINITY:
        raise Unsupported(_beyond_range(value))
    if node.op is Op.ElementWiseEqual:
        op = Op.ElementWiseGreaterEqual if value > 0 else Op.ElementWiseLessEqual
    else:
        op = Op.ElementWiseLess if value > 0 else Op.ElementWiseGreater
    return b.emit_into(op, [_clamped(b, x, largest) for x in (other, constant)], node.outputs)


def _clamped(b: Editor, x: Tensor, largest: float = HALF_MAX) -> Tensor:
    """An input that overflows fails every comparison, unless it is clamped first."""
    return b.emit(Op.ReluMinMax, x, min_value=-largest, max_value=largest)


@rule(
    Op.ElementWiseEqual, Op.ElementWiseNotEqual, when=on_cpu,
    fault="Sums and maxima turn infinity into the largest float32, so that has to equal it too.",
)  # fmt: skip
def saturated_infinity(b: Editor, node: Node) -> Outputs:
    for x in node.inputs:
        if x.is_constant and x.size == 1 and x.dtype == FLOAT32 and np.isinf(x.value).all():
            return _equals_infinity(b, node, x, float(np.finfo(FLOAT32).max))
    return None


@rule(Op.ElementWiseMultiply, when=on_htp)
def tiny_factor(b: Editor, node: Node) -> Outputs:
    """Two factors that half precision holds stand in for one that it does not."""
    for x, factor in (node.inputs, node.inputs[::-1]):
        if _underflows(factor, node):
            require(_peak(factor, node) >= HALF_MIN_NORMAL**2, _below_range(factor, node))
            y = b.emit(node.op, x, b.constant(factor.value / HALF_MIN_NORMAL))
            return b.reemit(node, [y, b.scalar(HALF_MIN_NORMAL, like=y)])
    return None


@rule(*CONTRACTIONS, when=on_htp)
def tiny_weights(b: Editor, node: Node) -> None:
    for x in node.inputs[:2]:
        if _underflows(x, node):
            raise Unsupported(_below_range(x, node))


@rule(Op.ElementWiseDivide, when=on_htp, where=on_floats)
def tiny_divisor(b: Editor, node: Node) -> None:
    """`divisor_range` turns a small divisor into two factors, and each has to be in range."""
    x, divisor = node.inputs
    if _underflows(x, node):
        raise Unsupported(_below_range(x, node))
    if divisor.is_constant:
        sizes = np.abs(divisor.value, dtype=np.float64)
        least = sizes.min(where=sizes > 0, initial=1)
        reason = f"the divisor {least:.3g} underflows HTP's half precision"
        require(least >= HALF_MIN_NORMAL**2, reason)


def _below_range(x: Tensor, node: Node) -> str:
    return f"a constant of at most {_peak(x, node):.3g} underflows HTP's half precision"
