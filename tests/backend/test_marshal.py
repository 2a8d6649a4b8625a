import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check, normal, qnn_ops

from qnn_ep.backend.marshal import stored_data
from qnn_ep.ir.tensor import FLOAT16, Tensor


def test_narrowing_rounds_as_numpy_does_and_saturates():
    halves = np.arange(0x7C00, dtype="u2").view("f2").astype("f4")
    ties = (halves[1:] + halves[:-1]) / 2
    near = [np.nextafter(ties, np.float32(toward)) for toward in (0, np.inf)]
    values = np.concatenate([halves, ties, *near, np.array([1e-30, 65520, 1e38], "f4")])
    values = np.concatenate([values, -values])
    got = stored_data(Tensor(values.shape, FLOAT16, data=values))
    np.testing.assert_array_equal(
        got.view("u2"), values.clip(-65504, 65504).astype("f2").view("u2")
    )


@given(
    perm=st.permutations(range(4)),
    step=st.sampled_from([1, -1, 2]),
    dtype=st.sampled_from(["f4", "f2", "i4", "?"]),
)
def test_weights_of_any_strides_are_packed_in_order(perm, step, dtype):
    value = (normal(70, 1, 3, 131) * 9).round().astype(dtype)[..., ::step].transpose(perm)
    got = stored_data(Tensor(value.shape, value.dtype, data=value))
    assert got.flags.c_contiguous
    np.testing.assert_array_equal(got, value)


@pytest.mark.parametrize(("scale", "zero"), [(0.05, np.uint8(100)), (2e-4, np.uint16(30000))])
def test_a_quantized_pad_takes_its_value(scale, zero):
    m = Model()
    m.qdq(m.Pad(m.qdq(m.input(normal(3, 4)), scale, zero), [0, 1, 0, 1], 1.5), scale, zero)
    assert qnn_ops(check(m, atol=1.1 * scale)) == ["Quantize", "Pad", "Dequantize"]
