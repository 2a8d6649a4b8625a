import numpy as np
import pytest
from support import Model, check, normal, single
from support.faults import Fault, each_fault
from support.qdq import Quantized


def pool(op, x, kernel, stride=1, **attributes):
    return single(op, normal(*x), kernel_shape=kernel, strides=[stride] * 2, **attributes)


def window_of_a_row():
    m = Quantized("uint8")
    return m.finish(m.MaxPool(m.x(2, 35, 8), kernel_shape=[7], strides=[3]))


FAULTS = [
    Fault("single_window", window_of_a_row(), steps=1),
    Fault(
        "average_pool",
        pool("AveragePool", (1, 3, 14, 16), [7, 5], pads=[3, 2] * 2, count_include_pad=1),
    ),
    Fault("average_pool", pool("AveragePool", (1, 3, 20, 28), [9, 9], 2)),
    Fault("wide_max_pool", pool("MaxPool", (1, 40, 13, 15), [7, 7], 2, pads=[3] * 4)),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)


@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (1, 8, 1, 8)], ids=["one channel", "one row"])
def test_a_quantized_average_leaves_the_padding_out(shape):
    m, zero = Model(), np.uint8(128)
    x = m.qdq(m.input(normal(*shape)), 0.04, zero)
    m.qdq(m.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4), 0.02, zero)
    check(m, atol=0.05)


@pytest.mark.parametrize(("kernel", "stride"), [([7, 1], 2), ([2, 1], 2), ([8, 8], 8)])
@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
def test_pools_that_would_crash(op, kernel, stride):
    check(pool(op, (1, 3, 22, 16), kernel, stride))
