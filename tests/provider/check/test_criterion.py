import warnings

import numpy as np
import pytest
from support import Model, normal, open_session, reference

import qnn_ep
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


def test_a_division_by_zero_is_not_taken_for_a_masked_row():
    m = Model()
    x = m.qdq(m.input(np.float32([[0, 1, 2, 0, 3, 0, 1, 2]])), 0.05, np.uint8(0))
    m.output(m.qdq(m.Div(x, x), 0.01, np.uint8(0)), m.Softmax(x))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", qnn_ep.QnnWarning)
        session = open_session(m, allow_cpu=True, offload_graph_io_quantization=False)
        np.testing.assert_allclose(session.run(None, m.feed)[0], reference(m)[0], atol=0.02)


@pytest.mark.parametrize(("off_by", "is_wrong"), [(0.13, False), (0.5, True)])
def test_a_deep_float_model_has_stray_elements_beyond_its_floor(off_by, is_wrong):
    """The figures are those of a cache, 12 layers into a language model that is right."""
    expected, noise = normal(64, 192), normal(64, 192, seed=1)
    actual, in_half = expected + 0.009 * noise, expected + 0.002 * noise
    expected[0, 0], actual[0, 0], in_half[0, 0] = 0, off_by, 0.013
    floors = Floors(in_half, None, np.ones(expected.shape, bool))
    output = Output(expected, is_quantized=False, is_mask=False)
    assert bool(output.problem(actual, lambda: floors)) == is_wrong


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_boxes_do_not_hide_scores(axes):
    boxes, scores = np.abs(normal(1, 4, 200)) * 300, np.abs(normal(1, 3, 200)) / 4
    expected, actual = (
        np.concatenate([boxes, x], 1).transpose(axes) for x in (scores, np.roll(scores, 1, 2))
    )
    floors = Floors(expected * 1.0005, None, np.ones(expected.shape, bool))
    output = Output(expected, is_quantized=False, is_mask=False)
    assert output.deviation(actual).sqnr_db > 50
    assert "in its channels of small values" in output.problem(actual, lambda: floors)
    assert output.problem(expected * 1.01, lambda: floors) is None
