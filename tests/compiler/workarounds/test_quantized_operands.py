"""The rules for ranks and indices also meet quantized tensors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check, normal
from support.draw import any_axis, broadcastable, generators, shapes

ZERO_POINTS = [np.uint8(128), np.uint16(32768)]
STEP = 0.125


def quantized(m, rng, shape, zero):
    stored = np.asarray(rng.integers(-30, 30, shape) + int(zero), zero.dtype)
    return m.DequantizeLinear(m.input(stored), STEP, zero)


@given(zero=st.sampled_from(ZERO_POINTS), shape=shapes(3, 7), rng=generators)
def test_quantized_operators_on_many_axes(zero, shape, rng):
    m, axis = Model(), any_axis(rng, len(shape))
    x, y = (quantized(m, rng, size, zero) for size in (shape, broadcastable(rng, shape)))
    picks = rng.integers(0, shape[axis], 3)
    choices = [
        lambda: m.Add(x, y),
        lambda: m.Max(x, y),
        lambda: m.Transpose(x, perm=rng.permutation(len(shape)).tolist()),
        lambda: m.Slice(x, [-1], [-99], [axis], [-2]),
        lambda: m.Expand(y, shape),
        lambda: m.Gather(x, m.input(picks), axis=axis),
        lambda: m.ReduceMax(x, [axis]),
        lambda: m.Concat(x, x, axis=axis),
    ]
    for index in rng.choice(len(choices), 2, False):
        m.output(m.qdq(choices[index](), STEP, zero))
    check(m)


@pytest.mark.parametrize("zero", ZERO_POINTS, ids=lambda zero: zero.dtype.name)
def test_quantized_gather_of_short_rows(zero):
    m, rng = Model(), np.random.default_rng(0)
    picks = m.input(rng.integers(0, 18, 300))
    for width in (1, 2, 4, 8, 16, 32):
        m.qdq(m.Gather(m.qdq(m.input(normal(18, width)), STEP, zero), picks), STEP, zero)
    check(m, atol=STEP * 1.1)


@pytest.mark.parametrize("zero", ZERO_POINTS, ids=lambda zero: zero.dtype.name)
def test_quantized_searches_keep_the_order_of_ties(zero):
    m = Model()
    x = quantized(m, np.random.default_rng(0), (3, 200), zero)
    top, _ = m.TopK(x, [20], outputs=2)
    m.qdq(top, STEP, zero)
    m.ArgMax(x, axis=1)
    m.ArgMin(x, axis=0)
    check(m)
