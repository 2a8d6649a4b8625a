import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check, check_declined, normal, qnn_ops, single
from support.draw import NARROW, broadcastable, generators, operands, shapes, values

COMPARISONS = ["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"]


def pair(rng, shape, dtype, bits=31):
    return [values(rng, broadcastable(rng, shape), dtype, bits) for _ in range(2)]


@pytest.mark.parametrize("dtype", ["f4", "f2", "i4", "i8"])
@given(shape=shapes(), rng=generators)
def test_binary_operators_broadcast(backend, dtype, shape, rng):
    x, y = pair(rng, shape, dtype, 15)
    m = Model()
    names = operands(rng, m, x, np.where(y == 0, 1, y).astype(dtype))
    for op in rng.choice(["Add", "Sub", "Mul", "Div", "Max", "Min", *COMPARISONS], 4, False):
        m.node(str(op), *names)
    check(m, backend_type=backend)


@given(dtype=st.sampled_from(["i4", "i8"]), shape=shapes(max_rank=5), rng=generators)
def test_large_integers_are_exact(backend, dtype, shape, rng):
    x, y = pair(rng, shape, dtype, 30)
    m = Model()
    names = operands(rng, m, x, np.where(y == 0, 4, y).astype(dtype))
    for op in ["Add", "Sub", "Div", "Mod", "Max", "Less"]:
        m.node(op, *names)
    m.Mod(*names, fmod=1)
    for op in ["Abs", "Neg", "Sign"]:
        m.node(op, names[0])
    check(m, backend_type=backend)


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_integers_wrap_around(backend, dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.min + 1, 1, 2, 100, limits.max - 1, limits.max], dtype)
    x, y = edges[:, None], edges[edges != 0]
    m = Model()
    names = m.input(x), m.input(y)
    for op in ["Add", "Sub", "Mul", "Div"]:
        # A later node must see the wrapped value too.
        m.Cast(m.node(op, *names), to=6)
    m.Cast(m.Abs(names[0]), to=6)
    expected = [x + y, x - y, x * y, np.trunc(x / y).astype(dtype), np.abs(x)]
    check(m, expected=[e.astype("i4") for e in expected], backend_type=backend)


@given(shape=shapes(), rng=generators)
def test_unary_operators_on_any_rank(backend, shape, rng):
    m = Model()
    x = m.input(values(rng, shape))
    ops = ["Abs", "Neg", "Ceil", "Floor", "Round", "Sign", "Exp", "Tanh", "Relu", "Sigmoid"]
    for op in rng.choice(ops, 4, False):
        m.node(str(op), x)
    m.node(str(rng.choice(["Log", "Sqrt", "Reciprocal"])), m.Add(m.Abs(x), 1.5))
    check(m, backend_type=backend)


@given(shape=shapes(max_rank=5), rng=generators)
def test_chains_with_constants(backend, shape, rng):
    """The backend's compiler fuses such chains, and not always rightly."""
    m = Model()
    y = m.input(values(rng, shape))
    for op in rng.choice(["Add", "Sub", "Mul", "Div"], 4):
        size = broadcastable(rng, shape) if rng.random() < 0.5 else ()
        constant = np.asarray(rng.uniform(0.7, 1.4, size), "f2").astype("f4")
        y = m.node(str(op), *[y, constant][:: 1 if op == "Div" else rng.choice([-1, 1])])
    check(m, atol=0.01, backend_type=backend)


@given(op=st.sampled_from(["Sum", "Mean", "Max", "Min"]), shape=shapes(0, 4), rng=generators)
def test_variadic_operators(backend, op, shape, rng):
    m = Model()
    m.node(op, *operands(rng, m, *(values(rng, shape) for _ in range(rng.integers(1, 5)))))
    check(m, atol=0.01, backend_type=backend)


@given(dtype=st.sampled_from(["f4", "i1", "i4", "i8"]), shape=shapes(), rng=generators)
def test_clip(backend, dtype, shape, rng):
    m = Model()
    bounds = [values(rng, (), dtype, 6) for _ in range(2)]
    x, *names = operands(rng, m, values(rng, shape, dtype, 7), *bounds)
    m.Clip(x, *(name if rng.random() < 0.7 else None for name in names))
    m.Clip(x, *names)
    check(m, backend_type=backend)


def test_clip_with_open_bounds(backend):
    check(single("Clip", normal(9), min=0.5, opset=6), backend_type=backend)
    check(single("Clip", normal(9), 0.0, np.float32("inf")), backend_type=backend)
    check(single("Clip", np.arange(-4, 4), 0, 2**63 - 1), backend_type=backend)


@pytest.mark.parametrize("exponent", [0.0, 1.0, 2.0, 3.0, 8.0, -1.0, 0.5, -1.5, 3, [[2.0]]])
def test_power_by_a_constant(backend, exponent):
    x = normal(40)
    x = np.abs(x) + 0.5 if np.any(np.mod(exponent, 1)) else x
    check(single("Pow", x, exponent), backend_type=backend)


