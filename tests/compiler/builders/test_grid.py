import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import check, check_declined, normal, reference, single

flags, sides = st.integers(0, 1), st.integers(2, 9)
paddings = st.sampled_from(["zeros", "border", "reflection"])


def grid_of(*shape):
    """Odd multiples of 1/32, which half precision maps to positions without rounding."""
    return (np.random.default_rng(shape).integers(-28, 28, shape) / 16 + 1 / 32).astype("f4")


@pytest.mark.parametrize(
    ("mode", "rank"), [("linear", 2), ("nearest", 2), ("cubic", 2), ("linear", 3), ("nearest", 3)]
)
@given(st.data(), paddings, flags, st.sampled_from([1, 2, 2]))
def test_grid_sample(backend, mode, rank, data, padding, aligned, fed):
    batch, channels = data.draw(st.integers(1, 2)), data.draw(st.sampled_from([1, 3, 33]))
    x = normal(batch, channels, *(data.draw(sides) for _ in range(rank)))
    grid = grid_of(batch, *(data.draw(st.integers(1, 5)) for _ in range(rank)), rank)
    model = single(
        "GridSample", x, grid, inputs=fed, mode=mode, padding_mode=padding, align_corners=aligned
    )
    check(model, backend_type=backend, atol=0.01)


def test_gridsample_bilinear(backend):
    grid = np.clip(normal(1, 6, 6, 2, scale=0.7), -1.125, 1.125)
    check(
        single("GridSample", normal(1, 3, 8, 8), grid, inputs=2), backend_type=backend, atol=0.0065
    )


def test_large_images(backend):
    x, grid = normal(1, 2, 100, 300), grid_of(1, 4, 5, 2)
    check(single("GridSample", x, grid, inputs=2), backend_type=backend)
    check(single("GridSample", x, grid, mode="cubic"), backend_type=backend)
    check_declined(single("GridSample", x, grid, inputs=2, mode="cubic"), "too coarse")


@given(st.lists(sides, min_size=2, max_size=3), flags)
def test_affine_grid(backend, sizes, aligned):
    theta = normal(2, len(sizes), len(sizes) + 1)
    check(single("AffineGrid", theta, [2, 3, *sizes], align_corners=aligned), backend_type=backend)


@given(st.integers(1, 2), st.integers(1, 2), st.integers(1, 2), flags, flags)
def test_deform_conv(backend, group, offset_group, stride, pad, masked):
    x, w = normal(2, 4, 6, 7), normal(6, 4 // group, 2, 3)
    attributes = {"group": group, "strides": [stride] * 2, "pads": [pad] * 4}
    sizes = reference(single("Conv", x, w, **attributes))[0].shape[2:]
    mask = abs(normal(2, 6 * offset_group, *sizes)) if masked else None
    operands = x, w, normal(2, 12 * offset_group, *sizes), normal(6), mask
    model = single("DeformConv", *operands, inputs=5, offset_group=offset_group, **attributes)
    check(model, backend_type=backend)
