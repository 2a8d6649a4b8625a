"""Results that differ from the CPU provider's, and are right. CPU fallback is disabled."""

import numpy as np
import pytest
from support import Model, normal, open_session, reference, single

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.ir.sqnr import sqnr

pytestmark = pytest.mark.filterwarnings("error::qnn_ep.QnnWarning")


def passes(m, status="passed"):
    """The first output, and the CPU provider's."""
    session = open_session(m)
    results = session.run(None, m.feed)
    assert [p.check for p in provider_of(session).state().partitions] == [status]
    return results[0], reference(m)[0]


def near_ties(rows, columns):
    return (1 + np.random.default_rng(0).random((rows, columns)) / 500).astype("f4")


DECISIONS = {
    "argmax": lambda m, x: m.ArgMax(x, axis=1),
    "top k": lambda m, x: m.output(m.TopK(x, [5], outputs=2)[1]),
    "routing": lambda m, x: m.Gather(normal(16, 8), m.ArgMax(x, axis=1)),
}


@pytest.mark.parametrize("name", DECISIONS)
@pytest.mark.parametrize("is_computed", [False, True])
def test_near_ties_may_fall_either_way(name, is_computed):
    m = Model()
    x = m.input(near_ties(32, 16))
    DECISIONS[name](m, m.Sqrt(x) if is_computed else x)
    got, want = passes(m)
    assert sqnr(want, got) < 20


def test_a_comparison_may_flip_at_its_threshold():
    got, want = passes(single("Greater", np.float32([*range(20), 0.30001]), 0.3))
    assert (got != want).sum() == 1


def test_a_wrong_argmax_is_no_tie(user_builder):
    user_builder("ArgMax")(lambda b, x, **attributes: b.onnx.ArgMin(x, **attributes))
    m = Model()
    m.ArgMax(m.Sqrt(m.input(np.abs(normal(32, 16)))), axis=1)
    with pytest.raises(Exception, match="only the CPU is right for ArgMax"):
        passes(m)


@pytest.mark.parametrize(("masked", "least_db"), [(-1e4, 40), (-1e9, -np.inf)])
def test_rows_whose_every_key_is_masked_count_only_if_float32_keeps_them(masked, least_db):
    m, mask = Model(), np.triu(np.full((16, 16), masked, "f4"), 1)
    mask[:8] = masked
    scores = m.MatMul(m.input(normal(16, 16, scale=4)), m.input(normal(16, 16, seed=1)))
    m.MatMul(m.Softmax(m.Add(scores, m.input(mask))), normal(16, 8))
    got, want = passes(m)
    assert sqnr(want[8:], got[8:]) > 40
    assert sqnr(want, got) > least_db


def test_a_deep_8_bit_network_is_as_noisy_on_the_cpu():
    m, encoding = Model(), (0.05, np.uint8(128))
    x = m.qdq(m.input(normal(16, 64)), *encoding)
    for layer in range(12):
        w = m.DequantizeLinear((normal(64, 64, seed=layer) * 30).astype("i1"), 0.008, np.int8(0))
        x = m.qdq(m.Tanh(m.qdq(m.MatMul(x, w), *encoding)), *encoding)
    got, want = passes(m)
    assert sqnr(want, got) < 30


def test_the_cpu_providers_own_rounding_of_activations_is_not_the_standard():
    m, x = Model(), normal(8, 64)
    x[0, 0] = 2000  # It swallows the range that is found at run time.
    stored, scale, zero = m.DynamicQuantizeLinear(m.input(x), outputs=3)
    w = (normal(64, 8) * 30).astype("i1")
    w[0] = 0
    m.Mul(m.Cast(m.MatMulInteger(stored, w, zero), to=1), m.Mul(scale, 0.01))
    got, want = passes(m)
    assert sqnr(want, got) < 10 < 50 < sqnr(x @ w * 0.01, got)


def test_a_result_that_is_all_nan_proves_nothing():
    passes(single("Sqrt", np.full(8, -1, "f4")), "untried")


def test_per_tensor_weights_are_rounded_afresh_in_a_channel_with_a_large_one():
    m, x = Model(), normal(64, 256)
    x[3, 0] = 60  # As the outliers of a transformer's activations.
    weights = (normal(256, 256, scale=2) + 40).round().astype("u1")
    weights[0], weights[1, :2] = 41, 255
    w = m.DequantizeLinear(weights, 0.01, np.uint8(40))
    y = m.MatMul(m.qdq(m.input(x), 0.002, np.uint16(32768)), w)
    m.qdq(y, 0.0005, np.uint16(32768))
    got, want = passes(m)
    assert np.abs(got - want)[3, :2].min() > 0.2 > 50 * np.abs(got - want)[:, 2:].max()


@pytest.mark.parametrize("is_beside_boxes", [False, True])
def test_a_probability_near_zero_is_right_to_a_few_places(is_beside_boxes):
    m = Model()
    x = m.input(normal(8, 64))
    scores = m.Sigmoid(m.Add(m.MatMul(x, normal(64, 2, scale=0.1)), -16.0))
    if is_beside_boxes:
        m.Concat(m.MatMul(x, normal(64, 4, scale=30)), scores, axis=1)
    got, want = (y[:, -2:] for y in passes(m))
    assert sqnr(want, got) < 20
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_an_element_that_is_small_by_chance_is_no_channel_because_its_row_repeats():
    m, w = Model(), normal(256, 512, scale=0.5)
    x = np.tile(normal(256), (16, 1))
    w[:, :4] -= np.outer(x[0], x[0] @ w[:, :4] - 0.002) / (x[0] @ x[0])
    m.MatMul(m.input(x), w)
    got, want = passes(m)
    assert sqnr(want[:, :4], got[:, :4]) < 12 < 50 < sqnr(want, got)


@pytest.mark.parametrize("last", ["MatMul", "ReduceSum"])
def test_a_lone_logit_may_be_near_zero_by_chance(last):
    m = Model()
    x = m.Gelu(m.MatMul(m.input(normal(1, 64)), normal(64, 64, scale=0.2)))
    y = m.MatMul(x, normal(64, 1)) if last == "MatMul" else m.ReduceSum(m.Mul(x, normal(64)), [1])
    m.Add(y, 1e-3 - reference(m)[0])
    got, want = passes(m)
    assert sqnr(want, got) < 20
    np.testing.assert_allclose(got, want, atol=0.03)


def test_a_lone_sum_of_huge_terms_is_still_repaired():
    m, w = Model(), normal(64, 1)
    m.MatMul(m.input(2000 + normal(1, 64, seed=1, scale=0.1)), w - w.mean())
    with pytest.warns(qnn_ep.QnnWarning, match="failed its check"):
        (got,) = open_session(m, allow_cpu=True).run(None, m.feed)
    np.testing.assert_allclose(got, reference(m)[0], atol=0.01)
