import numpy as np
import pytest
from support import normal

from qnn_ep.provider.check.criterion import Floors, Output


@pytest.mark.parametrize("is_quantized_inside", [False, True])
@pytest.mark.parametrize("no_number", [np.nan, np.inf])
@pytest.mark.parametrize("wrong", [slice(None), slice(1)], ids=["all", "one"])
def test_a_floor_that_is_no_number_excuses_nothing(wrong, no_number, is_quantized_inside):
    expected = normal(4096)
    actual, in_half = expected.copy(), expected * 1.001
    actual[wrong] += 1.5
    in_half[7] = no_number
    unquantized = expected * 1.01 if is_quantized_inside else None
    floors = Floors(in_half, unquantized, np.ones(expected.shape, bool))
    output = Output(expected, is_quantized=False, is_mask=False)
    assert "against the CPU provider" in output.problem(actual, lambda: floors)
    assert output.problem(expected * 1.002, lambda: floors) is None
