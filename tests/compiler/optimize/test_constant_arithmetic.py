import numpy as np
import pytest
from support import Model, check, normal, qnn_ops
from support.optimizations import FLOAT, KINDS, U16, Net, check_optimization


def test_neutral_operands_are_dropped():
    m = Model()
    y = m.Mul(np.ones(8, "f4"), m.Add(m.input(normal(4, 8)), np.zeros((4, 1), "f4")))
    m.Relu(m.Div(y, 1.0))
    assert check_optimization(m, "drop_neutral")[0] == ["Relu"]


def test_zeros_that_broadcast_and_ones_that_are_divided_stay():
    m = Model()
    x = m.input(np.abs(normal(1, 8)) + 1)
    m.Add(x, np.zeros((4, 8), "f4"))
    m.Div(1.0, x)
    check_optimization(m, "drop_neutral", fires=False)


@pytest.mark.parametrize("kind", KINDS)
def test_the_scale_of_attention_moves_into_the_weights(kind):
    m = Net(kind)
    m.attention(m.fed(1, 16, 64), 16, 2, 32, mask=m.fed(16))
    on, off = check_optimization(m, "fold_scales")
    assert len(on) == len(off) - 1


def test_a_scale_moves_into_the_bias_too():
    m = Net()
    m.Mul(0.25, m.conv(m.fed(1, 8, 6, 6), 8, 8, 3, 3))
    assert "ElementWiseMultiply" not in check_optimization(m, "fold_scales")[0]


@pytest.mark.parametrize(("factor", "size"), [(8.0, 1.0), (-0.5, 1.0), (1e-3, 1e-2), (0.1, 1e-3)])
def test_a_scale_stays_if_it_could_leave_half_precision(factor, size):
    m = Model()
    m.Mul(m.MatMul(m.input(normal(4, 16, scale=8)), normal(16, 16, scale=size)), factor)
    check_optimization(m, "fold_scales", fires=False)


def test_a_scale_stays_if_the_unscaled_value_is_read():
    m = Net()
    y = m.linear(m.fed(4, 16), 16, 16)
    m.output(y, m.Mul(y, 0.5))
    check_optimization(m, "fold_scales", fires=False)


def test_a_quantized_scale_stays_if_it_changes_the_integers():
    m = Net(U16)
    y = m.held(m.MatMul(m.fed(4, 16), m.weights(16, 16, fan_in=16)), -1.0, 1.0)
    m.held(m.Mul(y, m.number(0.5)))
    check_optimization(m, "fold_scales", fires=False)


@pytest.mark.parametrize("kind", [FLOAT, U16])
def test_division_becomes_multiplication(kind):
    m = Net(kind)
    m.held(m.Div(m.fed(1, 8, 32, 64), m.number(3.0)), -2.5, 3.0)
    assert "ElementWiseDivide" not in check_optimization(m, "reciprocals")[0]


def test_division_stays_before_a_rounding():
    m = Model()
    m.Floor(m.Add(m.Div(m.input(np.arange(1024, dtype="f4")), 3.0), 1.0))
    assert qnn_ops(check(m, atol=1)) == qnn_ops(check(m, atol=1, rewrites="-all"))
