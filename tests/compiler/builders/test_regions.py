import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import check, check_declined, normal, reference, single

small = st.integers(1, 3)


def boxes(seed, count=4):
    """Some reach outside an image of 16 x 16."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(-8, 56, (count, 2)) / 4
    return np.hstack([corners, corners + rng.integers(1, 40, (count, 2)) / 4]).astype("f4")


@given(
    st.integers(0, 99),
    small,
    small,
    st.integers(0, 2),
    st.sampled_from([1.0, 0.5]),
    st.booleans(),
    st.sampled_from([1, 3]),
)
def test_roi_align(backend, seed, height, width, ratio, scale, aligned, fed):
    fed = fed if ratio else 1
    operands = normal(2, 3, 16, 16), boxes(seed) / np.float32(scale), np.array([1, 0, 0, 1])
    attributes = {"output_height": height, "output_width": width, "sampling_ratio": ratio}
    attributes["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"
    model = single("RoiAlign", *operands, inputs=fed, spatial_scale=scale, **attributes)
    check(model, backend_type=backend, atol=0.02)


def test_roi_align_in_max_mode_is_declined():
    operands = normal(1, 1, 16, 16), boxes(0, 1), np.array([0])
    check_declined(single("RoiAlign", *operands, mode="max"), "average mode")


@given(st.integers(0, 99), small, small, st.sampled_from([1.0, 0.5]))
def test_max_roi_pool(backend, seed, height, width, scale):
    rois = np.hstack([np.float32([[1], [0], [0], [1]]), boxes(seed)])
    model = single(
        "MaxRoiPool", normal(2, 3, 12, 16), rois, pooled_shape=[height, width], spatial_scale=scale
    )
    check(model, backend_type=backend)


@given(
    st.lists(st.tuples(small, small, st.integers(1, 2), st.integers(0, 2)), min_size=1, max_size=3)
)
def test_col2im(backend, axes):
    axes = [(k, s, d if len(axes) == 2 else 1, p) for k, s, d, p in axes]
    block, strides, dilations, pads = map(list, zip(*axes, strict=True))
    counts = [(6 + 2 * p - (k - 1) * d - 1) // s + 1 for k, s, d, p in axes]
    x = normal(2, 2 * int(np.prod(block)), int(np.prod(counts)))
    model = single(
        "Col2Im", x, [6] * len(axes), block, strides=strides, dilations=dilations, pads=pads * 2
    )
    check(model, backend_type=backend)


@pytest.mark.parametrize("shape", [None, [2, 3, 5, 7]])
def test_max_unpool(backend, shape):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled = reference(single("MaxPool", normal(*shape or (2, 3, 4, 6)), outputs=2, **window))
    check(
        single("MaxUnpool", *pooled, *[shape] if shape else [], inputs=2, **window),
        backend_type=backend,
    )
