"""Each fault of HTP's quantized kernels: wrong without its rule, and right with it."""

import numpy as np
import pytest
from support import open_session, reference
from support.qdq import Quantized, check_steps, fit, steps_off
from support.qdq_cases import CASES

from qnn_ep import BackendError
from qnn_ep.errors import Unsupported
from qnn_ep.lowering import Emitter, Op
from qnn_ep.passes.legalize import quirks
from qnn_ep.qnn.encodings import UINT8, Grid
from qnn_ep.qnn.graph import Node
from qnn_ep.qnn.target import Target
from qnn_ep.qnn.tensor import Encoding, Tensor
from qnn_ep.rules.quantized_products import quantized_matmul_extras


def case(name, dtype, sizes=(4, 5, 6), **options):
    m = Quantized(dtype, **options)
    return m.finish(CASES[name](m, *sizes))


def requantized(m, name):
    m.output(name)
    scale, zero = fit(reference(m)[-1], m.dtype)
    y = m.qdq(name, scale, zero)
    m.scales[y] = scale
    return y


def spelled_out_gelu():
    m = Quantized("uint8")
    x = requantized(m, m.MatMul(m.x(256, 32), m.w(values=m.normal(32, 128) / 8)))
    shifted = requantized(m, m.Add(requantized(m, m.Erf(x)), m.c(1.0)))
    return m.finish(m.Mul(requantized(m, m.Mul(x, shifted)), m.c(0.5)))


def pool_then_conv():
    m = Quantized("uint16")
    x = requantized(m, m.MaxPool(m.x(1, 32, 8, 8), kernel_shape=[3, 3]))
    w = m.w(values=m.normal(32, 32, 1, 1) / 6, axis=0)
    return m.finish(m.Conv(x, w, m.bias(32, x, w)))


def maximum_of_itself():
    m = Quantized("uint8")
    x = requantized(m, m.Mul(m.x(1, 64, 7, 7), m.c(m.rng.uniform(0.5, 1, (64, 1, 1)))))
    doubled = requantized(m, m.Add(x, x))
    encoding = m._nodes[-1].input[1:]
    y = m.DequantizeLinear(m.QuantizeLinear(m.Max(doubled, doubled), *encoding), *encoding)
    return m.finish(m.Add(y, m.x(1, 64, 7, 7)))


def scaled_channels():
    m = Quantized("uint16")
    steps = np.linspace(-128, 127, 32).astype("i1").reshape(32, 1, 1, 1)
    w = m.DequantizeLinear(steps, 0.01, np.int8(0))
    return m.finish(m.Conv(m.x(1, 32, 8, 8), w, group=32))


def softmax(dtype, size, scale):
    m = Quantized(dtype, size=size)
    return m.finish(m.Softmax(m.x(8, 1000 if size == 1 else 16)), encoding=(scale, m.dtype.type(0)))


def clamped_sum():
    m = Quantized("uint8")
    return m.finish(m.Clip(requantized(m, m.Add(m.x(4, 8), m.x(4, 8))), 1.0, 2.0))


def negative_difference():
    m = Quantized("uint16")
    x = m.x(values=m.rng.uniform(-3, -1, (1, 1, 8, 8)))
    y = requantized(m, m.Conv(x, m.w(values=np.ones((1, 1, 1, 1)))))
    return m.finish(m.Sub(y, m.c(-1.0)))


def tanh_of_rows():
    m = Quantized("uint16")
    return m.finish(m.Tanh(m.x(16, 4)))


# The rule, a model that needs it, and the steps that the result may then be off.
FAULTS = [
    ("bias_scale", lambda: case("conv_bias_scale", "uint8"), 1),
    ("choice_of_one", maximum_of_itself, 2),
    ("clamp_without_zero", clamped_sum, 2),
    ("conversions_at_the_edge", lambda: case("matmul_uint16", "uint8"), 1),
    ("narrow_rms_norm", lambda: case("rms_norm", "uint8", (8, 7, 4)), 1),
    ("negative_subtrahend", negative_difference, 8),
    ("pointwise_depthwise", scaled_channels, 4),
    (
        "quantized_running_sum",
        lambda: case("cumulative_sum", "uint8", output_slack=(-0.3, -0.3)),
        1,
    ),
    ("scalar_addend", spelled_out_gelu, 4),
    ("small_weights", lambda: case("matmul_int4", "uint16", (8, 8, 8)), 2),
    ("softmax_encoding", lambda: case("softmax", "uint8", output_slack=(1, 0)), 1),
    ("softmax_encoding", lambda: softmax("uint8", 1, 5e-5), 1),
    ("softmax_of_fine_steps", lambda: softmax("uint16", 0.01, 2.0**-16), 32),
    ("tanh_of_16_rows", tanh_of_rows, 64),
    ("vanishing_weights", lambda: case("conv_dead_channel", "uint16"), 4),
    ("vanishing_weights", lambda: case("conv_depthwise_dead_channel", "uint16"), 8),
    ("wide_functions", lambda: case("log", "uint16"), 1),
    ("wide_functions", lambda: case("sin", "uint16", size=0.001), 1),
    ("wide_hard_sigmoid", lambda: case("hardsigmoid", "uint16", output_slack=(0, 1)), 2),
    ("wide_l2_norm", lambda: case("lp_norm", "uint16", output_slack=(-0.2, -0.2)), 2),
    ("wide_rescaling", pool_then_conv, 4),
    ("wide_slopes", lambda: case("prelu", "uint16", (8, 5, 6)), 4),
]


@pytest.mark.parametrize(("name", "make", "steps"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_fault(name, make, steps):
    m = make()
    try:
        off = steps_off(m, open_session(m, disable_quirks=name))
    except BackendError:
        off = np.inf
    assert off > 4 * steps
    check_steps(m, steps)


def test_matmul_is_never_offered_what_would_crash_the_validator():
    x = Grid(UINT8, 1.0, 0).tensor((2, 2))
    by_column = Tensor((2, 2), UINT8, Encoding((1.0, 2.0), (0, 0), 1))
    for inputs, reason in (((x, by_column), "per-channel"), ((x, x, x), "bias")):
        with pytest.raises(Unsupported, match=reason):
            quantized_matmul_extras(Emitter(Target("htp")), Node(Op.MatMul, inputs, (x,), {}))


def test_every_quantized_quirk_is_tested():
    ours = {q.name for q in quirks() if ".rules.quantized_" in q.function.__module__}
    assert ours == {"quantized_matmul_extras", *(fault[0] for fault in FAULTS)}
