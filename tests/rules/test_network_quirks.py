"""Forms of convolutions, pools, pads and norms that a backend gets wrong by itself."""

import numpy as np
import pytest
from support import Model, check, check_declined, normal, single

from qnn_ep.errors import BackendError


def conv(x, w, op="Conv", **attributes):
    filters = w[0] if op == "Conv" else w[1] * attributes.get("group", 1)
    return single(op, normal(*x), normal(*w, scale=0.1), normal(filters), **attributes)


def pool(op, x, kernel, stride=1, **attributes):
    return single(op, normal(*x), kernel_shape=kernel, strides=[stride] * 2, **attributes)


def padded_conv(x, pads, w, **attributes):
    m = Model()
    image = m.Conv(m.input(normal(*x)), normal(x[1], x[1], *[1] * (len(x) - 2)))
    m.Conv(m.Pad(image, pads), normal(*w), normal(w[0]), **attributes)
    return m


def heads(batch, rows, width):
    m = Model()
    y = m.MatMul(m.input(normal(batch, rows, 40)), normal(40, batch * width))
    m.Sigmoid(m.Reshape(y, [batch, rows, batch, width]))
    return m


def merged_heads(batch, rows, width):
    m = Model()
    weights, values = normal(batch, batch, rows, rows), normal(batch, batch, rows, width)
    y = m.Transpose(m.MatMul(m.input(weights), m.input(values)), perm=[0, 2, 1, 3])
    m.MatMul(m.Reshape(y, [batch, rows, -1]), normal(batch * width, 40))
    return m


def product_of_padded_rows():
    m = Model()
    m.MatMul(m.Pad(m.Abs(m.input(normal(4, 8))), [0, 0, 0, 2], 3.0), normal(10, 4))
    return m


def product_between_views(shape, before, after):
    m = Model()
    rows = m.Reshape(m.Sub(m.input(normal(*shape)), 2.0), before)
    m.Relu(m.Reshape(m.MatMul(rows, normal(before[-1], 4)), after))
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


# Without its workaround, each of these gives a wrong result or fails to finalize.
WRONG = [
    ("dilated_conv", "htp", conv((1, 8, 16), (8, 8, 7), pads=[3, 3])),
    ("dilated_conv", "htp", conv((2, 8, 512), (8, 4, 2), dilations=[130], pads=[65, 65], group=2)),
    ("conv_window_in_padding", "htp", conv((1, 40, 13, 11), (40, 40, 2, 2), pads=[2, 2, 1, 1])),
    (
        "conv_window_in_padding",
        "htp",
        conv((1, 3, 5, 7, 5), (3, 3, 3, 1, 4), pads=[2, 1, 1, 0, 0, 0]),
    ),
    (
        "wide_pad_before_conv",
        "htp",
        padded_conv((1, 40, 13, 11), [0, 0, 2, 2, 0, 0, 1, 1], (40, 40, 2, 2)),
    ),
    (
        "long_dilated_depthwise",
        "htp",
        conv((2, 32, 28, 18), (32, 1, 9, 9), dilations=[2, 2], group=32),
    ),
    (
        "transposed_conv_output_padding",
        "htp",
        conv(
            (1, 8, 4, 9),
            (8, 1, 4, 5),
            "ConvTranspose",
            group=8,
            strides=[2, 4],
            output_padding=[1, 3],
        ),
    ),
    (
        "transposed_conv3d",
        "htp",
        conv((1, 3, 4, 3, 3), (3, 5, 5, 1, 4), "ConvTranspose", pads=[1, 0, 1, 1, 0, 1]),
    ),
    (
        "average_pool",
        "htp",
        pool("AveragePool", (1, 3, 14, 16), [7, 5], pads=[3, 2] * 2, count_include_pad=1),
    ),
    ("average_pool", "htp", pool("AveragePool", (1, 3, 20, 28), [9, 9], 2)),
    ("wide_max_pool", "htp", pool("MaxPool", (1, 40, 13, 15), [7, 7], 2, pads=[3] * 4)),
    ("edge_pad", "htp", single("Pad", normal(1, 8, 40), [0, 0, 5, 0, 0, 6], mode="edge")),
    ("pad_at_end_of_last_axis", "htp", single("Pad", normal(2, 2), [0, 0, 1, 2], 2.0)),
    ("pad_at_end_of_last_axis", "htp", product_of_padded_rows()),
    ("log_softmax_underflow", "htp", single("LogSoftmax", normal(4, 18, scale=100))),
    ("whole_image_kernel", "htp", conv((1, 4, 3, 3), (32, 4, 3, 3), strides=[3, 3], pads=[1] * 4)),
    ("strided_pointwise", "htp", scaled_then_strided()),
    (
        "product_split_into_heads",
        "htp",
        product_between_views((8, 5, 3, 3), [120, 3], [4, 5, 3, 8]),
    ),
    ("product_split_into_heads", "htp", product_between_views((64,), [32, 2], [128])),
    ("log_softmax_of_one", "htp", single("LogSoftmax", normal(4, 1, scale=8))),
    ("product_split_into_heads", "htp", heads(4, 4, 20)),
    ("product_split_into_heads", "htp", merged_heads(4, 1, 32)),
    ("reflect_pad", "cpu", single("Pad", normal(5), [2, 0], mode="reflect")),
    (
        "resize_to_one",
        "cpu",
        single("Resize", normal(1, 3, 2, 8), None, None, [1, 3, 5, 1], mode="linear"),
    ),
    (
        "rms_norm_epsilon",
        "cpu",
        single("RMSNormalization", normal(2, 8, scale=1e-3), normal(8), opset=23),
    ),
]


