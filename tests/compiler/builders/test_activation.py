"""Functions of one variable, across the whole range of half precision."""

import math

import numpy as np
import pytest
from hypothesis import given
from support import Model, check, normal, single
from support.draw import broadcastable, generators, operands, shapes, values

_HALVES = np.arange(0, 2**16, 13, dtype="u2").view("f2")
HALVES = np.append(_HALVES[np.isfinite(_HALVES)], [1, -1]).astype("f4")
erf = np.vectorize(math.erf)


def softplus(x):
    return np.logaddexp(0, x)


# The function, the largest argument, and HTP's absolute error beyond a relative one of 0.5%.
FUNCTIONS = {
    "Acos": (np.arccos, 1, 1e-3),
    "Acosh": (np.arccosh, 65504, 1e-3),
    "Asin": (np.arcsin, 1, 1e-6),
    "Asinh": (np.arcsinh, 65504, 1e-6),
    "Atan": (np.arctan, 65504, 4e-4),
    "Atanh": (np.arctanh, 1, 1e-6),
    "Cos": (np.cos, 500, 4e-3),
    "Cosh": (np.cosh, 11, 0),
    "Erf": (erf, 65504, 1e-6),
    "Exp": (np.exp, 65504, 1e-6),
    "Gelu": (lambda x: x * (1 + erf(x / math.sqrt(2))) / 2, 65504, 2e-3),
    "HardSwish": (lambda x: x * np.clip(x / 6 + 0.5, 0, 1), 65504, 2e-3),
    "Log": (np.log, 65504, 1e-6),
    "Mish": (lambda x: x * np.tanh(softplus(x)), 65504, 1e-5),
    "Reciprocal": (np.reciprocal, 65504, 1e-6),
    "Sin": (np.sin, 500, 4e-3),
    "Sinh": (np.sinh, 11, 1e-6),
    "Softplus": (softplus, 65504, 1e-6),
    "Softsign": (lambda x: x / (1 + np.abs(x)), 65504, 1e-6),
    "Tan": (np.tan, 4, 1e-4),
}


@pytest.mark.parametrize("op", FUNCTIONS)
def test_function_across_its_range(backend, op):
    function, largest, error = FUNCTIONS[op]
    with np.errstate(all="ignore"):
        exact = function(HALVES.astype("f8"))
    kept = (np.abs(HALVES) <= largest) & (np.abs(exact) < 65000)
    rtol, atol = (5e-3, error) if backend == "htp" else (2e-5, 2e-6)
    model, expected = single(op, HALVES[kept]), [exact[kept].astype("f4")]
    check(model, expected=expected, rtol=rtol, atol=atol, backend_type=backend)


@pytest.mark.parametrize("op", FUNCTIONS)
def test_function_folds_on_a_constant(op):
    x = np.array([0.125, 0.5, 0.875], "f4") + (op == "Acosh")
    m = Model()
    m.Add(m.input(normal(3)), m.node(op, x))
    check(m)


@given(shape=shapes(), rng=generators)
def test_activations_with_attributes(backend, shape, rng):
    alpha, other = rng.integers(1, 17, 2) / 8
    choices = [
        ("Celu", {"alpha": alpha}),
        ("Elu", {"alpha": alpha - 1}),
        ("Gelu", {"approximate": "tanh"}),
        ("HardSigmoid", {"alpha": alpha - 0.7, "beta": other - 0.5}),
        ("LeakyRelu", {"alpha": alpha - 0.5}),
        ("QuickGelu", {"alpha": alpha, "domain": "com.microsoft"}),
        ("Selu", {"alpha": alpha, "gamma": other}),
        ("Shrink", {"lambd": alpha, "bias": other}),
        ("Swish", {"alpha": alpha}),
        ("ThresholdedRelu", {"alpha": alpha}),
    ]
    m = Model(opset=24)
    x = m.input(values(rng, shape))
    for index in rng.choice(len(choices), 4, False):
        m.node(choices[index][0], x, **choices[index][1])
    check(m, atol=5e-3, backend_type=backend)


@given(shape=shapes(), rng=generators)
def test_prelu(backend, shape, rng):
    m = Model()
    m.PRelu(*operands(rng, m, values(rng, shape), values(rng, broadcastable(rng, shape))))
    check(m, backend_type=backend)


@pytest.mark.parametrize(("shape", "slopes"), [((2, 3, 1), (3, 1)), ((2, 2, 3), (2, 3))])
def test_prelu_with_slopes_that_repeat_for_each_batch_item(backend, shape, slopes):
    check(single("PRelu", -np.abs(normal(*shape)), normal(*slopes)), backend_type=backend)


@pytest.mark.parametrize("op", ["BiasGelu", "FastGelu"])
def test_gelu_with_bias(backend, op):
    model = single(op, normal(2, 3, 16), normal(16), domain="com.microsoft")
    check(model, backend_type=backend)


def test_erf_outside_gelu(backend):
    m = Model()
    m.Mul(m.Erf(m.MatMul(m.input(normal(4, 16)), normal(16, 8, scale=0.3))), normal(8))
    check(m, backend_type=backend)
