"""Angles that half precision cannot hold, and TensorFlow's L2 norm."""

import numpy as np
import pytest
from support import Model, check, check_declined, normal, plan_of, qnn_ops

FREQUENCIES = (10000.0 ** -np.linspace(0, 1, 32)).astype("f4")


def by_product(m, x):
    return m.Mul(m.Cast(m.Unsqueeze(x, [2]), to=1), FREQUENCIES)


def by_matmul(m, x):
    rows = m.MatMul(FREQUENCIES.reshape(1, -1, 1), m.Unsqueeze(m.Cast(x, to=1), [1]))
    return m.Transpose(rows, perm=[0, 2, 1])


def by_scaled_quotient(m, x):
    return m.Div(m.Div(m.Unsqueeze(m.Cast(x, to=1), [2]), 4.0), 1 / FREQUENCIES)


def rotary(form, positions, shape=None):
    m = Model()
    angles = form(m, m.input(positions, shape=shape))
    both = m.Concat(angles, angles, axis=2)
    m.Sin(both)
    m.Cos(both)
    return m


@pytest.mark.parametrize("shape", [None, [1, "tokens"]], ids=["static", "dynamic"])
@pytest.mark.parametrize("form", [by_product, by_matmul, by_scaled_quotient])
def test_integer_positions_are_exact_on_the_npu(backend, form, shape):
    positions = np.array([[0, 1, 255, 256, 3000, 4097, 16383, -1, -3001]])
    check(rotary(form, positions, shape), backend_type=backend, atol=5e-3, rtol=0)


def test_positions_of_four_bytes():
    """float32 has no such angles either, so the standard is float64."""
    positions = np.array([[65536, 1_000_003, 2**31 - 1, -(2**31) + 1]])
    angles = np.tile(positions[..., None] * FREQUENCIES.astype("f8"), 2)
    expected = [np.sin(angles).astype("f4"), np.cos(angles).astype("f4")]
    check(rotary(by_product, positions), expected=expected, atol=5e-3, rtol=0)


LARGE = {
    "time step": lambda m: m.Mul(m.input(np.float32([[981.0]])), FREQUENCIES),
    "running sum": lambda m: m.Mul(m.CumSum(m.input(np.full(4000, 0.05, "f4")), 0), 6.283),
    "large factor": lambda m: m.Add(m.Mul(m.input(normal(64)), 1000.0), 0.5),
    "shifted position": lambda m: m.Add(m.Cast(m.input(np.arange(3000, 3064)), to=1), 0.25),
}


@pytest.mark.parametrize("name", LARGE)
def test_other_large_angles_stay_on_the_cpu(name):
    m = Model()
    m.Sin(LARGE[name](m))
    check_declined(m, "Sin.*large angle", keep_small_partitions=True, atol=1e-3)


def test_an_angle_that_is_also_seen_is_not_reduced():
    m = Model()
    angles = by_product(m, m.input(np.array([[3000]])))
    check_declined(m.output(angles, m.Sin(angles)), "large angle", atol=1e-3)


def test_a_learned_frequency_stays_on_the_npu():
    m = Model()
    m.Sin(m.Mul(m.input(normal(4, 64)), np.exp(normal(64) - 3)))
    assert plan_of(check(m)).refusals == ()


@pytest.mark.parametrize("divides", [False, True])
def test_tensorflows_l2_norm_does_not_overflow(divides):
    m = Model()
    x = m.input(normal(4, 256, scale=100))
    root = m.Sqrt(m.Max(m.ReduceSum(m.Mul(x, x), [1]), 1e-12))
    if divides:
        m.Div(x, root)
    else:
        m.Mul(x, m.Reciprocal(root))
    assert "L2Norm" in qnn_ops(check(m))
