import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check, normal, qnn_ops


def mean(m, x, axes, **attributes):
    if m.opset < 18:
        return m.ReduceMean(x, axes=axes, **attributes)
    return m.ReduceMean(x, axes, **attributes)


DIVISIONS = [
    lambda m, x, shifted: m.Div(x, m.Sqrt(shifted)),
    lambda m, x, shifted: m.Mul(x, m.Reciprocal(m.Sqrt(shifted))),
    lambda m, x, shifted: m.Mul(m.Div(1.0, m.Sqrt(shifted)), x),
    lambda m, x, shifted: m.Mul(x, m.Pow(shifted, -0.5)),
]


def rms(m, x, axes, division=DIVISIONS[0], exponent=2.0, **attributes):
    return division(m, x, m.Add(mean(m, m.Pow(x, exponent), axes, **attributes), 1e-5))


@given(
    opset=st.sampled_from([13, 18]),
    axes=st.sampled_from([[-1], [3], [1], [2, 3], [-3, -1]]),
    centred=st.booleans(),
    division=st.sampled_from(DIVISIONS),
    parameters=st.lists(
        st.sampled_from([(), (6,), (6, 1, 1), (2, 6, 5, 6), (3, 1, 1, 1, 1)]), max_size=2
    ),
)
def test_norms_of_values_whose_squares_overflow(
    backend, opset, axes, centred, division, parameters
):
    m = Model(opset)
    x = m.input(normal(2, 6, 5, 6, scale=400))
    y = rms(m, m.Sub(x, mean(m, x, axes)) if centred else x, axes, division)
    for op, shape in zip(("Mul", "Add"), parameters, strict=False):
        y = m.node(op, y, normal(*shape, seed=len(op + str(shape))))
    check(m, backend_type=backend)


def test_layernorm_channels_first_outliers(backend):
    m = Model()
    x = m.input(normal(1, 16, 4, 4, scale=300))
    m.Add(m.Mul(rms(m, m.Sub(x, mean(m, x, [1])), [1]), normal(16, 1, 1)), normal(16, 1, 1, seed=1))
    ops = qnn_ops(check(m, backend_type=backend))
    assert [op for op in ops if op not in ("Transpose", "Reshape", "Cast")] == ["LayerNorm"]


def test_rmsnorm_spelled_out():
    m = Model(20)
    m.Mul(normal(576), rms(m, m.input(normal(1, 1, 576)), [-1], DIVISIONS[1]))
    assert [op for op in qnn_ops(check(m)) if op not in ("Reshape", "Cast")] == ["RmsNorm"]


def test_rms_norm_whose_root_is_also_an_output():
    m = Model(20)
    x = m.input(normal(1, 1, 576))
    inverse = m.Reciprocal(m.Sqrt(m.Add(mean(m, m.Pow(x, 2.0), [-1]), 1e-5)))
    assert "RmsNorm" not in qnn_ops(check(m.output(m.Mul(normal(576), m.Mul(x, inverse)), inverse)))


def test_tensorflow_layer_norm():
    m = Model()
    x = m.input(normal(2, 3, 16, scale=400))
    centre = mean(m, x, [-1])
    deviation = m.Sub(x, centre)
    shifted = m.Add(mean(m, m.Mul(deviation, deviation), [-1]), 1e-6)
    gain = m.Mul(m.Reciprocal(m.Sqrt(shifted)), normal(16))
    m.Add(m.Mul(x, gain), m.Sub(normal(16, seed=1), m.Mul(centre, gain)))
    assert "LayerNorm" in qnn_ops(check(m))


@pytest.mark.parametrize(
    "build",
    [
        lambda m, x: rms(m, m.Sub(x, mean(m, x, [0])), [1]),
        lambda m, x: rms(m, m.Sub(x, mean(m, x, [1], keepdims=0)), [1]),
        lambda m, x: rms(m, x, [1], keepdims=0),
        lambda m, x: rms(m, x, [1], exponent=4.0),
        lambda m, x: m.Div(x, m.Sqrt(m.Add(mean(m, m.Mul(x, x), [1]), abs(normal(5, 1))))),
        lambda m, x: m.Div(x, m.Sqrt(m.Add(mean(m, m.Mul(x, x), [1]), [[[1e-5]]]))),
    ],
)
def test_look_alikes_keep_their_meaning(build):
    m = Model()
    build(m, m.input(normal(5, 5)))
    assert "LayerNorm" not in qnn_ops(check(m))


def test_l2_normalize():
    m, values = Model(), normal(3, 40, scale=400)
    values[1] = 0
    x = m.input(values)
    m.Div(x, m.Expand(m.Clip(m.ReduceL2(x, [1]), 1e-12), [3, 40]))
    assert "L2Norm" in qnn_ops(check(m))


def half_x_times(m, x, gate):
    return m.Mul(m.Mul(x, 0.5), m.Add(gate, 1.0))


ACTIVATIONS = [
    lambda m, x: half_x_times(m, x, m.Erf(m.Div(x, 1.4142135))),
    lambda m, x: m.Mul(m.Mul(x, m.Add(m.Erf(m.Mul(x, 0.70710678)), 1.0)), 0.5),
    lambda m, x: half_x_times(
        m, x, m.Tanh(m.Mul(m.Add(x, m.Mul(m.Pow(x, 3.0), 0.044715)), 0.7978846))
    ),
    lambda m, x: half_x_times(
        m, x, m.Tanh(m.Mul(m.Mul(x, 0.7978846), m.Add(m.Mul(m.Mul(x, 0.044715), x), 1.0)))
    ),
    lambda m, x: m.Mul(x, m.HardSigmoid(x, alpha=1 / 6, beta=0.5)),
    lambda m, x: m.Div(m.Mul(x, m.Clip(m.Add(x, 3.0), 0.0, 6.0)), 6.0),
]


@pytest.mark.parametrize("build", ACTIVATIONS)
def test_an_activation_is_one_op(build):
    m = Model()
    build(m, m.input(normal(4, 64, scale=3)))
    assert len([op for op in qnn_ops(check(m)) if op not in ("Cast", "Reshape")]) == 1


def test_other_constants_are_other_activations():
    m = Model()
    x = m.input(normal(4, 64, scale=3))
    m.Mul(x, m.HardSigmoid(x))
    half_x_times(m, x, m.Erf(m.Div(x, 1.2)))
    assert not {"Gelu", "HardSwish"} & set(qnn_ops(check(m)))


@given(
    st.sampled_from(["Mul", "Div"]),
    st.sampled_from([0.125, 8.0, -2.0]),
    st.sampled_from([11, 13]),
    st.integers(0, 2),
)
def test_scaled_softmax(backend, op, number, opset, axis):
    m = Model(opset)
    m.Softmax(m.node(op, m.input(normal(2, 3, 7)), np.float32(number)), axis=axis)
    ops = qnn_ops(check(m, backend_type=backend))
    assert any(name.startswith("ElementWise") for name in ops) == (number < 0)
