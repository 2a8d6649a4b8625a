import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from support import Model, check, check_declined, normal
from support.faults import Fault, conv, each_fault
from support.qdq import Quantized

from qnn_ep.backend.install import install_cpu_backend


def padded_conv(x, pads, w, **attributes):
    m = Model()
    image = m.Conv(m.input(normal(*x)), normal(x[1], x[1], *[1] * (len(x) - 2)))
    m.Conv(m.Pad(image, pads), normal(*w), normal(w[0]), **attributes)
    return m


def scaled_then_strided():
    m = Model()
    y = m.Conv(m.input(normal(1, 32, 1, 24)), normal(32, 1, 1, 1), group=32)
    m.Conv(y, normal(32, 32, 1, 1), strides=[2, 2])
    return m


def depthwise_in_8_bits():
    m, zero = Model(), np.uint8(128)
    w = m.DequantizeLinear(np.rint(normal(3, 1, 2, 2) * 25).astype("i1"), 0.02, np.int8(0))
    m.qdq(
        m.Conv(m.qdq(m.input(normal(2, 3, 5, 12)), 0.04, zero), w, group=3, strides=[2, 2]),
        0.04,
        zero,
    )
    return m


def batch_norm_in_16_bits(channels):
    m = Quantized("uint16")
    gain, bias, mean = m.c(1 + m.normal(channels) / 5), m.c(m.normal(channels)), m.normal(channels)
    x, variance = m.x(1, channels, 7, 7), 1 + np.abs(m.normal(channels))
    return m.finish(m.BatchNormalization(x, gain, bias, mean, variance))


FAULTS = [
    Fault("dilated_conv", conv((1, 8, 16), (8, 8, 7), pads=[3, 3])),
    Fault("dilated_conv", conv((2, 8, 512), (8, 4, 2), dilations=[130], pads=[65, 65], group=2)),
    Fault("conv_window_in_padding", conv((1, 40, 13, 11), (40, 40, 2, 2), pads=[2, 2, 1, 1])),
    Fault(
        "conv_window_in_padding", conv((1, 3, 5, 7, 5), (3, 3, 3, 1, 4), pads=[2, 1, 1, 0, 0, 0])
    ),
    Fault(
        "wide_pad_before_conv",
        padded_conv((1, 40, 13, 11), [0, 0, 2, 2, 0, 0, 1, 1], (40, 40, 2, 2)),
    ),
    Fault(
        "long_dilated_depthwise", conv((2, 32, 28, 18), (32, 1, 9, 9), dilations=[2, 2], group=32)
    ),
    Fault("whole_image_kernel", conv((1, 4, 3, 3), (32, 4, 3, 3), strides=[3, 3], pads=[1] * 4)),
    Fault("deep_depthwise", conv((1, 514, 6, 16), (514, 1, 3, 3), group=514, pads=[1] * 4)),
    Fault("deep_depthwise", batch_norm_in_16_bits(320), steps=8, is_unsafe=True),
    Fault("long_strided_row", conv((1, 4, 80_000), (8, 4, 10), strides=[5]), is_unsafe=True),
    Fault("long_strided_row", conv((1, 128, 4000), (8, 128, 10), strides=[5]), is_unsafe=True),
    Fault("strided_pointwise", scaled_then_strided()),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)


def test_conv1d_wide_dilation(backend):
    check(conv((1, 128, 256), (128, 128, 7), dilations=[12], pads=[36, 36]), backend_type=backend)


def test_dilated_conv_after_a_pad_of_its_own():
    check(padded_conv((1, 8, 256), [0, 0, 40] * 2, (8, 8, 3), dilations=[40]))


def test_conv_of_short_line_is_declined():
    check_declined(conv((1, 8, 1, 2), (1, 8, 2, 2), pads=[1] * 4), "so small a convolution")


def test_a_convolution_of_nothing_but_padding_is_declined():
    check_declined(conv((1, 2, 1, 1), (2, 2, 1, 1), pads=[1] * 4, strides=[3, 3]), "every window")


def test_narrow_depthwise():
    check(depthwise_in_8_bits(), atol=0.05)


@pytest.mark.parametrize("window", [{}, {"strides": [2, 1], "dilations": [1, 2], "pads": [1] * 4}])
def test_depthwise_as_groups(window):
    """A worker hands the graph back as a context binary."""
    install_cpu_backend()
    model = conv((2, 4, 8, 8), (4, 1, 3, 3), group=4, **window)
    options = {"backend_type": "cpu", "worker_process": 1, "verify": "off"}
    with pytest.raises(Fail, match="number of outputs"):
        check(model, disable_quirks="depthwise_as_groups", **options)
    check(model, **options)
