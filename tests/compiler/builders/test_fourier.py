import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check, check_declined, normal, single

lengths = st.sampled_from([2, 5, 8, 12, 32])


@given(
    lengths,
    st.none() | lengths,
    st.integers(1, 2),
    st.sampled_from([17, 20]),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_dft(backend, size, length, axis, opset, inverse, onesided, is_complex):
    parts = 1 + (inverse if onesided else is_complex)
    size = length // 2 + 1 if inverse and onesided and length else size
    x = normal(2, size, 3, parts).swapaxes(1, axis)
    attributes = {"inverse": inverse, "onesided": onesided, "opset": opset}
    if opset == 17:
        model = single("DFT", x, length, axis=axis, **attributes)
    else:
        model = single("DFT", x, length, axis - 4, **attributes)
    check(model, backend_type=backend)


@given(lengths, st.integers(1, 9), st.sampled_from([None, "constant", "fed"]), st.booleans())
def test_stft(backend, length, step, windowed, onesided):
    m = Model()
    window = np.hanning(length + 2)[1:-1].astype("f4") if windowed else None
    window = m.input(window) if windowed == "fed" else window
    m.STFT(m.input(normal(2, 50, 1)), step, window, length, onesided=onesided)
    check(m, backend_type=backend)


def test_a_long_transform_is_declined():
    check_declined(single("DFT", normal(1, 4096, 1)), "length must be")
