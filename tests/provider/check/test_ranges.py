"""Repairs of what half precision cannot hold. None needs a search on the NPU."""

import re

import numpy as np
import pytest
from support import Model, normal, open_session, reference

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.provider.check import repair


@pytest.fixture(autouse=True)
def no_bisection(monkeypatch):
    monkeypatch.setattr(repair, "find_fault", None)


def right_session(m, least_db=45, **options):
    session = open_session(m, **options)
    for got, want in zip(session.run(None, m.feed), reference(m), strict=True):
        assert sqnr(want, got) > least_db
    return provider_of(session).state()


def large(m):
    """Up to about 3e5."""
    return m.MatMul(m.input(normal(8, 32, scale=100)), normal(32, 32, scale=200))


def residual(m):
    x = large(m)
    for seed in range(2):
        branch = m.RMSNormalization(x, np.ones(32, "f4"))
        x = m.Add(
            x, m.RMSNormalization(m.MatMul(branch, normal(32, 32, seed=seed)), normal(32) * 9e3)
        )
    m.RMSNormalization(x, normal(32))


def convolutions(m):
    x = m.Conv(
        m.input(normal(1, 4, 8, 8, scale=300)), normal(8, 4, 3, 3, scale=99), normal(8) * 9e3
    )
    x = m.MaxPool(m.Relu(x), kernel_shape=[2, 2], strides=[2, 2])
    m.Conv(x, normal(4, 8, 1, 1, scale=1e-3), normal(4))


SCALABLE = {
    "up to a norm": lambda m: m.LayerNormalization(m.Relu(large(m)), normal(32), normal(32)),
    "up to a logarithm": lambda m: m.Log(m.ReduceSum(m.Abs(large(m)), [1])),
    "up to a division": lambda m: m.Div(m.Abs(large(m)), 1000.0),
    "a residual stream": residual,
    "convolutions": convolutions,
}


@pytest.mark.parametrize("name", SCALABLE)
def test_an_overflow_is_scaled_and_stays_on_the_npu(name):
    m = Model(23)
    SCALABLE[name](m)
    with pytest.warns(qnn_ep.QnnWarning, match="has overflowed.*at a smaller scale") as caught:
        found = right_session(m)
    assert (len(found.partitions), found.cpu_nodes) == (1, {})
    offered = dict(re.findall(r"(\w+)=(\S+)", str(caught[0].message).partition("permanent")[2]))
    assert right_session(m, **offered).repairs == ()
    assert right_session(m, verify="off", **found.repair_options).repairs == ()


def test_a_scaled_model_is_compiled(tmp_path):
    m, out = Model(23), tmp_path / "out.onnx"
    residual(m)
    with pytest.warns(qnn_ep.QnnWarning, match="at a smaller scale"):
        compiled = qnn_ep.compile_model(m.save(tmp_path / "m.onnx"), out, inputs=m.feed)
    assert compiled.cpu_nodes == {}
    assert sqnr(reference(m)[0], open_session(out).run(None, m.feed)[0]) > 45


def test_any_exponents_give_the_same_result():
    m = Model()
    x = m.Gemm(m.input(normal(8, 32)), normal(32, 32, scale=0.2), normal(32), name="a")
    x = m.Add(m.Mul(m.Tanh(x, name="b"), x, name="c"), m.Pow(x, 2.0, name="d"), name="e")
    m.Softmax(m.Div(m.Sqrt(m.Abs(x, name="f"), name="g"), m.Exp(m.Neg(m.Sigmoid(x))), name="h"))
    for seed in range(4):
        exponents = np.random.default_rng(seed).integers(0, 4, 8)
        right_session(m, verify="off", scaled_nodes=[*map("{}:{}".format, "abcdefgh", exponents)])


def test_only_the_nodes_that_lose_digits_move():
    m = Model()
    x = m.Relu(m.MatMul(m.input(normal(8, 32)), normal(32, 32, scale=0.2)))
    x = m.Abs(m.Add(x, 3000.0, name="up"), name="between")
    m.MatMul(m.Sub(x, 3000.0, name="down"), normal(32, 32))
    with pytest.warns(qnn_ep.QnnWarning, match="on the CPU"):
        found = right_session(m, allow_cpu=True)
    assert set(found.cpu_nodes) == {"up", "between", "down"}


def test_an_overflow_is_repaired_even_where_the_result_would_pass():
    m, x = Model(), np.abs(normal(4096, scale=20)) + 50
    x[::400] = 410
    m.Sqrt(m.Sqrt(m.Add(m.Exp(m.Div(m.input(x), 33.0)), 1e4)))
    session = open_session(m, verify="off")
    assert 30 < sqnr(reference(m)[0], session.run(None, m.feed)[0]) < 45
    with pytest.warns(qnn_ep.QnnWarning, match="has overflowed"):
        right_session(m, 55, allow_cpu=True)


def test_a_warning_fits_on_a_screen_and_its_option_works():
    m, name = Model(), "model/a_scope_as_tensorflow_names_it/dense;" * 8
    x = m.input(normal(8, 32, scale=100))
    for number in range(12):
        x = m.Mul(x, 1000.0 if number < 1 else 1.01, name=f"{name}{number}")
    with pytest.warns(qnn_ep.QnnWarning, match="on the CPU") as caught:
        right_session(m, allow_cpu=True)
    message = str(caught[0].message)
    assert len(message) < 1500
    assert right_session(m, allow_cpu=True, cpu_nodes=message.partition("=")[2]).repairs == ()


@pytest.mark.parametrize("entry", ["Conv", "Conv:x", ["Conv:1", "Mul"]])
def test_a_scaled_node_needs_an_exponent(entry):
    m = Model()
    large(m)
    with pytest.raises(qnn_ep.OptionError, match="expected names with an exponent"):
        open_session(m, scaled_nodes=entry)


def test_only_the_filters_that_lose_a_spectrums_quiet_bins_leave_the_npu():
    m, times = Model(), np.arange(2048)
    x = m.input(np.sin(times * 0.3).astype("f4").reshape(1, 1, -1), shape=["batch", 1, 2048])
    angles = np.outer(np.arange(1, 33), times[:256]) * np.pi / 33
    parts = (np.hanning(256) ** 3 * wave(angles) for wave in (np.cos, np.sin))
    a, b = (m.Conv(x, w[:, None].astype("f4"), strides=[64]) for w in parts)
    a, b = (m.Transpose(each, perm=[0, 2, 1]) for each in (a, b))
    m.Log(m.Add(m.Add(m.Mul(a, a), m.Mul(b, b)), 1e-7))
    with pytest.warns(qnn_ep.QnnWarning, match="on the CPU"):
        found = right_session(m, allow_cpu=True)
    assert [name[:4] for name in found.cpu_nodes] == ["Conv"] * 2


def test_a_tiny_result_of_small_inputs_is_not_taken_for_what_rounding_leaves_of_zero():
    m = Model()
    x = m.input(normal(64, scale=1e-3))
    m.Elu(m.Mul(m.Mul(x, x), -0.05))
    with pytest.warns(qnn_ep.QnnWarning, match="on the CPU"):
        right_session(m, least_db=25, allow_cpu=True)
