import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check, check_declined, normal, reference, single

from qnn_ep.api import provider_of
from qnn_ep.ir.sqnr import sqnr

MS = "com.microsoft"
small, flags = st.integers(1, 3), st.integers(0, 1)


def booleans(*shape):
    return normal(*shape, seed=7) > -0.4


def operand(data, m, array):
    return array if data.draw(st.booleans()) else m.input(array)


@given(st.data(), small, small, small, st.integers(1, 9), flags, st.sampled_from([0.0, 0.0, 2.0]))
def test_attention(backend, data, batch, groups, shared, queries, causal, softcap):
    m, heads, new = Model(24), groups * shared, data.draw(st.integers(1, 9))
    cache = data.draw(st.sampled_from([None, "past", "lengths"]))
    q, k, v = (
        normal(batch, heads, queries, 8),
        normal(batch, groups, new, 8, seed=1),
        normal(batch, groups, new, 4),
    )
    attributes = {"is_causal": causal, "softcap": softcap}
    if data.draw(st.booleans()):
        q, k, v = (x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in (q, k, v))
        attributes |= {"q_num_heads": heads, "kv_num_heads": groups}
    shape = (
        *data.draw(st.sampled_from([(), (batch, 1), (batch, heads)])),
        queries,
        new + 3 * (cache == "past"),
    )
    infinite = np.where(booleans(*shape), 0, -np.inf).astype("f4")
    mask = data.draw(st.sampled_from([None, booleans(*shape), normal(*shape), infinite]))
    inputs = [*map(m.input, (q, k, v)), None if mask is None else operand(data, m, mask)]
    if cache == "past":
        inputs += [m.input(normal(batch, groups, 3, width)) for width in (8, 4)]
    elif cache:
        lengths = [data.draw(st.integers(1, new)) for _ in range(batch)]
        inputs += [None, None, operand(data, m, np.array(lengths))]
    m.Attention(*inputs, outputs=3 if cache == "past" else 1, **attributes)
    if cache == "past" and causal and queries == 1 < new:
        check_declined(m, "mask one query", backend_type=backend)
    else:
        check(m, backend_type=backend)


@pytest.mark.parametrize("mode", range(4))
def test_attention_shows_its_scores(backend, mode):
    operands = *(normal(1, 2, 4, 8, seed=seed) for seed in range(3)), normal(4, 4)
    attributes = {"qk_matmul_output_mode": mode, "softcap": 1.5, "outputs": ["y", "", "", "scores"]}
    check(single("Attention", *operands, inputs=4, opset=24, **attributes), backend_type=backend)


