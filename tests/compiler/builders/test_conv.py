import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import Model, check, check_declined, normal, qnn_ops, single

ranks = st.sampled_from([1, 2, 2, 3])


def each(draw, count, low, high):
    return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))


@st.composite
def channels(draw):
    """Groups, and the inputs and outputs of each."""
    group = draw(st.sampled_from([1, 1, 2, 3, 32]))
    sizes = st.sampled_from([1, 2] if group == 32 else [1, 1, 2, 5, 33])
    return group, draw(sizes), draw(sizes)


@st.composite
def convolutions(draw):
    rank, (group, inputs, outputs) = draw(ranks), draw(channels())
    kernel, dilations = each(draw, rank, 1, 7 - 2 * rank + 2), each(draw, rank, 1, 3)
    attributes = {"group": group, "strides": each(draw, rank, 1, 4)}
    auto_pad = draw(st.sampled_from(["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"]))
    if auto_pad == "NOTSET":
        attributes |= {"dilations": dilations, "pads": each(draw, 2 * rank, 0, 4)}
    elif auto_pad != "VALID":
        attributes["strides"] = np.minimum(attributes["strides"], np.add(kernel, 1)).tolist()
    spare = each(draw, rank, 0, 36 // rank**2)
    sizes = [(k - 1) * d + 1 + n for k, d, n in zip(kernel, dilations, spare, strict=True)]
    x = normal(draw(st.integers(1, 2)), group * inputs, *sizes)
    bias = normal(group * outputs) if draw(st.booleans()) else None
    w, fed = normal(group * outputs, inputs, *kernel), draw(st.sampled_from([1, 1, 1, 2, 3]))
    return single("Conv", x, w, bias, inputs=fed, auto_pad=auto_pad, **attributes)


@given(convolutions())
def test_conv(backend, model):
    check(model, backend_type=backend)


@st.composite
def transposed_convolutions(draw):
    rank, (group, inputs, outputs) = draw(ranks), draw(channels())
    kernel, strides = each(draw, rank, 1, 8 // rank + 1), each(draw, rank, 1, 5 - rank)
    sizes = each(draw, rank, 1, 18 // rank**2 + 2)
    dilations = each(draw, rank, 1, draw(st.sampled_from([1, 3])))
    extra = [draw(st.integers(0, stride - 1)) for stride in strides]
    full = (np.array(sizes) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
    attributes = {"group": group, "strides": strides, "dilations": dilations}
    form = draw(st.sampled_from(["pads"] * 3 + ["shape", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if form == "pads":
        pads = each(draw, 2 * rank, 0, 3)
        assume(np.all(full > np.reshape(pads, (2, -1)).sum(axis=0)))
        attributes |= {"pads": pads, "output_padding": extra}
    elif form == "shape":
        wanted = np.maximum(
            full + extra - each(draw, rank, 0, 2), (np.array(sizes) - 1) * strides + 1
        )
        attributes["output_shape"] = wanted.tolist()
    else:
        attributes["auto_pad"] = form
    x = normal(draw(st.integers(1, 2)), group * inputs, *sizes)
    bias = normal(group * outputs) if draw(st.booleans()) else None
    w, fed = normal(group * inputs, outputs, *kernel), draw(st.sampled_from([1, 1, 1, 2, 3]))
    return single("ConvTranspose", x, w, bias, inputs=fed, **attributes)


@given(transposed_convolutions())
def test_conv_transpose(backend, model):
    check(model, backend_type=backend)


@pytest.mark.parametrize(
    ("op", "weights", "group", "native"),
    [
        ("Conv", (8, 4, 3, 3), 1, "Conv2d"),
        ("Conv", (4, 1, 3, 3), 4, "DepthWiseConv2d"),
        ("ConvTranspose", (4, 8, 4, 4), 1, "TransposeConv2d"),
    ],
)
def test_an_ordinary_convolution_is_one_op(op, weights, group, native):
    model = single(
        op, normal(1, 4, 8, 8), normal(*weights), group=group, strides=[2, 2], pads=[1] * 4
    )
    ops = qnn_ops(check(model, rewrites="-narrow_transposes"))  # It reshapes the graph's edges.
    assert [name for name in ops if name not in ("Transpose", "Cast")] == [native]


def test_four_spatial_axes_are_declined():
    check_declined(
        single("Conv", normal(1, 1, 2, 2, 2, 2), normal(1, 1, 1, 1, 1, 2)), "1 to 3 spatial"
    )


def test_pad_edge_depthwise_conv1d(backend):
    m = Model()
    extended = m.Pad(m.input(normal(1, 8, 40)), [0, 0, 5, 0, 0, 6], mode="edge")
    m.Conv(extended, normal(8, 1, 12, scale=0.3), group=8, strides=[2])
    check(m, backend_type=backend)


@given(taps=st.integers(1, 4), length=st.integers(1, 6), past=st.booleans(), silu=st.booleans())
def test_causal_conv_with_state(backend, taps, length, past, silu):
    state = normal(2, 3, taps - 1, seed=1) if past else None
    operands = normal(2, 3, length), normal(3, 1, taps), normal(3), state
    activation = "silu" if silu else "none"
    model = single("CausalConvWithState", *operands, opset=27, outputs=2, activation=activation)
    check(model, backend_type=backend)
