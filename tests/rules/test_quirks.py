"""Each model is right with its workaround, and shows the backend's fault without it."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from support import Model, check, check_declined, normal, qnn_ops, single
from support.draw import values

import qnn_ep
from qnn_ep.errors import BackendError
from qnn_ep.passes.legalize import quirks


def integers(*shape, bits=31):
    return values(np.random.default_rng(0), shape, "i4", bits)


def indices(size, *shape):
    return np.random.default_rng(0).integers(0, size, shape)


def floats(*numbers):
    return np.array(numbers, "f4")


def scaled_sum():
    m = Model()
    m.Mul(m.Add(m.input(normal(4, 8)), normal(8)), 0.5)
    return m


def cast_round_trip():
    m = Model()
    m.Cast(m.Cast(m.input(normal(16)), to=7), to=1)
    return m


def empty_clamp(dtype, low):
    m = Model()
    m.Max(m.Min(m.input(np.arange(-4, 4, dtype=dtype)), np.zeros((), dtype)), np.array(low, dtype))
    return m


def after_pad(op, shape, pads, *operands):
    m = Model()
    m.node(op, m.Pad(m.Abs(m.input(normal(*shape))), pads), *operands)
    return m


def filled_integers():
    m = Model()
    m.Pad(m.Slice(m.input(integers(8, 32)), [2], [4], [1]), [0, 1, 0, 2])
    return m


def reversed_bytes():
    m, zero = Model(), np.uint8(128)
    x = m.qdq(m.input(np.round(normal(2, 289) * 8)), 1.0, zero)
    m.qdq(m.Gather(x, np.arange(288)[::-1], axis=1), 1.0, zero)
    return m


def mean_of_products():
    m = Model()
    m.ReduceMean(m.Mul(m.input(normal(2, 1, 5, 4)), m.input(normal(2, 1, 1, 4))), [2])
    return m


def after_product(op):
    m = Model()
    m.node(op, m.MatMul(m.input(normal(16, 32, scale=2)), np.eye(32, dtype="f4")))
    return m


def five_axes():
    return single("Where", normal(1, 3, 1, 5, 1) > 0, normal(2, 1, 4, 1, 7), normal(1), inputs=3)


LARGE = integers(4, 64, bits=29)
ON_HTP = [
    ("arg_extreme", single("ArgMax", 2**30 + indices(5, 4, 8).astype("i4"), axis=1)),
    ("arg_extreme", single("ArgMax", np.minimum(normal(2, 70000), 3), axis=1)),
    ("arg_extreme", single("ArgMin", np.round(np.abs(normal(300, 2))), axis=1)),
    ("atan_overflow", single("Atan", floats(-40000, 1, 60000))),
    ("cast_round_trip", cast_round_trip()),
    ("cast_round_trip", single("Cast", floats(-2.75, -0.75, 0.75, 1.5, 2.75), to=7)),
    ("cast_to_bool", single("Cast", floats(-2, -0.25, 0, 0.5, 3), to=9)),
    ("cast_to_bool", single("Cast", np.array([-2, 0, 256], "i4"), to=9)),
    ("division_as_shift", single("Div", integers(64), np.int32(4))),
    ("divisor_range", single("Div", floats(3e4, 1, -500), floats(3e4, 2, 6e4), inputs=2)),
    ("divisor_range", single("Div", floats(2**-10, 2**-12), floats(2**-20, 2**-18), inputs=2)),
    ("divisor_range", single("Div", floats(3e4, 1, -500), floats(3e4, 2, 6e4))),
    ("empty_clamp", empty_clamp("i8", 0)),
    ("empty_clamp", empty_clamp("f2", 2)),
    ("exp_underflow", single("Exp", -np.arange(0, 3000, 8, dtype="f4"))),
    ("five_axes", five_axes()),
    ("fused_activation", after_product("Sigmoid")),
    ("fused_activation", after_product("Tanh")),
    ("gather_of_short_rows", single("Gather", integers(18, 2), indices(18, 300), inputs=2)),
    ("gather_of_short_rows", single("Gather", integers(3, 18, 8), indices(18, 300), axis=1)),
    ("infinity_by_sign", single("IsInf", np.array([np.inf, -np.inf], "f2"), detect_positive=0)),
    ("integer_filling", filled_integers()),
    ("integer_reshape", single("Reshape", LARGE.reshape(2, 2, 4, 4, 4), [4, 4, 4, 2, 2])),
    ("integer_scatter", single("ScatterND", LARGE, [[2], [2]], LARGE[:2], reduction="add")),
    ("integer_sum", single("ReduceSum", integers(32, 8, bits=28), [1])),
    ("large_angles", single("Sin", np.arange(100, dtype="f4"))),
    ("long_byte_gather", reversed_bytes()),
    (
        "long_gather_elements",
        single("GatherElements", normal(2, 70000), indices(70000, 2, 90), inputs=2, axis=1),
    ),
    ("long_running_sum", single("CumSum", np.abs(normal(5000)), 0)),
    ("long_running_sum", single("CumSum", integers(8, 64, bits=26), 1)),
    ("power_of_short_rows", after_pad("Pow", (3, 4), [0, 2, 0, 0], 3.0)),
    ("power_underflow", single("Pow", floats(0, 2, 2, 0.5), floats(0, -200, -999, 3), inputs=2)),
    ("product_of_lines", mean_of_products()),
    ("scaled_sum", scaled_sum()),
    ("stepped_integers", single("Slice", integers(8, 4, 2), [0], [4], [0], [2])),
    ("tall_hard_sigmoid", after_pad("HardSigmoid", (9, 40, 3), [0, 1, 0, 0, 2, 0])),
    ("top_k_order", single("TopK", np.round(normal(8, 40)), [9], outputs=2)),
]  # fmt: skip
ON_CPU = [
    ("integer_modulo", single("Mod", integers(64), np.int32(-7))),
    ("prelu_broadcast", single("PRelu", normal(2, 3, 4, 5), normal(3, 1, 1))),
    ("top_k_order", single("TopK", indices(3, 8, 40), [9], outputs=2)),
]
OWN_MODULES = ("arithmetic", "element_types", "indexing", "limits")


def assert_needed(name, model, **options):
    # The fault comes first: right values that are left in the backend's memory could hide it.
    with pytest.raises((AssertionError, BackendError, Fail)):
        check(model, disable_quirks=name, **options)
    check(model, **options)


@pytest.mark.parametrize(("name", "model"), ON_HTP, ids=[name for name, _ in ON_HTP])
def test_fault_of_htp(name, model):
    assert_needed(name, model)


@pytest.mark.parametrize(("name", "model"), ON_CPU, ids=[name for name, _ in ON_CPU])
def test_fault_of_the_cpu_backend(cpu_backend, name, model):
    assert_needed(name, model, backend_type="cpu")


def test_non_finite_float32():
    model = single("IsNaN", floats(np.nan, np.inf, 1e5, 1))
    check_declined(model, "cannot tell NaN")
    with pytest.raises(AssertionError):
        check(model, disable_quirks="non_finite_float32")


def test_gather_on_width():
    """It shows where the indices are an input of the graph, as no built-in builder leaves them."""

    @qnn_ep.builder("Gather")
    def bare_gather(b, x, picks, *, axis):
        return b.emit(qnn_ep.Op.Gather, x, picks, shape=(3, 6, 7), axis=axis)

    model = single("Gather", normal(3, 5, 7), indices(5, 6).astype("i4"), inputs=2, axis=1)
    try:
        assert_needed("gather_on_width", model)
    finally:
        qnn_ep.remove_builder(bare_gather)


def test_every_quirk_of_these_modules_has_a_model():
    own = {q.name for q in quirks() if q.function.__module__.rpartition(".")[2] in OWN_MODULES}
    assert own == {name for name, _ in ON_HTP + ON_CPU} | {"gather_on_width", "non_finite_float32"}


@pytest.mark.parametrize("factor", [0.0, 1.0])
def test_trivial_product_on_five_axes(factor):
    """Without the workaround, the process crashes."""
    m = Model()
    m.Floor(m.Mul(m.input(normal(3, 3, 2, 8, 8)), factor))
    check(m)


def test_large_swish_stays_fused():
    m = Model()
    y = m.Conv(m.input(normal(1, 8, 48, 48)), normal(8, 8, 1, 1))
    m.Mul(y, m.Sigmoid(y))
    assert "ReluMinMax" not in qnn_ops(check(m, atol=0.03))


def test_product_with_a_short_constant_on_five_axes():
    m = Model()
    y = m.Relu(m.MatMul(m.input(normal(4, 8)), normal(8, 8)))
    m.Mul(m.Reshape(y, [1, 2, 4, 2, 2]), normal(2))
    check(m)


def test_saturated_infinity(cpu_backend):
    m = Model()
    m.Equal(m.ReduceMax(m.input(floats([-np.inf, -np.inf], [-np.inf, 0])), [1]), -np.inf)
    assert_needed("saturated_infinity", m, backend_type="cpu")
