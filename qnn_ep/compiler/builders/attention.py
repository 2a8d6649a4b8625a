"""ONNX's attention operators, and rotary embedding."""

from __future__ import annotations

from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.attention import (
    band,
    bias_of,
    counting,
    grouped_product,
    levelled,
    lowest,
    merge_heads,
    per_sequence,
    rotated,
    scores_of,
    soft_capped,
    split_heads,
    without_masked_rows,
)
from qnn_ep.compiler.toolkit.maths import add, multiply, padded_on, require_float, subtract
from qnn_ep.ir.tensor import BOOL

MAX_UNROLLED_TOKENS = 256


@builder("Attention", limits="masked scores (output mode 2) only with a plain float mask")
def attention(
    b: Emitter,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, ...]:
    q = split_heads(b, query, q_num_heads)
    k, v = split_heads(b, key, kv_num_heads), split_heads(b, value, kv_num_heads)
    positions, conditions = counting(b, q.shape[2], 2), []
    if past_key and past_value:
        ambiguous = is_causal and q.shape[2] == 1 < k.shape[2]
        require(not ambiguous, "ONNX and the CPU provider mask one query differently")
        positions = add(b, positions, past_key.shape[2])
        k, v = b.concat([past_key, k], 2), b.concat([past_value, v], 2)
    keys = k.shape[2]
    if lengths:
        require(not past_key, "nonpad_kv_seqlen does not go with a past")
        lengths = per_sequence(b, lengths)
        positions = add(b, add(b, positions, -q.shape[2]), lengths)
        conditions.append(b.onnx.Less(counting(b, keys, 3), lengths))
    conditions += band(b, positions, keys, left_window_size, 0 if is_causal else right_window_size)
    if mask:
        require(mask.dtype == BOOL or mask.is_float, "the mask must be boolean or float")
        if mask.dtype == BOOL:
            conditions.append(b.onnx.Pad(mask, [0, keys - mask.shape[-1]], None, [-1]))
            mask = None
        elif mask.shape[-1] < keys:
            conditions.append(b.onnx.Less(counting(b, keys, 3), b.constant(mask.shape[-1], "i4")))
            mask = padded_on(b, mask, -1, 0, keys - mask.shape[-1])
    mask = mask and b.cast(mask, q.dtype)
    bias = bias_of(b, conditions, mask, lowest(b, q), like=q)
    shown = qk_matmul_output_mode if b.wants(3) else None
    require(shown != 2 or bias is mask, "the masked scores would hold minus infinity")

    stages = [scores_of(b, q, k, scale)]
    stages.append(soft_capped(b, stages[0], softcap))
    stages.append(add(b, stages[1], bias))
    weights = b.onnx.Softmax(add(b, stages[1], bias and levelled(b, bias)) if mask else stages[2])
    stages.append(without_masked_rows(b, weights, bias))
    y = without_masked_rows(b, grouped_product(b, b.cast(weights, v.dtype), v), bias)
    y = b.cast(y, q.dtype)
    return merge_heads(b, y) if query.rank == 3 else y, k, v, stages[shown or 0]


@builder("RotaryEmbedding")
def rotary_embedding(
    b: Emitter,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(b, x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    tables = (b.onnx.Gather(table, positions) if positions else table for table in (cos, sin))
    cos, sin = (b.slice(table, -1, 0, pairs) for table in tables)
    require(cos.rank == 3 and cos.shape[2] == pairs, "the caches do not fit the rotary dimension")
    y = rotated(b, heads, cos, sin, interleaved=bool(interleaved))
    return merge_heads(b, y) if x.rank == 3 else y


@builder("RotaryEmbedding", domain="com.microsoft", limits="no packed batching; scale 1")
def contrib_rotary_embedding(
    b: Emitter,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    require(not is_packed_batching and scale == 1, "packed batching and scale are not supported")
    if positions.rank < 2:  # The position of the first token.
        steps = b.constant([range(x.shape[-2])], positions.dtype)
        positions = add(b, steps, positions)
    return rotary_embedding(
        b,
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads or x.shape[-1] // (2 * cos.shape[1]),
        rotary_embedding_dim=rotary_embedding_dim,
    )


@builder("LinearAttention", limits=f"at most {MAX_UNROLLED_TOKENS} tokens, which are unrolled")
def linear_attention(
    b: Emitter,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
) -> tuple[Tensor | None, ...]:
    require_float(query)
    tokens, heads = query.shape[1], v_num_heads or kv_num_heads
    require(0 < tokens <= MAX_UNROLLED_TOKENS, f"1 to {MAX_UNROLLED_TOKENS} tokens are unrolled")
    fits = ("gated" in update_rule, "delta" in update_rule) == (bool(decay), bool(beta))
    require(fits, "decay and beta do not fit the update rule")
    q, k = split_heads(b, query, q_num_heads), split_heads(b, key, kv_num_heads)
    v, q = split_heads(b, value, heads), multiply(b, q, scale or q.shape[3] ** -0.5)
    if heads != kv_num_heads:
        shared = [head * kv_num_heads // heads for head in range(heads)]
        q, k = b.take(q, shared, 1), b.take(k, shared, 1)
    decay = decay and b.emit(Op.ElementWiseExp, split_heads(b, b.cast(decay, q.dtype), heads))
    beta = beta and split_heads(b, b.cast(beta, q.dtype), beta.shape[2])
    shape = q.shape[0], heads, k.shape[3], v.shape[3]
    state = b.cast(past, q.dtype) if past else b.full(shape, 0, q.dtype)

    outputs, states = [], []
    for t in range(tokens):
        row, update = b.slice(k, 2, t, t + 1), b.slice(v, 2, t, t + 1)
        if decay:
            state = multiply(b, state, b.reshape(b.slice(decay, 2, t, t + 1), (*shape[:2], -1, 1)))
        if beta:
            error = subtract(b, update, b.onnx.MatMul(row, state))
            update = multiply(b, error, b.slice(beta, 2, t, t + 1))
        state = add(b, state, multiply(b, b.reshape(row, (*shape[:3], 1)), update))
        outputs.append(grouped_product(b, b.slice(q, 2, t, t + 1), state))
        states.append(b.unsqueeze(state, 1))
    dtype = (past or q).dtype
    history = b.cast(b.concat(states, 1), dtype) if b.wants(2) else None
    return merge_heads(b, b.concat(outputs, 2)), b.cast(state, dtype), history
