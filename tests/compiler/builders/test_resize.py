import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import check, check_declined, normal, qnn_ops, single

TRANSFORMS = [
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
factors = st.sampled_from([0.3, 0.5, 0.6, 0.75, 1.0, 1.3, 1.5, 2.0, 2.0, 3.0, 4.0])


@st.composite
def targets(draw, ranks=(2,)):
    """An image, and either scales or sizes that change its shape."""
    sizes = [draw(st.integers(4, 17)) for _ in range(draw(st.sampled_from(ranks)))]
    x = normal(draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 33])), *sizes)
    scales = np.array([1, 1, *(draw(factors) for _ in sizes)], np.float32)
    shape = (scales * x.shape).astype(np.int64)
    assume(tuple(shape) != x.shape)
    # ONNX Runtime infers 12 for 10 times 1.3, and computes 13. That has a test of its own.
    assume(np.array_equal(shape, (scales * np.float32(x.shape)).astype(np.int64)))
    return (x, None, scales) if draw(st.booleans()) else (x, None, None, shape)


@given(targets(ranks=(1, 2, 2, 3)), st.sampled_from(TRANSFORMS), st.sampled_from(ROUNDINGS))
def test_nearest(backend, operands, transform, rounding):
    model = single(
        "Resize", *operands, coordinate_transformation_mode=transform, nearest_mode=rounding
    )
    # HTP may flush what is subnormal in half precision, which is anything under 2^-14.
    check(model, backend_type=backend, rtol=1e-6, atol=2.0**-14)


def test_a_size_that_onnx_runtime_infers_wrongly_is_declined():
    check_declined(single("Resize", normal(1, 1, 4, 10), None, np.float32([1, 1, 1, 1.3])), "13")


@given(targets(ranks=(2, 2, 3)), st.sampled_from(TRANSFORMS), st.sampled_from([0, 0, 1]))
def test_linear(backend, operands, transform, antialias):
    attributes = {"coordinate_transformation_mode": transform, "antialias": antialias}
    check(single("Resize", *operands, mode="linear", **attributes), backend_type=backend)


@given(
    targets(),
    st.sampled_from(TRANSFORMS),
    st.booleans(),
    st.booleans(),
    st.sampled_from([-0.5, -0.75]),
)
def test_cubic(backend, operands, transform, antialias, exclude, a):
    attributes = {"antialias": antialias, "exclude_outside": exclude, "cubic_coeff_a": a}
    model = single(
        "Resize", *operands, mode="cubic", coordinate_transformation_mode=transform, **attributes
    )
    check(model, backend_type=backend)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_crop_with_extrapolation(backend, mode):
    roi = [0, 0, -0.2, 0.3, 1, 1, 0.9, 1.4]
    attributes = {
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "extrapolation_value": 7.0,
    }
    model = single("Resize", normal(1, 2, 6, 7), roi, None, [1, 2, 5, 9], mode=mode, **attributes)
    check(model, backend_type=backend)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_axes_and_aspect_ratio(backend, policy):
    attributes = {"axes": [3, 2], "keep_aspect_ratio_policy": policy, "mode": "linear"}
    check(
        single("Resize", normal(1, 2, 5, 7), None, None, [9, 12], **attributes),
        backend_type=backend,
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_forms(backend, mode):
    x, scales = normal(1, 2, 5, 6), [1.0, 1.0, 2.0, 1.5]
    check(single("Upsample", x, opset=7, scales=scales, mode=mode), backend_type=backend)
    check(single("Upsample", x, scales, opset=9, mode=mode), backend_type=backend)
    check(single("Resize", x, [1.0, 1.0, 0.6, 2.5], opset=10, mode=mode), backend_type=backend)


@pytest.mark.parametrize(
    ("mode", "op"), [("nearest", "ResizeNearestNeighbor"), ("linear", "ResizeBilinear")]
)
def test_doubling_is_one_op(mode, op):
    assert op in qnn_ops(
        check(single("Resize", normal(1, 4, 6, 6), None, [1.0, 1, 2, 2], mode=mode))
    )


@pytest.mark.parametrize("transform", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize(
    ("old", "new"), [((3, 700), (5, 1900)), ((1500, 2), (901, 3)), ((9,), (20,))]
)
def test_long_axes_keep_their_precision(backend, transform, old, new):
    x, attributes = normal(1, 2, *old), {"coordinate_transformation_mode": transform}
    check(
        single("Resize", x, None, None, [1, 2, *new], mode="linear", **attributes),
        backend_type=backend,
    )


def test_resize_cubic_fractional_scale(backend):
    model = single("Resize", normal(1, 3, 7, 7), None, [1, 1, 1.5, 1.5], mode="cubic")
    check(model, backend_type=backend)


def test_integers_are_not_interpolated(backend):
    x = np.arange(12, dtype=np.int32).reshape(1, 1, 3, 4) * 5003
    check(single("Resize", x, None, [1.0, 1, 2, 2]), backend_type=backend)
    check_declined(single("Resize", x, None, [1.0, 1, 2, 2], mode="linear"), "nearest mode only")
