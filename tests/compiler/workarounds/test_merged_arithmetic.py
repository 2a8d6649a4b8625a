import numpy as np
from support.faults import Fault, each_fault, fault_of
from support.qdq import Quantized


def softmax_of_relu():
    m = Quantized("uint16")
    return m.finish(m.Softmax(m.qdq(m.Relu(m.x(4, 13)), 5e-5, np.uint16(0))))


def swish(m, x):
    return m.Mul(x, m.qdq(m.Sigmoid(x), 2**-16, np.uint16(0)))


def swishes_of_an_image():
    m = Quantized("uint16")

    def layer(x):
        y = m.Conv(x, m.w(values=m.normal(8, 8, 3, 3) / 9), pads=[1] * 4)
        return swish(m, m.qdq(y, 2e-4, np.uint16(32768)))

    return m.finish(layer(m.qdq(layer(m.x(1, 8, 12, 12)), 1e-4, np.uint16(9000))))


def swish_of_normed_rows():
    m = Quantized("uint16")
    normed = m.LayerNormalization(m.x(9, 8, 12), m.c(1 + m.normal(12) / 5), m.c(m.normal(12) / 3))
    return m.finish(swish(m, m.qdq(normed, 2e-4, np.uint16(32768))))


def hard_swish_of_one_filter():
    m = Quantized("uint8")
    y = m.Conv(m.x(2, 257, 8, 4), m.w(values=m.normal(1, 257, 1, 1) / 8))
    return m.finish(m.HardSwish(m.qdq(y, 0.0177, np.uint8(188))))


def maximum_of_itself():
    m = Quantized("uint8")
    gate = m.qdq(m.Sigmoid(m.x(1, 64, 8, 8)), 1 / 255, np.uint8(0))
    return m.finish([gate, m.HardSwish(m.qdq(m.Max(gate, gate), 1 / 255, np.uint8(0)))])


FAULTS = [
    Fault("choice_of_one", maximum_of_itself(), steps=2),
    Fault("wide_swish", swishes_of_an_image(), steps=64),
    Fault("wide_swish", swish_of_normed_rows(), steps=64),
    Fault("hard_swish_of_one_filter", hard_swish_of_one_filter(), steps=4),
    Fault("clamp_before_softmax", softmax_of_relu(), steps=512, is_unsafe=True),
]


@fault_of(FAULTS, "cancelled_difference", "f2")
def complement(m, x, k):
    y = x(3, 8)
    m.Add(m.Sub(k(), y), y)


@fault_of(FAULTS, "uniform_addend")
def table_of_ones(m, x, k):
    m.Add(m.Mul(x(8), 2.0), np.ones((3, 8), "f4"))


@fault_of(FAULTS, "outer_square", "f2")
def outer_product(m, x, k):
    y = x(6, 4)
    m.Mul(m.Reshape(y, [24, 1]), m.Reshape(y, [1, 24]))


@fault_of(FAULTS, "sum_of_8_rows")
def eight_heads(m, x, k):
    m.Concat(m.Mul(m.Add(x(8, 32), x(8, 32)), x(8, 32)), m.Abs(x(8, 32)), axis=1)


@fault_of(FAULTS, "broadcast_before_norm")
def embedded_batch(m, x, k):
    m.LayerNormalization(m.Add(x(2, 16, 64), k(1, 16, 64)), k(64), k(64))


@fault_of(FAULTS, "broadcast_before_norm")
def embedded_batch_with_given_positions(m, x, k):
    m.LayerNormalization(m.Add(x(2, 48, 384), x(1, 48, 384)), k(384), k(384))


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)
