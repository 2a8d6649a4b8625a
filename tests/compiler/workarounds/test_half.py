"""Constants that half precision cannot hold."""

import numpy as np
import pytest
from support import Model, check, check_declined, normal, single
from support.faults import Fault, each_fault, floats

LOWEST = float(np.finfo(np.float32).min)
KEEP = np.array([[[[1, 1, 1, 1, 1, 0, 0, 0]]]])


def attend(m, masked):
    q, k, v = (m.input(normal(1, 2, 8, 8, seed=seed)) for seed in range(3))
    scores = m.Mul(m.MatMul(q, m.Transpose(k, perm=[0, 1, 3, 2])), 8**-0.5)
    m.MatMul(m.Softmax(masked(scores)), v)
    return m


def test_attention_mask_float_min(backend):
    m = Model()
    penalty = m.Mul(m.Sub(1.0, m.Cast(m.input(KEEP), to=1)), LOWEST)
    check(attend(m, lambda scores: m.Add(scores, penalty)), backend_type=backend)


@pytest.mark.parametrize("fill", [LOWEST, -np.inf, -1e9, -1e5])
def test_masks_of_every_form(backend, fill):
    forms = [
        lambda m, scores: m.Where(m.input(KEEP > 0), scores, fill),
        lambda m, scores: m.Add(scores, np.triu(np.full((8, 8), fill, "f4"), 1)),
        lambda m, scores: m.Add(scores, m.Unsqueeze(m.Where(m.input(KEEP[0] > 0), 0.0, fill), [1])),
        lambda m, scores: m.Max(m.Add(scores, np.where(KEEP, 0, fill).astype("f4")), LOWEST),
    ]
    for form in forms:
        m = Model()
        check(attend(m, lambda scores, m=m, form=form: form(m, scores)), backend_type=backend)


def test_a_small_fraction_of_a_mask_still_masks():
    m = Model()
    penalty = m.Mul(m.input((1 - KEEP).astype("f4") * 2**-16), LOWEST)
    check(attend(m, lambda scores: m.Add(scores, penalty)))


def test_a_mask_is_recognised_by_its_fill_value():
    mask = np.where(KEEP, 0, LOWEST).astype("f4")
    check(single("Equal", mask, LOWEST))


def test_padding_that_a_max_pool_ignores():
    m = Model()
    m.MaxPool(
        m.Pad(m.input(normal(1, 2, 6, 6) - 4), [0, 0, 0, 0, 0, 0, 1, 1], -np.inf),
        kernel_shape=[3, 3],
    )
    check(m)


@pytest.mark.parametrize(("op", "bound"), [("Min", 1e30), ("Max", -np.inf), ("Less", 1e9)])
def test_a_bound_that_nothing_reaches(op, bound):
    check(single(op, normal(8, scale=1e4), bound))


@pytest.mark.parametrize(
    "model",
    [
        single("Mul", normal(8, scale=1e-3), 1e6),
        single("Add", normal(8), 1e5),
        single("Max", normal(8), 1e5),
        single("Where", KEEP > 0, normal(8), -1e9, inputs=2),
        single("Pad", normal(8), [1, 1], -1e9),
        single("MatMul", normal(2, 8, scale=1e-3), normal(8, 4) * np.float32(1e6)),
    ],
)
def test_a_visible_huge_constant_is_declined(model):
    check_declined(model, "beyond the range")


def test_huge_constants_whose_order_matters_are_declined():
    m = Model()
    m.Softmax(m.Add(m.input(normal(3)), [1e5, 2e5, 0.0]))
    check_declined(m, "beyond the range")


def test_a_tiny_factor_is_applied_in_two_steps():
    x = normal(64, scale=1e4)
    check(single("Mul", x, 1.4e-7), atol=1e-6, rtol=2e-3)


def test_tiny_weights_are_declined():
    check_declined(
        single("MatMul", normal(2, 8, scale=1e4), normal(8, 4) * np.float32(1e-7)), "underflows"
    )


@pytest.mark.parametrize("op", ["Add", "Clip", "Max"])
def test_a_tiny_floor_under_a_logarithm(backend, op):
    m = Model()
    m.Log(m.node(op, m.input(np.float32([0, 2**-20, 2**-10, 0.5, 300])), 1e-10))
    check(m, backend_type=backend)


def test_a_constant_mask_still_equals_its_fill_value():
    m = Model()
    bias = m.Where(np.tril(np.ones((4, 4), bool), -1), 0.0, -np.inf)
    weights = m.Softmax(m.Add(m.input(normal(4, 4)), bias))
    m.Where(m.Equal(m.ReduceMax(bias, [1]), -np.inf), 0.0, weights)
    check(m)


@pytest.mark.parametrize(
    "divisor", [1e-10, -1e-10, 3e-9, floats(1, 2, 1e-10, 4), floats(1e-30, 1e-6, 1e-6, 1e-6)]
)
def test_a_divisor_whose_root_underflows_is_declined(divisor):
    check_declined(single("Div", floats(2**-20, 2**-22, -(2**-24), 0), divisor), "underflows")


@pytest.mark.parametrize("divisor", [1e-6, -4e-9, floats(1, 2, 1e-8, 4)])
def test_a_small_divisor_is_applied_in_two_steps(divisor):
    check(single("Div", floats(2**-13, 2**-14, -(2**-13), 0), divisor), atol=1e-7)


def equal_to_infinity():
    m = Model()
    m.Equal(m.ReduceMax(m.input(floats([-np.inf, -np.inf], [-np.inf, 0])), [1]), -np.inf)
    return m


FAULTS = [Fault("saturated_infinity", equal_to_infinity(), "cpu")]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)
