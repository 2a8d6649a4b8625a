import numpy as np
import pytest
from support import Model, check, normal, single
from support.faults import Fault, each_fault


def five_axes():
    return single("Where", normal(1, 3, 1, 5, 1) > 0, normal(2, 1, 4, 1, 7), normal(1), inputs=3)


FAULTS = [
    Fault("five_axes", five_axes()),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)


@pytest.mark.parametrize("factor", [0.0, 1.0])
def test_trivial_product_on_five_axes(factor):
    """Without the workaround, the process crashes."""
    m = Model()
    m.Floor(m.Mul(m.input(normal(3, 3, 2, 8, 8)), factor))
    check(m)


def test_product_with_a_short_constant_on_five_axes():
    m = Model()
    y = m.Relu(m.MatMul(m.input(normal(4, 8)), normal(8, 8)))
    m.Mul(m.Reshape(y, [1, 2, 4, 2, 2]), normal(2))
    check(m)


def test_a_pad_of_five_axes_keeps_its_value():
    check(single("Pad", np.float16(normal(1, 8, 4, 4, 4)), [0, 1, 1, 1, 0] * 2, np.float16(3)))


def test_the_square_of_a_tile_of_five_axes():
    m = Model()
    y = m.Tile(m.input(normal(2, 4, 8, 1, 3)), [1, 1, 1, 2, 1])
    m.Mul(y, y)
    check(m)
