import pytest
from support import normal
from support.optimizations import FLOAT, KINDS, U8, U16, Net, check_optimization

pytestmark = pytest.mark.slow


def normalized_layers(kind, rows, width):
    m = Net(kind)
    x = m.fed(1, rows, width)
    for _ in range(2):
        hidden = m.held(m.Gelu(m.linear(x, width, 2 * width)))
        total = m.held(m.Add(x, m.linear(hidden, 2 * width, width)), -8.0, 8.0)
        gain = m.weights(width, fan_in=1)
        x = m.held(m.LayerNormalization(total, gain, normal(width, scale=0.3)), -10.0, 10.0)
    return m


@pytest.mark.parametrize(("rows", "width"), [(16, 384), (32, 256), (104, 768)])
def test_rows_are_tiled_around_a_16_bit_norm(rows, width):
    on, _ = check_optimization(normalized_layers(U16, rows, width), "tile_rows")
    assert "FullyConnected" not in on


@pytest.mark.parametrize(("rows", "width"), [(32, 384), (128, 256)])
def test_an_8_bit_norm_is_tiled_alone(rows, width):
    on, _ = check_optimization(normalized_layers(U8, rows, width), "tile_norms", cheaper=True)
    assert "FullyConnected" in on


@pytest.mark.parametrize(
    ("kind", "rows", "width"),
    [(FLOAT, 32, 384), (U16, 8, 768), (U16, 64, 64), (U16, 50, 384), (U8, 30, 384)],
)
@pytest.mark.parametrize("name", ["tile_rows", "tile_norms"])
def test_other_norms_stay_as_they_are(kind, rows, width, name):
    check_optimization(normalized_layers(kind, rows, width), name, fires=False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("length", "taps", "stride", "pads", "stays"),
    [
        (300, 3, 2, [1, 1], True),
        (304, 5, 2, [2, 2], True),
        (320, 4, 2, [0, 2], True),
        (300, 5, 2, [2, 2], False),  # It would read the rows that fill up the last stretch.
        (294, 3, 2, [1, 1], True),  # The one before is folded into stretches that suit it.
    ],
)
def test_a_second_convolution_takes_its_margins_from_the_stretches(
    kind, length, taps, stride, pads, stays
):
    m = Net(kind)
    y = m.conv(m.fed(1, 128, 2 * length), 128, 128, 3, pads=[1, 1], strides=[2])
    m.conv(m.held(m.Gelu(y)), 128, 128, taps, pads=pads, strides=[stride])
    on, _ = check_optimization(m, "tile_rows")
    assert (on.count("StridedSlice") < 16) == stays
