import numpy as np
import pytest
from support import Model, check, check_declined, normal, single
from support.faults import LARGE, Fault, each_fault, floats


def cast_round_trip():
    m = Model()
    m.Cast(m.Cast(m.input(normal(16)), to=7), to=1)
    return m


FAULTS = [
    Fault("cast_round_trip", cast_round_trip()),
    Fault("cast_round_trip", single("Cast", floats(-2.75, -0.75, 0.75, 1.5, 2.75), to=7)),
    Fault("cast_to_bool", single("Cast", floats(-2, -0.25, 0, 0.5, 3), to=9)),
    Fault("cast_to_bool", single("Cast", np.array([-2, 0, 256], "i4"), to=9)),
    Fault(
        "infinity_by_sign", single("IsInf", np.array([np.inf, -np.inf], "f2"), detect_positive=0)
    ),
    Fault("integer_reshape", single("Reshape", LARGE.reshape(2, 2, 4, 4, 4), [4, 4, 4, 2, 2])),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)


def test_non_finite_float32():
    model = single("IsNaN", floats(np.nan, np.inf, 1e5, 1))
    check_declined(model, "cannot tell NaN")
    with pytest.raises(AssertionError):
        check(model, disable_quirks="non_finite_float32")
