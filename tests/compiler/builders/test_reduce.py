import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check, check_declined, normal, plan_of, single
from support.draw import any_axis, generators, shapes, values

REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


def reduce(m, rng, kind, x):
    axes = [a - x.ndim * int(rng.integers(2)) for a in range(x.ndim) if rng.random() < 0.5]
    name, op, keepdims = m.input(x), f"Reduce{kind}", int(rng.integers(2))
    if m.opset < 13 and axes:
        return m.node(op, name, axes=axes, keepdims=keepdims)
    return m.node(op, name, *[axes] * bool(axes), keepdims=keepdims)


@given(opset=st.sampled_from([21, 11]), shape=shapes(), rng=generators)
def test_reductions_of_floats(backend, opset, shape, rng):
    m = Model(opset)
    for kind in rng.choice(REDUCTIONS, 3, False):
        x = values(rng, shape)
        if kind == "Prod":
            x = np.asarray(np.sign(x) * 2.0 ** (rng.integers(-1, 2, shape) * (x > 4)), "f4")
        reduce(m, rng, kind, np.asarray(np.abs(x) + 2) if kind in ("LogSum", "Sum", "Mean") else x)
    check(m, backend_type=backend)


@given(dtype=st.sampled_from(["i4", "i8"]), shape=shapes(), rng=generators)
def test_reductions_of_integers_are_exact(backend, dtype, shape, rng):
    m, room = Model(), 31 - int(np.prod(shape)).bit_length()
    bits = {"Sum": room, "Mean": room, "L1": room, "SumSquare": room // 2, "Max": 31, "Min": 31}
    for kind in rng.choice(list(bits), 2, False):
        reduce(m, rng, kind, values(rng, shape, dtype, bits[kind]))
    if backend == "htp" and len(shape) == 5:  # HTP cannot finalize a few of these.
        session = check(m, allow_cpu=True, keep_small_partitions=True)
        assert {refusal.stage for refusal in plan_of(session).refusals} <= {"finalize"}
    else:
        check(m, backend_type=backend)


def test_product_of_integers_and_extremes_of_booleans(backend):
    check(single("ReduceProd", np.array([[3, -7, 11, 1009, 5003]]), [1]), backend_type=backend)
    for op in ("ReduceMax", "ReduceMin"):
        check(single(op, np.tri(3, 4, dtype=bool), [0]), backend_type=backend)


@pytest.mark.parametrize("kind", [kind for kind in REDUCTIONS if kind != "Mean"])
def test_reduction_of_nothing(kind):
    check(single(f"Reduce{kind}", np.zeros((2, 0, 3), "f4"), [1]))


@pytest.mark.parametrize("scale", [1e-4, 1, 300])
@pytest.mark.parametrize("length", [64, 9000])
def test_norm_survives_the_range_of_its_squares(backend, scale, length):
    check(single("ReduceL2", normal(2, length, scale=scale), [1]), atol=0, backend_type=backend)


def test_log_sum_exp_does_not_overflow(backend):
    check(single("ReduceLogSumExp", np.zeros(70000, "f4")), backend_type=backend)
    m = Model()
    m.Log(m.ReduceSum(m.Exp(m.input(normal(4, 9, scale=20))), [1]))
    check(m, backend_type=backend)


@given(dtype=st.sampled_from(["f4", "i4", "i8"]), shape=shapes(1), rng=generators)
def test_running_sum(backend, dtype, shape, rng):
    exclusive, reverse = rng.integers(0, 2, 2).tolist()
    x, axis = values(rng, shape, dtype, 25), any_axis(rng, len(shape))
    check(single("CumSum", x, axis, exclusive=exclusive, reverse=reverse), backend_type=backend)


@given(shape=shapes(1, 5), rng=generators)
def test_running_product(backend, shape, rng):
    exclusive, reverse = rng.integers(0, 2, 2).tolist()
    x, axis = rng.uniform(0.8, 1.2, shape).astype("f2").astype("f4"), any_axis(rng, len(shape))
    model = single("CumProd", x, axis, exclusive=exclusive, reverse=reverse, opset=26)
    check(model, backend_type=backend)


def with_ties(rng, shape, dtype):
    return rng.choice(values(rng, rng.choice([3, 50]), dtype), shape)


@given(dtype=st.sampled_from(["f4", "i4", "u1"]), shape=shapes(1), rng=generators)
def test_position_of_the_extreme(backend, dtype, shape, rng):
    m = Model()
    x = m.input(with_ties(rng, shape, dtype))
    for op in ("ArgMax", "ArgMin"):
        keepdims, last = rng.integers(0, 2, 2).tolist()
        m.node(op, x, axis=any_axis(rng, len(shape)), keepdims=keepdims, select_last_index=last)
    check(m, backend_type=backend)


@given(opset=st.sampled_from([21, 11]), shape=shapes(1, 6), rng=generators)
def test_hardmax(backend, opset, shape, rng):
    x = with_ties(rng, shape, "f4")
    check(single("Hardmax", x, axis=any_axis(rng, len(shape)), opset=opset), backend_type=backend)


@given(dtype=st.sampled_from(["f4", "i8"]), shape=shapes(1, 6), rng=generators)
def test_top_k_orders_ties_by_position(backend, dtype, shape, rng):
    axis, largest = any_axis(rng, len(shape)), int(rng.integers(2))
    x, k = with_ties(rng, shape, dtype), rng.integers(1, shape[axis] + 1)
    check(single("TopK", x, [k], axis=axis, largest=largest, outputs=2), backend_type=backend)


def test_top_k_of_a_detector(backend):
    check(single("TopK", normal(1, 8400), [300], outputs=2), backend_type=backend)


def test_top_k_of_many_integers_is_declined():
    check_declined(single("TopK", np.arange(3000) + 2**30, [2], outputs=2), "too many")


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("op", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_losses_lower_through_their_expansion(backend, op, reduction):
    labels = np.array([[0, 4, -100], [2, 2, 1]])
    scores, weights = -np.abs(normal(2, 5, 3)), np.abs(normal(5))
    model = single(op, scores, labels, weights, inputs=2, reduction=reduction, ignore_index=-100)
    check(model, backend_type=backend)


@pytest.mark.parametrize("size", [2, 3])
def test_determinant_and_inverse(backend, size):
    x = normal(2, 3, size, size) + 4 * np.eye(size, dtype="f4")
    check(single("Det", x), backend_type=backend)
    check(single("Inverse", x * 256, domain="com.microsoft"), atol=4e-6, backend_type=backend)
