"""Attention in which a query may have no key at all."""

import numpy as np
import pytest
from support import Model, check, normal, plan_of, single
from support.checks import assert_outputs, reference
from support.optimizations import U16, Net

LEAST = float(np.finfo("f4").min)
Q, K, V = (normal(1, 2, 8, 16, seed=seed) for seed in range(3))
ALLOWED = np.tril(np.ones((8, 8), bool), -1)  # The first query sees nothing.


def attention(m, mask, guarded=False):
    scores = m.MatMul(m.input(Q), m.Transpose(m.input(K), perm=[0, 1, 3, 2]))
    weights = m.Softmax(m.Add(m.Mul(scores, 0.25), mask))
    m.MatMul(m.Where(m.IsNaN(weights), 0.0, weights) if guarded else weights, m.input(V))
    return m


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("fill", [-1e4, -1e9, LEAST, -np.inf])
def test_a_row_whose_every_key_is_masked(fill, is_constant):
    m = Model()
    mask = m.Where(ALLOWED if is_constant else m.input(ALLOWED), 0.0, fill)
    check(attention(m, mask, guarded=fill == -np.inf), optimize=True)


@pytest.mark.parametrize("fill", [-1e4, LEAST])
def test_multi_head_attention_with_a_sequence_that_is_all_padding(fill):
    q, k, v = (normal(2, 4, 16, seed=seed) for seed in range(3))
    operands = q, k, v, None, np.int32([[1, 1, 1, 0], [0, 0, 0, 0]])
    attributes = {"domain": "com.microsoft", "num_heads": 2, "mask_filter_value": fill}
    check(single("MultiHeadAttention", *operands, inputs=5, **attributes))


def test_a_mask_that_is_added_to_a_bias_first():
    m = Model()
    mask = m.Add(m.input(normal(1, 2, 8, 8)), m.Where(m.input(ALLOWED.T), LEAST, 0.0))
    check(attention(m, mask))


def test_a_quantized_guard_against_nan_splits_nothing():
    m = Net(U16)
    weights = m.held(m.Softmax(m.fed(2, 8, 8)), 0.0, 1.0)
    m.linear(m.held(m.Where(m.IsNaN(weights), m.constant(0.0), weights), 0.0, 1.0), 8, 8)
    assert len(plan_of(check(m)).partitions) == 1


MASKINGS = [
    lambda m, x, kept, fill: m.Add(x, m.Mul(m.Sub(1.0, m.Cast(kept, to=1)), fill)),
    lambda m, x, kept, fill: m.Add(m.Add(m.Where(kept, 0.0, fill), x), m.Tanh(x)),
    lambda m, x, kept, fill: m.Sub(x, m.Mul(-fill, m.Cast(m.Not(kept), to=1))),
]


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize(("fill", "axis"), [(-1e4, -1), (-1e4, 1), (-5e4, -1), (-1e5, -1)])
def test_any_scores_keep_their_digits_beside_a_moderate_mask(masking, fill, axis):
    m = Model()
    m.Softmax(masking(m, m.input(normal(2, 8, 8)), m.input(ALLOWED), fill), axis=axis)
    check(m, allow_cpu=masking is MASKINGS[2] and fill < -65504)  # That constant is positive.


@pytest.mark.parametrize("fill", [-1e4, -1e5])
def test_a_moderate_mask_beside_padding(fill):
    m = Model()
    x, kept = m.input(normal(8, 8), shape=[8, "keys"]), m.input(ALLOWED, shape=[8, "keys"])
    m.Softmax(MASKINGS[0](m, x, kept, fill))
    session = check(m)
    for keys in (7, 5, 6):
        feed = {name: value[:, :keys].copy() for name, value in m.feed.items()}
        assert_outputs(session, feed, reference(m, feed))