@pytest.mark.parametrize(("quirk", "kind", "model"), WRONG, ids=[case[0] for case in WRONG])
def test_a_workaround_is_needed_and_works(cpu_backend, quirk, kind, model):
    # The fault comes first: right values that are left in the backend's memory could hide it.
    with pytest.raises((AssertionError, BackendError)):
        check(model, backend_type=kind, disable_quirks=quirk)
    check(model, backend_type=kind)


def test_conv1d_wide_dilation(backend):
    check(conv((1, 128, 256), (128, 128, 7), dilations=[12], pads=[36, 36]), backend_type=backend)


def test_dilated_conv_after_a_pad_of_its_own():
    check(padded_conv((1, 8, 256), [0, 0, 40] * 2, (8, 8, 3), dilations=[40]))


def test_grouped_transposed_conv(cpu_backend):
    """Without the workaround, the process dies."""
    check(conv((1, 8, 5, 3), (8, 4, 2, 5), "ConvTranspose", group=2), backend_type="cpu")


def test_a_single_filter_on_a_short_line_is_declined():
    check_declined(conv((1, 8, 1, 2), (1, 8, 2, 2), pads=[1] * 4), "so small a convolution")


def test_a_convolution_of_nothing_but_padding_is_declined():
    check_declined(conv((1, 2, 1, 1), (2, 2, 1, 1), pads=[1] * 4, strides=[3, 3]), "every window")


@pytest.mark.parametrize(("channels", "size", "taps"), [(1, 1, 1), (4, 5, 3)])
def test_run_time_bias(cpu_backend, channels, size, taps):
    """Without the workaround, the bias is whatever lies in memory."""
    operands = normal(1, channels, size), normal(channels, channels, taps), normal(channels)
    check(single("ConvTranspose", *operands, inputs=3), backend_type="cpu")


def test_a_pad_of_five_axes_keeps_its_value():
    check(single("Pad", np.float16(normal(1, 8, 4, 4, 4)), [0, 1, 1, 1, 0] * 2, np.float16(3)))


@pytest.mark.parametrize(("scale", "zero"), [(0.05, np.uint8(100)), (2e-4, np.uint16(30000))])
@pytest.mark.parametrize("width", [4, 288])
def test_quantized_rows_are_padded_at_their_end(scale, zero, width):
    m = Model()
    x = m.qdq(m.input(normal(3, width)), scale, zero)
    m.qdq(m.Pad(x, [0, 0, 0, 1], 1.5), scale, zero)
    check(m, atol=1.1 * scale)


def test_the_square_of_a_tile_of_five_axes():
    m = Model()
    y = m.Tile(m.input(normal(2, 4, 8, 1, 3)), [1, 1, 1, 2, 1])
    m.Mul(y, y)
    check(m)


@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (1, 8, 1, 8)], ids=["one channel", "one row"])
def test_a_quantized_average_leaves_the_padding_out(shape):
    m, zero = Model(), np.uint8(128)
    x = m.qdq(m.input(normal(*shape)), 0.04, zero)
    m.qdq(m.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4), 0.02, zero)
    check(m, atol=0.05)


def test_narrow_depthwise():
    check(depthwise_in_8_bits(), atol=0.05)


@pytest.mark.parametrize(("kernel", "stride"), [([7, 1], 2), ([2, 1], 2), ([8, 8], 8)])
@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
def test_pools_that_would_crash(op, kernel, stride):
    check(pool(op, (1, 3, 22, 16), kernel, stride))


def test_run_time_norm_parameters(cpu_backend):
    """Without the workaround, the process dies."""
    operands = normal(1, 1, 256), normal(1), normal(1, seed=1)
    check(single("InstanceNormalization", *operands, inputs=3), backend_type="cpu")
    operands = normal(2, 3, 5), normal(3, 5), normal(3, 5, seed=1)
    model = single("LayerNormalization", *operands, inputs=3, axis=1, epsilon=0.1, outputs=3)
    check(model, backend_type="cpu")
