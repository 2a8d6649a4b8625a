import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import check, normal
from support.optimizations import FLOAT, KINDS, U8, Net, check_optimization

few = settings(max_examples=max(8, settings.default.max_examples // 3))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_stem_runs_on_blocks(kind, per_channel):
    m = Net(kind)
    m.conv(m.fed(1, 3, 128, 96), 32, 3, 7, 7, strides=[2, 2], pads=[3] * 4, per_channel=per_channel)
    assert "SpaceToDepth" in check_optimization(m, "space_to_depth", cheaper=True)[0]


@few
@given(
    kernel=st.tuples(st.integers(3, 8), st.integers(3, 8)),
    pads=st.lists(st.integers(0, 2), min_size=4, max_size=4),
    batch=st.integers(1, 2),
    channels=st.integers(1, 4),
)
def test_any_stem_is_right(kernel, pads, batch, channels):
    m = Net()
    m.conv(m.fed(batch, channels, 80, 86), 5, channels, *kernel, strides=[2, 2], pads=pads)
    check(m)


def upsampler(kind, taps, stride, pads, extra=0, axis=None):
    m = Net(kind)
    w = m.weights(64, 32, taps, fan_in=128, axis=axis)
    attributes = {"strides": [stride], "pads": pads, "output_padding": [extra]}
    m.held(m.ConvTranspose(m.fed(1, 64, 32), w, normal(32), **attributes))
    return m


@pytest.mark.parametrize(("kind", "axis"), [(FLOAT, None), (U8, None), (U8, 1)])
def test_a_transposed_convolution_becomes_a_plain_one(kind, axis):
    on, _ = check_optimization(upsampler(kind, 16, 8, [4, 4], axis=axis), "polyphase")
    assert "TransposeConv2d" not in on


@few
@given(stride=st.integers(2, 5), overlap=st.integers(0, 6), data=st.data())
def test_any_transposed_convolution_is_right(stride, overlap, data):
    before = data.draw(st.integers(0, overlap))
    check(upsampler(FLOAT, stride + overlap, stride, [before, overlap - before]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_dilated_kernel_is_filled_in(kind):
    m = Net(kind)
    m.conv(m.fed(1, 64, 512), 64, 64, 3, dilations=[2], pads=[4, 0])
    check_optimization(m, "dense_taps")


def residual_stack(taps, dilation, before, channels=32, length=2048):
    m = Net()
    x, pads = m.fed(1, channels, length), [before, (taps - 1) * dilation - before]
    y = m.conv(m.LeakyRelu(x), channels, channels, taps, dilations=[dilation], pads=pads)
    m.conv(m.Add(x, y), 1, channels, 7, pads=[3, 3])
    return m


def test_time_is_folded_into_channels():
    check_optimization(residual_stack(7, 3, 9, length=4096), "fold_time", cheaper=True)


@few
@given(taps=st.integers(3, 11), dilation=st.integers(1, 12), causal=st.booleans())
def test_any_folded_stack_is_right(taps, dilation, causal):
    reach = (taps - 1) * dilation
    check(residual_stack(taps, dilation, reach if causal else reach // 2, 16, 1024))


@pytest.mark.parametrize("kind", KINDS)
def test_a_sequence_is_convolved_in_stretches(kind):
    m = Net(kind)
    y = m.held(m.Gelu(m.conv(m.fed(1, 128, 150), 256, 128, 3, pads=[1, 1])))
    m.conv(y, 128, 256, 3, pads=[1, 1], strides=[2])
    check_optimization(m, "tile_rows", cheaper=True)


@few
@given(
    length=st.integers(100, 200),
    taps=st.integers(2, 5),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    pads=st.lists(st.integers(0, 3), min_size=2, max_size=2),
)
def test_any_convolution_in_stretches_is_right(length, taps, stride, dilation, pads):
    m = Net()
    m.conv(m.fed(1, 128, length), 128, 128, taps, strides=[stride], dilations=[dilation], pads=pads)
    check(m)