@given(shape=shapes(), rng=generators)
def test_power_of_floats(backend, shape, rng):
    x, y = pair(rng, shape, "f4")
    m = Model()
    m.Pow(*operands(rng, m, np.abs(x) / 4 + np.float32(0.5), y / 2))
    check(m, backend_type=backend)


def test_power_of_integers(backend):
    base = np.array([-3, -2, 2, 7, 46340, 2, -1, -1, 1, 0, 0, 5, -1])
    exponent = np.array([19, 5, 30, 0, 2, -1, 1001, 64, -7, 0, 99, -2, -3])
    check(single("Pow", base, exponent, inputs=2), backend_type=backend)
    check(single("Pow", base[:4], 5), backend_type=backend)
    check_declined(single("Pow", base[2:5], 0.5), "fractional", backend_type=backend)


def test_float_remainder(backend):
    x = np.arange(-300, 300, dtype="f4")[:, None] / 4
    y = np.array([0.25, 1.5, -2.75, 11, 41, -1000], "f4")
    check(single("Mod", x, y, inputs=2, fmod=1), atol=1e-4, backend_type=backend)


@given(shape=shapes(), rng=generators)
def test_logic(backend, shape, rng):
    m = Model()
    names = operands(rng, m, *pair(rng, shape, "?"))
    for op in ["And", "Or", "Xor", "Equal"]:
        m.node(op, *names)
    m.Not(names[0])
    check(m, backend_type=backend)


@given(dtype=st.sampled_from(["f4", "f2", "i4", "i8", "u1"]), shape=shapes(), rng=generators)
def test_where(backend, dtype, shape, rng):
    m = Model()
    condition = values(rng, broadcastable(rng, shape), "?")
    m.Where(*operands(rng, m, condition, *pair(rng, shape, dtype)))
    check(m, backend_type=backend)


@pytest.mark.parametrize("source", ["f4", "f2", "f8", "?", "i4", "i8", "u4", *NARROW])
def test_cast(backend, source):
    rng = np.random.default_rng(0)
    x = values(rng, (2, 3, 2, 2, 3), source, 15)
    m = Model()
    name = m.input(x)
    signed = [1, 3, 5, 6, 7, 9, 10, 11]
    for code in signed + [2, 4] * (x.dtype.kind != "f"):
        cast = m.Cast(name, to=code)
        m.output(cast, m.Cast(cast, to=1))
    check(m, backend_type=backend)


def test_cast_like_and_bit_cast(backend):
    x = np.array([-128, -1, 0, 127], "i1")
    check(
        single("CastLike", x, normal(1), inputs=2), expected=[x.astype("f4")], backend_type=backend
    )
    check(single("BitCast", x, to=2, opset=26), backend_type=backend)
    check_declined(single("BitCast", normal(3), to=6, opset=26), "bits", backend_type=backend)


@given(dtype=st.sampled_from(["i4", *NARROW]), shape=shapes(max_rank=5), rng=generators)
def test_bitwise_operators(backend, dtype, shape, rng):
    m = Model()
    names = operands(rng, m, *pair(rng, shape, dtype))
    m.node(str(rng.choice(["BitwiseAnd", "BitwiseOr", "BitwiseXor"])), *names)
    m.BitwiseNot(names[0])
    check(m, backend_type=backend)


@pytest.mark.parametrize("dtype", ["i4", *NARROW])
def test_bit_shift(backend, dtype):
    limits = np.iinfo(dtype)
    x = np.append(values(np.random.default_rng(0), 20, dtype), [limits.min, limits.max])
    x, counts = x.astype(dtype)[:, None], np.arange(35, dtype=dtype)
    m = Model(opset=28)
    names = m.input(x), m.input(counts)
    for direction in ("LEFT", "RIGHT"):
        m.BitShift(*names, direction=direction)
    check(m, expected=[x << counts, x >> counts], backend_type=backend)


def test_wide_bit_patterns_are_declined(backend):
    x = np.array([2**40 + 5, 3])
    check_declined(single("BitwiseAnd", x, x, inputs=2), "do not fit", backend_type=backend)
    check_declined(single("Add", np.arange(3), 2**40), "32 bits", backend_type=backend)


def test_non_finite_values(backend):
    x = np.array([np.nan, np.inf, -np.inf, 65504, 0], "f2")
    check(single("IsNaN", x), backend_type=backend)
    check(single("IsInf", x, detect_negative=0), backend_type=backend)


def test_nan_guard_after_softmax_stays_on_the_backend(backend):
    m = Model()
    weights = m.Softmax(m.input(normal(3, 8)))
    m.Where(m.IsNaN(weights), 0.0, weights)
    check(m, backend_type=backend)


def test_square_is_one_op():
    assert qnn_ops(check(single("Pow", normal(8), 2.0))) == ["ElementWiseMultiply"]
