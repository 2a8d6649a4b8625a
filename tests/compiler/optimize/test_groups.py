"""A detector's box decoding, and other short groups of channels."""

import numpy as np
import pytest
from support import normal
from support.optimizations import Net, check_optimization


def decoder(bins, side=32, gain=1):
    m, parts = Net(), []
    for size in (side, side // 2):
        x = m.fed(1, 16, size, size)
        sides = m.Mul(m.conv(x, 4 * bins, 16, 1, 1), float(gain)), m.conv(x, 8, 16, 1, 1)
        parts.append(m.Reshape(m.Concat(*sides, axis=1), [1, 4 * bins + 8, -1]))
    boxes, classes = m.Split(m.Concat(*parts, axis=2), [4 * bins, 8], axis=1, outputs=2)
    by_side = m.Transpose(m.Reshape(boxes, [1, 4, bins, -1]), perm=[0, 2, 1, 3])
    steps = np.arange(bins, dtype="f4").reshape(1, bins, 1, 1)
    return m.output(m.Conv(m.Softmax(by_side, axis=1), steps, normal(1)), m.Sigmoid(classes))


@pytest.mark.parametrize(("bins", "gain"), [(16, 1), (17, 1), (5, 60)])
def test_a_softmax_of_bins_runs_on_all_sides_at_once(bins, gain):
    on, off = check_optimization(decoder(bins, gain=gain), "packed_groups", enough_db=55)
    assert ("Softmax" in on, "Softmax" in off) == (False, True)


def test_few_rows_keep_their_softmax():
    check_optimization(decoder(16, side=8), "packed_groups", fires=False)


def test_slices_take_their_channels_from_before_the_concat():
    on, off = check_optimization(decoder(16), "unjoined_channels", cheaper=True)
    assert on.count("StridedSlice") < off.count("StridedSlice")
    assert (on.count("Sigmoid"), off.count("Sigmoid")) == (2, 1)
