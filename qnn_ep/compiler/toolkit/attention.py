"""Scaled dot-product attention and rotary embedding, on [batch, heads, sequence, width]."""

from __future__ import annotations

from functools import reduce

import numpy as np

from qnn_ep.compiler.emitter import Emitter
from qnn_ep.compiler.registry import require
from qnn_ep.compiler.toolkit.maths import add, multiply, reduced, require_float, subtract
from qnn_ep.ir.ops import Op
from qnn_ep.ir.tensor import FLOAT16, HALF_MAX, INT32, Tensor

_SWAMPING = -100.0  # Added to a score, less than this costs it digits that matter.
# Beside a mask up to the second size, float32 keeps some of a score. The first stands for those.
MODERATE_MASK, RESOLVED_MASK = 30000.0, 2.0**23


def split_heads(b: Emitter, x: Tensor, heads: int) -> Tensor:
    """From [batch, sequence, heads * width]. A tensor that has its heads apart is kept."""
    if x.rank == 4:
        return x
    require(x.rank == 3 and heads > 0 and x.shape[2] % heads == 0, "the heads do not fit the input")
    return b.transpose(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def merge_heads(b: Emitter, x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, length, heads * width))


def grouped_product(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    """`x @ y`, where neighbouring heads of `x` share one of `y`, which is not copied."""
    require(x.shape[1] % y.shape[1] == 0, "the query heads do not divide into groups")
    rows = b.reshape(x, (x.shape[0], y.shape[1], -1, x.shape[3]))
    return b.reshape(b.onnx.MatMul(rows, y), (*x.shape[:3], y.shape[3]))


def scores_of(b: Emitter, q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """The queries are scaled first, which keeps the products in range."""
    require_float(q)
    require(q.size and k.size, "there is nothing to attend to")
    scaled = multiply(b, q, scale or q.shape[3] ** -0.5)
    return grouped_product(b, scaled, b.transpose(k, (0, 1, 3, 2)))


def soft_capped(b: Emitter, scores: Tensor, cap: float) -> Tensor:
    return multiply(b, b.emit(Op.Tanh, multiply(b, scores, 1 / cap)), cap) if cap > 0 else scores


def lowest(b: Emitter, like: Tensor) -> float:
    """What stands for minus infinity in a mask."""
    return -HALF_MAX if b.target.is_htp or like.dtype == FLOAT16 else float(np.finfo("f4").min)


def counting(b: Emitter, count: int, axis: int) -> Tensor:
    """0, 1, ... along one of four axes."""
    return b.constant(np.arange(count).reshape([-1 if i == axis else 1 for i in range(4)]), INT32)


def per_sequence(b: Emitter, numbers: Tensor) -> Tensor:
    """One integer for each sequence, shaped to broadcast against the scores."""
    return b.reshape(b.cast(numbers, INT32), (numbers.size, 1, 1, 1))


def band(b: Emitter, positions: Tensor, keys: int, left: int, right: int) -> list[Tensor]:
    """The conditions for a key to be within reach of a query's position. -1 is no bound."""
    key, conditions = counting(b, keys, 3), []
    if left >= 0:
        conditions.append(b.onnx.GreaterOrEqual(key, add(b, positions, -left)))
    if right >= 0:
        conditions.append(b.onnx.LessOrEqual(key, add(b, positions, right)))
    return conditions


def bias_of(
    b: Emitter, conditions: list[Tensor], bias: Tensor | None, fill: float, *, like: Tensor
) -> Tensor | None:
    """`bias`, or 0, where all conditions hold, and `fill` elsewhere."""
    binding = [x for x in conditions if not (x.is_constant and x.value.all())]
    if not binding:
        return bias
    allowed = reduce(b.onnx.And, binding)
    y: Tensor = b.onnx.Where(allowed, bias or b.scalar(0, like=like), b.scalar(fill, like=like))
    return y


def _best_of_rows(b: Emitter, mask: Tensor, axis: int = -1) -> tuple[Tensor, Tensor] | None:
    """The mask within range, and each row's largest. None if no row can be all masked."""
    if not b.target.is_htp or not mask.rank:
        return None
    held = b.emit(Op.ReluMinMax, mask, min_value=-HALF_MAX, max_value=HALF_MAX)
    best = reduced(b, Op.ReduceMax, held, [axis])
    return None if best.is_constant and best.value.min() > _SWAMPING else (held, best)


def levelled(b: Emitter, mask: Tensor, axis: int = -1) -> Tensor:
    """For a Softmax the same mask, but a row of -10,000 no longer rounds the scores away.

    A row of huge values stays, and does round away scores of up to 16, as float32 does all.
    """
    if not (rows := _best_of_rows(b, mask, axis)):
        return mask
    held, best = rows
    return subtract(b, held, multiply(b, best, _is_moderate(b, best)))


def _is_moderate(b: Emitter, best: Tensor) -> Tensor:
    flags = b.emit(Op.ElementWiseGreater, best, b.scalar(-HALF_MAX / 2, like=best))
    return b.cast(flags, best.dtype)


def with_mask(b: Emitter, scores: Tensor, mask: Tensor | None) -> Tensor:
    """`scores + mask` for a Softmax, right also for a query whose every key is masked.

    In float32 a huge mask leaves nothing of the scores, and a moderate one leaves all.
    """
    if not (mask and (rows := _best_of_rows(b, mask))):
        return add(b, scores, mask)
    counts = _is_moderate(b, rows[1])
    if not (counts.is_constant and counts.value.all()):
        scores = multiply(b, scores, counts)
    return add(b, scores, subtract(b, *rows))


def without_masked_rows(b: Emitter, x: Tensor, bias: Tensor | None) -> Tensor:
    """Zero for each query that may attend to no key."""
    if bias is None:
        return x
    best = reduced(b, Op.ReduceMax, b.with_rank(bias, 4), [3])
    attends = b.emit(Op.ElementWiseGreater, best, b.scalar(lowest(b, bias), like=bias))
    if attends.is_constant and attends.value.all():
        return x
    return multiply(b, x, b.cast(attends, x.dtype))


def rotated(b: Emitter, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    """`cos` and `sin` are [batch or 1, sequence, pairs]. Elements past the pairs stay."""
    require_float(x)
    pairs = cos.shape[2]
    require(2 * pairs <= x.shape[3], "the rotary dimension is larger than a head")
    cos, sin = b.unsqueeze(cos, 1), b.unsqueeze(sin, 1)
    if interleaved:
        first, second = b.slice(x, 3, 0, 2 * pairs, 2), b.slice(x, 3, 1, 2 * pairs, 2)
    else:
        first, second = b.slice(x, 3, 0, pairs), b.slice(x, 3, pairs, 2 * pairs)
    halves = [
        subtract(b, multiply(b, first, cos), multiply(b, second, sin)),
        add(b, multiply(b, first, sin), multiply(b, second, cos)),
    ]
    if interleaved:
        both = b.concat([b.reshape(half, (-1, pairs, 1)) for half in halves], 2)
        halves = [b.reshape(both, (*x.shape[:3], 2 * pairs))]
    return b.concat([*halves, b.slice(x, 3, 2 * pairs, None)], 3)
