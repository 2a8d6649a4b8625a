import numpy as np
from support.faults import Fault, each_fault, fault_of
from support.qdq import Quantized


def softmax_of_relu():
    m = Quantized("uint16")
    return m.finish(m.Softmax(m.qdq(m.Relu(m.x(4, 13)), 5e-5, np.uint16(0))))


FAULTS = [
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


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)
