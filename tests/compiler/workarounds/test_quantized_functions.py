import numpy as np
from support import reference
from support.faults import Fault, case, each_fault
from support.qdq import Quantized, fit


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


def next_to_nothing(op, dtype, number, *shape):
    m, one = Quantized(dtype), np.ones(shape, dtype)
    c = m.DequantizeLinear(one if number else 0 * one, float(number or 1), m.dtype.type(0))
    top = np.iinfo(dtype).max
    return m.finish(m.node(op, m.x(12, 64), c), encoding=(16 / top, m.dtype.type(top // 3)))


FAULTS = [
    Fault("neutral_operand", next_to_nothing("Add", "uint8", 0, 12, 64), steps=1),
    Fault("neutral_operand", next_to_nothing("Add", "uint16", 0), steps=2),
    Fault("neutral_operand", next_to_nothing("Add", "uint16", 1e-14, 64), steps=2),
    Fault("neutral_operand", next_to_nothing("Div", "uint16", 1), steps=2),
    Fault("wide_functions", case("atan", "uint16", (19, 9, 14)), steps=2, is_unsafe=True),
    Fault("clamp_without_zero", clamped_sum(), steps=2),
    Fault("narrow_rms_norm", case("rms_norm", "uint8", (9, 2, 64)), steps=1),
    Fault("negative_subtrahend", negative_difference(), steps=8),
    Fault(
        "quantized_running_sum", case("cumulative_sum", "uint8", output_slack=(-0.3, -0.3)), steps=1
    ),
    Fault("scalar_addend", spelled_out_gelu(), steps=4),
    Fault("softmax_encoding", case("softmax", "uint8", output_slack=(1, 0)), steps=1),
    Fault("softmax_encoding", softmax("uint8", 1, 5e-5), steps=1),
    Fault("softmax_of_fine_steps", softmax("uint16", 0.01, 2.0**-16), steps=32),
    Fault("tanh_of_16_rows", tanh_of_rows(), steps=64),
    Fault("wide_functions", case("log", "uint16"), steps=1),
    Fault("wide_functions", case("sin", "uint16", size=0.001), steps=1),
    Fault("wide_hard_sigmoid", case("hardsigmoid", "uint16", output_slack=(0, 1)), steps=2),
    Fault("wide_l2_norm", case("lp_norm", "uint16", output_slack=(-0.2, -0.2)), steps=2),
    Fault("wide_rescaling", pool_then_conv(), steps=4),
    Fault("wide_slopes", case("prelu", "uint16", (8, 5, 6)), steps=4),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)
