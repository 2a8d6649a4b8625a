import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import check, check_declined, normal, single


@st.composite
def windows(draw):
    """An input, and the attributes that all pools share."""
    rank = draw(st.sampled_from([1, 2, 2, 3]))
    auto_pad = draw(st.sampled_from(["NOTSET"] * 4 + ["VALID", "SAME_UPPER", "SAME_LOWER"]))
    same = auto_pad.startswith("SAME")
    dilated = not same and draw(st.sampled_from([False, False, True]))
    kernel = [draw(st.integers(1, 11 - 3 * rank)) for _ in range(rank)]
    dilations = [draw(st.integers(1, 3 if dilated else 1)) for _ in kernel]
    strides = [draw(st.integers(1, min(k, 4) if same else 4)) for k in kernel]
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    if auto_pad == "NOTSET":
        attributes["pads"] = [draw(st.integers(0, k - 1)) for k in kernel * 2]
        attributes["ceil_mode"] = draw(st.integers(0, 1))
    sizes = [
        k * d + draw(st.integers(0, 30 // rank**2)) for k, d in zip(kernel, dilations, strict=True)
    ]
    x = normal(draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 33])), *sizes)
    return x, attributes | {"auto_pad": auto_pad}


@given(windows(), st.sampled_from([0, -5]))
def test_max_pool(backend, window, shift):
    x, attributes = window
    check(single("MaxPool", x + shift, opset=22, **attributes), backend_type=backend)


@given(windows(), st.integers(0, 1))
def test_average_pool(backend, window, counts_padding):
    x, attributes = window
    model = single("AveragePool", x, opset=22, count_include_pad=counts_padding, **attributes)
    check(model, backend_type=backend)


@given(windows(), st.integers(1, 3), st.sampled_from([0.01, 1, 100]))
def test_lp_pool(backend, window, p, scale):
    x, attributes = window
    check(single("LpPool", x * scale, opset=22, p=p, **attributes), backend_type=backend)


@given(
    st.sampled_from(["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"]),
    st.lists(st.sampled_from([1, 2, 7, 40]), min_size=1, max_size=3),
)
def test_global_pool(backend, op, sizes):
    check(single(op, normal(2, 3, *sizes) + 1), backend_type=backend)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_max_pool_of_integers(backend, dtype):
    x = np.random.default_rng(0).integers(0, 256, (1, 2, 5, 5)).astype(dtype)
    check(single("MaxPool", x, kernel_shape=[2, 3], pads=[1, 2, 1, 2]), backend_type=backend)


def test_maxpool3d(backend):
    model = single("MaxPool", normal(1, 4, 4, 6, 8), kernel_shape=[2] * 3, strides=[2] * 3)
    check(model, backend_type=backend)


def test_indices_are_declined():
    check_declined(single("MaxPool", normal(1, 1, 4, 4), kernel_shape=[2, 2], outputs=2), "Indices")


def test_a_window_of_one_element_with_a_stride(backend):
    x = normal(1, 33, 4, 4, 3)
    check(single("AveragePool", x, kernel_shape=[1, 2, 1], strides=[2, 3, 3]), backend_type=backend)