@given(
    st.data(),
    small,
    flags,
    st.sampled_from([0, 4]),
    st.sampled_from([3, 4]),
    st.sampled_from(["", "bare", MS]),
)
def test_rotary_embedding(backend, data, batch, interleaved, partial, rank, form):
    m = Model(23)
    x = m.input(normal(batch, 2, 5, 8) if rank == 4 else normal(batch, 5, 16))
    ids = np.random.default_rng(0).integers(0, 12, (batch, 5))
    cos, sin = (f(normal(12, (partial or 8) // 2)) for f in (np.cos, np.sin))
    if form == MS:
        inputs = operand(data, m, data.draw(st.sampled_from([ids, np.array([3])]))), cos, sin
    else:
        inputs = (m.input(cos[ids]), sin[ids]) if form else (cos, sin, operand(data, m, ids))
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": partial, "num_heads": 2}
    m.RotaryEmbedding(x, *inputs, domain=MS if form == MS else "", **attributes)
    check(m, backend_type=backend)


def padding_masks(batch, queries, keys):
    """The first key always takes part."""
    masks = [booleans(batch, keys).astype("i4"), booleans(batch, queries, keys).astype("i4")]
    for mask in masks:
        mask[..., 0] = 1
    return st.sampled_from([None, *masks, np.arange(batch, dtype="i4") % keys + 1])


@given(st.data(), small, st.integers(1, 5), flags, flags, flags)
def test_multi_head_attention(backend, data, batch, queries, causal, cached, biased):
    m, new = Model(), queries if causal or cached else 6
    keys = new + 3 * cached
    mask = data.draw(padding_masks(batch, queries, keys))
    inputs = [m.input(normal(batch, n, 16, seed=i)) for i, n in enumerate((queries, new, new))]
    inputs += [normal(48) if biased else None, None if mask is None else m.input(mask)]
    inputs.append(m.input(normal(1, 2, queries, keys)) if data.draw(st.booleans()) else None)
    inputs += [m.input(normal(batch, 2, 3, 8, seed=seed)) for seed in range(2 * cached)]
    m.MultiHeadAttention(
        *inputs, domain=MS, num_heads=2, unidirectional=causal, outputs=1 + 2 * cached
    )
    check(m, backend_type=backend)


@given(st.data(), small, st.integers(1, 5), flags, flags)
def test_packed_attention(backend, data, batch, queries, causal, cached):
    m = Model()
    mask = data.draw(padding_masks(batch, queries, queries + 3 * cached))
    inputs = [m.input(normal(batch, queries, 16)), normal(16, 48, scale=0.2), normal(48, scale=0.2)]
    inputs += [
        None if mask is None else m.input(mask),
        m.input(normal(2, batch, 2, 3, 8)) if cached else None,
    ]
    m.Attention(*inputs, domain=MS, num_heads=2, unidirectional=causal, outputs=1 + cached)
    check(m, backend_type=backend)


@given(
    st.sampled_from([(1, 5, 0), (1, 3, 4), (2, 1, 6), (2, 4, 0)]),
    flags,
    flags,
    flags,
    flags,
    st.sampled_from([-1, 0, 2]),
)
def test_group_query_attention(backend, sizes, roomy, packed, rotary, interleaved, window):
    m, (batch, tokens, cached) = Model(), sizes
    q, k, v = (normal(batch, tokens, width, seed=i) for i, width in enumerate((64, 32, 32)))
    inputs = (
        [m.input(np.concatenate([q, k, v], 2)), None, None]
        if packed
        else [*map(m.input, (q, k, v))]
    )
    room = 12 if roomy else cached
    inputs += [
        m.input(normal(batch, 2, room, 16, seed=seed)) if room else None for seed in range(2)
    ]
    last = cached + tokens - 1 - np.arange(batch, dtype="i4") * 2 * (tokens == 1)
    inputs += [m.input(last), np.int32(cached + tokens)]
    inputs += [f(normal(12, 8)) for f in (np.cos, np.sin)] if rotary else []
    attributes = {
        "do_rotary": rotary,
        "rotary_interleaved": interleaved,
        "local_window_size": window,
    }
    m.GroupQueryAttention(*inputs, domain=MS, num_heads=4, kv_num_heads=2, outputs=3, **attributes)
    check(m, backend_type=backend)


def test_a_total_length_that_is_an_input():
    operands = (
        *(normal(1, 2, 32, seed=seed) for seed in range(3)),
        None,
        None,
        np.int32([1]),
        np.int32(2),
    )
    attributes = {"num_heads": 2, "kv_num_heads": 2, "outputs": 3}
    model = single("GroupQueryAttention", *operands, inputs=7, domain=MS, **attributes)
    check(model)


def test_lengths_that_are_inputs_need_one_graph_for_a_buffer():
    caches = [normal(1, 2, 12, 16, seed=seed) for seed in (3, 4)]
    operands = *(normal(1, 1, 32, seed=seed) for seed in range(3)), *caches
    attributes = {"num_heads": 2, "kv_num_heads": 2, "outputs": 3, "domain": MS}
    m = single("GroupQueryAttention", *operands, np.int32([4]), np.int32(5), inputs=7, **attributes)
    session, (*_, last, total) = check(m), m.feed
    for length in (2, 9, 12):
        feed = m.feed | {last: np.int32([length - 1]), total: np.array(length, "i4")}
        assert sqnr(reference(m, feed)[0], session.run(None, feed)[0]) > 45
    assert provider_of(session).state().compilations == 1


@given(st.sampled_from(["linear", "gated", "delta", "gated_delta"]), small, small, flags, flags)
def test_linear_attention(backend, rule, tokens, shared, cached, fine):
    operands = [
        normal(2, tokens, 8 * shared),
        normal(2, tokens, 8, seed=1, scale=0.5),
        normal(2, tokens, 6),
    ]
    operands.append(normal(2, 2, 4, 3) if cached else None)
    operands.append(-abs(normal(2, tokens, 8 if fine else 2)) if "gated" in rule else None)
    operands.append(abs(normal(2, tokens, 1 + fine, scale=0.4)) if "delta" in rule else None)
    attributes = {"q_num_heads": 2 * shared, "kv_num_heads": 2, "update_rule": rule, "outputs": 2}
    check(
        single("LinearAttention", *operands, inputs=6, opset=27, **attributes), backend_type=backend
    )
