import numpy as np
import pytest
from support import Model, check, normal, qnn_ops

SAME = {"pads": [1, 1, 1, 1]}


def conv(m, x, channels=4, seed=0):
    return m.Conv(x, normal(4, channels, 3, 3, seed=seed, scale=0.2), **SAME)


def test_a_residual_block_has_one_transpose_at_each_end(backend):
    m = Model()
    a = m.Relu(conv(m, m.input(normal(1, 3, 6, 5)), 3))
    m.Add(conv(m, a), a)
    assert qnn_ops(check(m, backend_type=backend)).count("Transpose") == 2


@pytest.mark.parametrize("shape", [(), (5,), (6, 1), (4, 1, 1), (1, 4, 6, 5)])
def test_broadcast_constants_follow_the_layout(shape):
    m = Model()
    conv(m, m.Mul(conv(m, m.input(normal(1, 4, 6, 5))), normal(*shape)))
    assert qnn_ops(check(m)).count("Transpose") == 2


@pytest.mark.parametrize(("axis", "channels"), [(1, 8), (2, 4), (3, 4)])
def test_an_axis_parameter_is_rewritten(axis, channels):
    m = Model()
    x = m.input(normal(1, 4, 6, 5))
    conv(m, m.Concat(conv(m, x), conv(m, x, seed=1), axis=axis), channels)
    assert qnn_ops(check(m)).count("Transpose") == 2


def test_one_dimensional_convolutions_stay_channel_last():
    m = Model()
    x = m.Relu(m.Conv(m.input(normal(1, 4, 9)), normal(4, 4, 3)))
    m.Conv(x, normal(4, 4, 3, seed=1))
    assert qnn_ops(check(m)).count("Transpose") == 2


def test_transposes_that_cancel_disappear():
    m = Model()
    m.Transpose(m.Relu(m.Transpose(m.input(normal(2, 3, 4)), perm=[1, 2, 0])), perm=[2, 0, 1])
    assert qnn_ops(check(m)) == ["Relu"]


def test_a_value_that_is_also_an_output_keeps_its_onnx_layout():
    m = Model()
    a = conv(m, m.input(np.abs(normal(2, 4, 6, 5))))
    check(m.output(a, conv(m, a)))
