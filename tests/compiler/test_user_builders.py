import numpy as np
import onnxruntime as ort
import pytest
from support import Model, check, check_declined, normal, open_session, qnn_ops, single

import qnn_ep
from qnn_ep import Const, Op

X = normal(2, 8)


def test_a_user_adds_an_operator(user_builder):
    @user_builder("Scaler", domain="ai.onnx.ml")
    def scaler(b, x, *, offset, scale):
        return b.onnx.Mul(b.onnx.Sub(x, b.constant(offset, x.dtype)), b.constant(scale, x.dtype))

    check(single("Scaler", X, domain="ai.onnx.ml", offset=[0.5] * 8, scale=[2.0] * 8))


def test_a_user_overrides_an_operator_and_can_fall_back_on_ours(user_builder):
    @user_builder("Relu")
    def relu(b, x):
        return b.emit(Op.ElementWiseNeg, x) if b.node.name == "chosen" else b.onnx.Relu(x)

    m = Model()
    x = m.input(X)
    m.Relu(x, name="chosen"), m.Relu(x)
    assert sorted(qnn_ops(check(m, expected=[-X, X.clip(0)]))) == ["ElementWiseNeg", "Relu"]


def test_a_fusion_does_not_swallow_an_overridden_operator(user_builder):
    user_builder("Erf")(lambda b, x: b.emit(Op.Tanh, x))
    m = Model()
    x = m.input(X)
    m.Mul(m.Mul(x, m.Add(m.Erf(m.Div(x, 2**0.5)), 1.0)), 0.5)
    check(m, expected=[X * (np.tanh(X / np.float32(2**0.5)) + 1) / 2])


def test_require_gives_the_reason(user_builder):
    user_builder("Relu")(lambda b, x: qnn_ep.require(x.rank == 3, "only cubes"))
    check_declined(single("Relu", X), "only cubes")


def test_an_attribute_that_the_signature_lacks_is_a_refusal(user_builder):
    user_builder("Elu")(lambda b, x: b.emit(Op.Elu, x))
    check_declined(single("Elu", X, alpha=2.0), "attribute 'alpha'")


def test_a_const_input_must_be_constant(user_builder):
    @user_builder("Mul")
    def mul(b, x, factor: Const):
        return b.onnx.Mul(x, b.constant(factor))

    check(single("Mul", X, X))
    check_declined(single("Mul", X, X, inputs=2), "'factor' must be a constant")


def test_the_validators_words_become_the_reason(user_builder):
    user_builder("Relu")(lambda b, x: b.emit(qnn_ep.OpDef(name="NoSuchOp"), x))
    check_declined(single("Relu", X), "rejects NoSuchOp")


def test_a_wrong_output_shape_is_a_refusal(user_builder):
    user_builder("Relu")(lambda b, x: b.reshape(x, [-1]))
    check_declined(single("Relu", X), r"makes float32\[16\]")


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_in_a_builder_reaches_the_caller(user_builder, kind):
    @user_builder("Relu")
    def relu(b, x):
        raise kind("mine")

    with pytest.raises(kind, match="mine"):
        open_session(single("Relu", X), allow_cpu=True)


def test_an_exception_in_a_builder_fails_an_ordinary_session_too(user_builder):
    user_builder("Relu")(lambda b, x: 1 / 0)
    qnn_ep.register()
    with pytest.raises(Exception, match="ZeroDivisionError"):
        ort.InferenceSession(single("Relu", X).bytes(), providers=[qnn_ep.get_ep_name()])


def test_a_session_keeps_the_builders_that_it_was_opened_with(user_builder):
    m = Model()
    m.Neg(m.input(normal(2, 4), shape=["rows", 4]))
    before = open_session(m)
    doubled = user_builder("Neg")(lambda b, x: b.onnx.Add(x, x))
    during = open_session(m)
    x = normal(3, 4)
    np.testing.assert_allclose(before.run(None, {"x0": x})[0], -x, rtol=1e-3)
    qnn_ep.remove_builder(doubled)
    np.testing.assert_allclose(during.run(None, {"x0": x})[0], 2 * x, rtol=1e-3)
