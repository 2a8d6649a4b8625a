import numpy as np
import pytest
from support import check, normal
from support.optimizations import KINDS, U8, U16, Net, check_optimization


def gains(*shape):
    return 1 + normal(*shape, scale=0.2)


def test_a_batch_norm_of_rows():
    m = Net()
    rows = m.Reshape(m.linear(m.fed(1, 36, 64), 64, 128), [36, 128])
    m.BatchNormalization(rows, gains(128), normal(128), normal(128, seed=1), np.abs(gains(128)))
    on, _ = check_optimization(m, "fold_affine", cheaper=True)
    assert "Batchnorm" not in on


@pytest.mark.parametrize("group", [1, 96])
def test_a_layer_scale_and_an_offset_after_a_convolution(group):
    m = Net()
    y = m.conv(m.fed(2, 96, 12, 12), 96, 96 // group, 3, 3, group=group)
    m.conv(m.Add(m.Mul(y, gains(96, 1, 1)), normal(96, 1, 1, seed=1)), 32, 96, 3, 3)
    on, _ = check_optimization(m, "fold_affine")
    assert not {"ElementWiseAdd", "ElementWiseMultiply"} & set(on)


@pytest.mark.parametrize(("inputs", "weights", "gain"), [(1e3, 1e-2, 1e-3), (1e-3, 4, 3e4)])
def test_weights_that_would_leave_half_precision_are_left(inputs, weights, gain):
    m = Net()
    product = m.MatMul(m.input(normal(8, 64, scale=inputs)), normal(64, 32, scale=weights))
    m.Mul(product, gains(32) * gain)
    assert "ElementWiseMultiply" in check_optimization(m, "fold_affine", fires=False)[0]


def test_a_result_with_another_reader_is_left():
    m = Net()
    y = m.linear(m.fed(8, 64), 64, 32)
    m.output(m.Mul(y, gains(32)), m.Neg(y))
    check_optimization(m, "fold_affine", fires=False)


def biased(kind, low, high):
    m = Net(kind)
    y = m.held(m.MatMul(m.fed(1, 32, 256), m.weights(256, 64, fan_in=256)), low, high)
    m.held(m.Add(y, m.held(m.constant(normal(64, scale=0.1)), -1.0, 1.0)))
    return m


@pytest.mark.parametrize("kind", [U8, U16])
def test_a_quantized_bias(kind):
    model = biased(kind, -6.0, 6.0)
    on, _ = check_optimization(model, "fold_quantized_affine", cheaper=True, against_float=True)
    assert "ElementWiseAdd" not in on


@pytest.mark.parametrize("axis", [None, 1])
def test_a_quantized_layer_scale(axis):
    m, gain = Net(U16), normal(64, scale=0.2) * (np.arange(64) > 0)  # Of each sign, and zero.
    w = m.weights(256, 64, fan_in=256, axis=axis)
    y = m.held(m.MatMul(m.fed(1, 32, 256), w))
    m.held(m.Mul(y, m.held(m.constant(gain), -1.0, 1.0)), -2.0, 2.0)
    on, _ = check_optimization(m, "fold_quantized_affine", against_float=axis is None)
    assert "ElementWiseMultiply" not in on


@pytest.mark.parametrize(("low", "high"), [(0.0, 6.0), (-1.0, 1.0)])
def test_a_range_that_clamps_is_kept(low, high):
    check_optimization(biased(U16, low, high), "fold_quantized_affine", fires=False)


def group_norm(kind, shape, groups):
    m, spread = Net(kind), (shape[1], *[1] * (len(shape) - 2))
    x = m.conv(m.fed(*shape), shape[1], *spread)
    grouped = m.held(m.Reshape(x, [0, groups, -1]))
    normed = m.held(m.InstanceNormalization(grouped, np.ones(groups, "f4"), np.zeros(groups, "f4")))
    y = m.held(m.Mul(m.held(m.Reshape(normed, list(shape))), m.held(m.constant(gains(*spread)))))
    m.held(m.Add(y, m.held(m.constant(normal(*spread)))))
    return m


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((1, 32, 16, 16), 8), ((2, 48, 12, 9), 1), ((1, 320, 32, 32), 32), ((3, 24, 100), 4)],
)
def test_group_norms(kind, shape, groups):
    model = group_norm(kind, shape, groups)
    on, _ = check_optimization(model, "group_norms", cheaper=True, against_float=True)
    assert "GroupNorm" in on


def test_groups_that_cut_channels_stay_an_instance_norm():
    check(group_norm("float", (1, 6, 8, 8), 4))


@pytest.mark.parametrize("shape", [(1, 12, 64), (1, 64, 4, 32), (2, 9, 576)])
def test_a_quantized_rms_norm(shape):
    m = Net(U16)
    x = m.fed(*shape)
    mean = m.held(m.ReduceMean(m.held(m.Pow(x, 2.0), 0.0, 36.0), [-1]), 0.0, 4.0)
    root = m.held(m.Sqrt(m.held(m.Add(mean, m.number(1e-6)), 0.0, 4.0)), 0.0, 2.0)
    m.held(m.Mul(m.held(m.Div(x, root)), m.held(m.constant(gains(shape[-1])))))
    on, _ = check_optimization(m, "quantized_rms_norms", against_float=True)
    assert "RmsNorm" in on
    assert "ElementWiseMultiply" not in on
