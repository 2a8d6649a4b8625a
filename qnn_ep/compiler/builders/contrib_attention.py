"""The attention operators that ONNX Runtime's optimizer and model builders write."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from qnn_ep.compiler.builders.matmul import linear
from qnn_ep.compiler.toolkit import Emitter, Tensor, Unsupported, builder, require
from qnn_ep.compiler.toolkit.attention import (
    band,
    bias_of,
    counting,
    grouped_product,
    lowest,
    merge_heads,
    per_sequence,
    rotated,
    scores_of,
    soft_capped,
    split_heads,
    with_mask,
)
from qnn_ep.compiler.toolkit.maths import add, padded_on
from qnn_ep.ir.tensor import INT32

_MASKS = "masks of lengths, [batch, keys] or [batch, queries, keys]"


def _parts(b: Emitter, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    require(sum(widths) == x.shape[-1], "the packed width does not fit the heads")
    return [b.slice(x, -1, *bounds) for bounds in pairwise([0, *accumulate(widths)])]


def _attend(
    b: Emitter,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    causal_from: int | None,
    scale: float,
    fill: float,
) -> Tensor:
    """`causal_from` is the position of the first query. `fill` is added where `mask` excludes."""
    batch, keys = q.shape[0], k.shape[2]
    if mask:
        require(mask.rank in (2, 3) or mask.shape == (batch,), f"only {_MASKS} are supported")
        if mask.rank == 1:
            allowed = b.onnx.Less(counting(b, keys, 3), per_sequence(b, mask))
        else:
            mask = b.reshape(mask, (mask.shape[0], 1, -1, mask.shape[-1]))
            allowed = b.onnx.Greater(mask, b.scalar(0, like=mask))
        if fill < lowest(b, q):  # Short of the least float32, it stays above the causal mask.
            fill = lowest(b, q) * (1 if fill <= np.finfo(np.float32).min else 0.75)
        if penalty := bias_of(b, [allowed], None, fill, like=q):
            bias = add(b, penalty, bias)
    if causal_from is not None:
        causal = band(b, add(b, counting(b, q.shape[2], 2), causal_from), keys, -1, 0)
        bias = bias_of(b, causal, bias, lowest(b, q), like=q)
    weights = b.onnx.Softmax(with_mask(b, scores_of(b, q, k, scale), bias))
    return merge_heads(b, grouped_product(b, weights, v))


@builder("Attention", domain="com.microsoft", limits=f"{_MASKS}; no rotary or shared buffer")
def packed_attention(
    b: Emitter,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[Tensor, Tensor | None]:
    require(not do_rotary, "rotary embedding is not supported")
    require(not past_present_share_buffer, "a shared buffer is not supported")
    packed = linear(b, x, b.transpose(weights, (1, 0)), bias)
    widths = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    q, k, v = (split_heads(b, part, num_heads) for part in _parts(b, packed, widths))
    if past:
        k, v = (
            b.concat([b.squeeze(b.slice(past, 0, i, i + 1), 0), new], 2)
            for i, new in enumerate((k, v))
        )
    start = k.shape[2] - q.shape[2] if unidirectional else None
    y = _attend(
        b, q, k, v, mask, attention_bias, causal_from=start, scale=scale, fill=mask_filter_value
    )
    return y, b.concat([b.unsqueeze(k, 0), b.unsqueeze(v, 0)], 0) if b.wants(1) else None


@builder("MultiHeadAttention", domain="com.microsoft", limits=f"{_MASKS}; unpacked inputs")
def multi_head_attention(
    b: Emitter,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Tensor, ...]:
    require(query.rank == 3 and key.rank == value.rank <= 4, "packed inputs are not supported")
    if bias:
        width = query.shape[2]
        shifts = _parts(b, bias, [width, width, bias.size - 2 * width])
        query = add(b, query, shifts[0])
        if key.rank == 3:  # Keys and values that come with their heads apart have theirs already.
            key, value = add(b, key, shifts[1]), add(b, value, shifts[2])
    q, k, v = (split_heads(b, x, num_heads) for x in (query, key, value))
    require(not unidirectional or k.shape[2] == q.shape[2], "causal cross attention is ambiguous")
    if past_key and past_value:
        k, v = b.concat([past_key, k], 2), b.concat([past_value, v], 2)
    start = k.shape[2] - q.shape[2] if unidirectional else None
    y = _attend(
        b, q, k, v, mask, attention_bias, causal_from=start, scale=scale, fill=mask_filter_value
    )
    return y, k, v


@builder(
    "GroupQueryAttention",
    domain="com.microsoft",
    limits="a float cache; no sinks, smoothing or norms; total_sequence_length is a fixed input "
    "unless the cache is one buffer",
)
def group_query_attention(
    b: Emitter,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    last_positions: Tensor | None = None,
    total_sequence_length: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    **others: object,
) -> tuple[Tensor, ...]:
    for name, given in others.items():
        require(
            name.endswith("_epsilon") or given in _NEUTRAL.get(name, ()),
            f"attribute '{name}' is not supported",
        )
    if last_positions is None or total_sequence_length is None:
        raise Unsupported("the sequence lengths are missing")
    if key is None or value is None:
        width = query.shape[2] // (num_heads + 2 * kv_num_heads)
        query, key, value = _parts(b, query, [n * width for n in (num_heads, *[kv_num_heads] * 2)])
    q = split_heads(b, query, num_heads)
    k, v = split_heads(b, key, kv_num_heads), split_heads(b, value, kv_num_heads)
    tokens, is_known = q.shape[2], total_sequence_length.is_constant
    total = int(total_sequence_length.value.item()) if is_known else 0  # Else it fits the buffer.
    require(k.shape[2] == tokens and (past_key or total == tokens), "the lengths do not fit")
    keys, last = max(total, past_key.shape[2] if past_key else 0), per_sequence(b, last_positions)
    # A first prompt starts at 0, and may be padded at its end.
    start = b.constant([[[[0]]]], INT32) if total == tokens else add(b, last, 1 - tokens)
    if not is_known:
        require(keys >= tokens and not position_ids, "the lengths do not fit")
        start = b.onnx.Max(start, b.scalar(0, like=start))
    positions = add(b, counting(b, tokens, 2), start)
    if do_rotary:
        require(not position_ids or position_ids.rank == 2, "position_ids must have two axes")
        rows = (
            position_ids if position_ids and total != tokens else b.reshape(positions, (-1, tokens))
        )
        require(not position_ids or total != tokens, "position_ids for a first prompt is ambiguous")
        tables = b.onnx.Gather(cos, rows), b.onnx.Gather(sin, rows)
        q, k = (rotated(b, x, *tables, interleaved=bool(rotary_interleaved)) for x in (q, k))
    k, v = (_cached(b, old, new, start, keys) for old, new in ((past_key, k), (past_value, v)))

    if not local_window_size:  # A window of no keys.
        return merge_heads(b, b.full((*q.shape[:3], v.shape[3]), 0, q.dtype)), k, v
    reach = local_window_size - 1 if local_window_size > 0 else -1
    conditions = [
        *band(b, positions, keys, reach, 0),
        b.onnx.LessOrEqual(counting(b, keys, 3), last),
    ]
    bias = bias and padded_on(b, bias, 3, 0, keys - bias.shape[3])
    scores = soft_capped(b, scores_of(b, q, k, scale), softcap)
    weights = b.onnx.Softmax(add(b, scores, bias_of(b, conditions, bias, lowest(b, q), like=q)))
    return merge_heads(b, grouped_product(b, weights, v)), k, v


# The values of GroupQueryAttention's other attributes that change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "causal": (1,),
    "k_quant_type": ("NONE",),
    "kv_cache_bit_width": (0,),
    "qk_output": (0,),
    "sliding_window_cache": (0,),
    "smooth_softmax": (-1, 0),
    "v_quant_type": ("NONE",),
}


def _cached(b: Emitter, past: Tensor | None, new: Tensor, start: Tensor, length: int) -> Tensor:
    """The cache up to `start`, then the new rows, then zeros."""
    if past is None or (start.is_constant and not start.value.any()):
        return padded_on(b, new, 2, 0, length - new.shape[2])
    require(past.dtype == new.dtype, "a quantized cache is not supported")
    slots = counting(b, length, 2)
    chosen = b.onnx.Equal(slots, add(b, counting(b, new.shape[2], 3), start))
    placed = b.onnx.MatMul(b.cast(chosen, new.dtype), new)
    kept = padded_on(b, past, 2, 0, length - past.shape[2])
    y: Tensor = b.onnx.Where(b.onnx.Less(slots, start), kept, placed)
    return y
