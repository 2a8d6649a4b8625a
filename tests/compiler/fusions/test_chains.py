"""Results that fit half precision, by way of values that do not."""

import numpy as np
import pytest
from support import Model, check, check_declined, normal, plan_of

WIDE = np.linspace(-60, 60, 64, dtype="f").reshape(4, 16)


def guarded(m, x):
    y = m.Log(m.Add(m.Exp(x), 1.0))
    return m.Where(m.Equal(y, np.inf), x, y)


@pytest.mark.parametrize(
    "build",
    [
        guarded,
        lambda m, x: m.Log(m.Add([[[1.0]]], m.Transpose(m.Exp(x)))),
        lambda m, x: m.Log(m.Flatten(m.Add(m.Exp(x), 1e-10), axis=0)),
        lambda m, x: m.Log(m.Sum(m.Exp(x), m.Exp(m.Neg(x)))),
    ],
)
def test_softplus(backend, build):
    m = Model()
    build(m, m.input(WIDE))
    check(m, atol=0.01, backend_type=backend)


@pytest.mark.parametrize(
    ("opset", "floor"),
    [
        (21, lambda m, x: m.Clip(x, 1e-10, np.inf)),
        (21, lambda m, x: m.Clip(x, 1e-30, 100.0)),
        (21, lambda m, x: m.Transpose(m.Max([[1e-12]], x))),
        (10, lambda m, x: m.Clip(x, min=1e-10)),
    ],
)
def test_log_of_a_tiny_floor(backend, opset, floor):
    m = Model(opset)
    m.Log(floor(m, m.input(np.float32([-1, 0, 2**-20, 0.5, 300]))))
    check(m, atol=0.01, backend_type=backend)


@pytest.mark.parametrize(
    "scale",
    [
        lambda m, q, k: m.Div(m.MatMul(q, m.Transpose(k)), 16.0),
        lambda m, q, k: m.Mul(1e-4, m.Flatten(m.Einsum(q, k, equation="id,jd->ij"), axis=0)),
        lambda m, q, k: m.Softmax(m.Mul(m.MatMul(q, m.Transpose(k)), 1 / 16)),
        lambda m, q, k: m.Div(m.ReduceSum(m.Mul(m.Add(q, k), 8.0), [1]), 100.0),
        lambda m, q, k: m.Mul(m.MatMul(m.Add(q, k), np.full((256, 8), 8, "f")), 1e-3),
        lambda m, q, k: m.Gemm(q, k, alpha=1 / 16, transB=1),
        lambda m, q, k: m.FusedMatMul(q, k, alpha=1 / 16, transB=1, domain="com.microsoft"),
    ],
)
def test_a_scale_after_a_product(scale):
    m = Model()
    scale(
        m,
        m.input(normal(8, 256) + 40),
        m.input(np.arange(30, 38, dtype="f")[:, None].repeat(256, 1)),
    )
    check(m)


@pytest.mark.parametrize("shift", [2.0**-4, 2.0**-10])
def test_factors_around_a_product_stay_on_their_sides(shift):
    m, weights = Model(), normal(64, 64)
    x = m.Mul(m.MatMul(m.input(normal(8, 64, scale=1000)), weights), shift)
    y = m.MatMul(m.Relu(m.Add(m.MatMul(x, weights), x)), weights / 8)
    m.Mul(m.Mul(y, 1 / 128), 1 / shift)
    check(m)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_large_bias_of_the_keys(optimize, is_shared):
    m, large = Model(), np.where(np.arange(32) % 16 == 0, 300, 0).astype("f")
    x, weights = m.input(normal(32, 32)), normal(32, 32, scale=0.1) * (large == 0)
    keys = m.Add(m.MatMul(x, weights), large if is_shared else large[:, None] / 8)
    heads = [m.Reshape(each, [32, 2, 16]) for each in (m.Add(x, large * is_shared), keys)]
    scores = m.MatMul(m.Transpose(heads[0], perm=[1, 0, 2]), m.Transpose(heads[1], perm=[1, 2, 0]))
    m.Softmax(m.Div(scores, 4.0 if is_shared else 64.0))
    check(m, optimize=optimize, rtol=0.02)


def test_a_large_offset_before_a_sigmoid_is_no_moderate_mask():
    m = Model()
    m.Sigmoid(m.Add(m.input(np.float32([0, 40000, 60000])), -1e5))
    check(m)


def peaks(m):
    scores = np.zeros((3, 32400), "f")
    scores[range(3), [32219, 20339, 2159]] = 1
    return m.Cast(m.ArgMax(m.input(scores), axis=1), to=1)


@pytest.mark.parametrize("rounded", [lambda m, x: m.Cast(x, to=6), lambda m, x: m.Floor(x)])
def test_the_row_of_a_large_index(rounded):
    m = Model()
    rounded(m, m.Div(m.Flatten(peaks(m)), 180.0))
    check(m, rtol=0, atol=0)


@pytest.mark.parametrize(
    "use",
    [
        lambda m, x: m.Identity(x),
        lambda m, x: m.Sub(x, m.Mul(m.Floor(m.Div(x, 180.0)), 180.0)),
        lambda m, x: m.Mod(x, 180.0, fmod=1),
    ],
)
def test_other_arithmetic_on_a_large_index_is_left_to_the_cpu(use):
    m = Model()
    use(m, peaks(m))
    session = check_declined(m, "large index", rtol=0, atol=0)
    assert all(r.node.op != "ArgMax" or "index" not in str(r) for r in plan_of(session).refusals)


def test_an_index_as_a_fraction_stays_on_the_npu():
    m = Model()
    m.Div(peaks(m), 32400.0)
    check(m)


@pytest.mark.parametrize("spacing", [lambda m, x: 4096.0, lambda m, x: m.ReduceMax(x, keepdims=0)])
def test_boxes_shifted_by_class(spacing):
    m = Model()
    boxes = m.Relu(m.input(np.float32([[600, 600, 610, 610], [601, 601, 611, 611], [0, 0, 9, 9]])))
    shifts = m.Mul(m.Cast(m.input(np.int64([70, 70, 3])), to=1), spacing(m, boxes))
    shifted = m.Unsqueeze(m.Add(m.Unsqueeze(shifts, [1]), boxes), [0])
    m.NonMaxSuppression(shifted, m.input(np.float32([[[0.9, 0.8, 0.7]]])), [10], [0.5])
    check_declined(m, "shifted by class")
