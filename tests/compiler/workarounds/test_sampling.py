import numpy as np
import pytest
from support import Model, check, normal, single
from support.faults import Fault, each_fault


def product_of_padded_rows():
    m = Model()
    m.MatMul(m.Pad(m.Abs(m.input(normal(4, 8))), [0, 0, 0, 2], 3.0), normal(10, 4))
    return m


FAULTS = [
    Fault("edge_pad", single("Pad", normal(1, 8, 40), [0, 0, 5, 0, 0, 6], mode="edge")),
    Fault("pad_at_end_of_last_axis", single("Pad", normal(2, 2), [0, 0, 1, 2], 2.0)),
    Fault("pad_at_end_of_last_axis", product_of_padded_rows()),
    Fault("reflect_pad", single("Pad", normal(5), [2, 0], mode="reflect"), "cpu"),
    Fault(
        "resize_to_one",
        single("Resize", normal(1, 3, 2, 8), None, None, [1, 3, 5, 1], mode="linear"),
        "cpu",
    ),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)


@pytest.mark.parametrize(("scale", "zero"), [(0.05, np.uint8(100)), (2e-4, np.uint16(30000))])
@pytest.mark.parametrize("width", [4, 288])
def test_quantized_rows_are_padded_at_their_end(scale, zero, width):
    m = Model()
    x = m.qdq(m.input(normal(3, width)), scale, zero)
    m.qdq(m.Pad(x, [0, 0, 0, 1], 1.5), scale, zero)
    check(m, atol=1.1 * scale)
