"""Ops that are right alone, and that HTP's compiler merges wrongly."""

from pathlib import Path

import numpy as np
import pytest
from support import Model, check, normal
from support.process import python
from support.qdq import Quantized, check_steps

from qnn_ep.passes.legalize import quirks

MODELS = {}


def needs(quirk, dtype="f4"):
    """The function gets a model, and makers of its inputs and of constants."""

    def register(build):
        m = Model()

        def constant(*shape):
            return normal(*shape, seed=len(m.feed)).astype(dtype)

        build(m, lambda *shape: m.input(constant(*shape)), constant)
        MODELS[build.__name__] = quirk, m

    return register


@needs("cancelled_difference", "f2")
def complement(m, x, k):
    y = x(3, 8)
    m.Add(m.Sub(k(), y), y)


@needs("uniform_addend")
def table_of_ones(m, x, k):
    m.Add(m.Mul(x(8), 2.0), np.ones((3, 8), "f4"))


@needs("outer_square", "f2")
def outer_product(m, x, k):
    y = x(6, 4)
    m.Mul(m.Reshape(y, [24, 1]), m.Reshape(y, [1, 24]))


@needs("sum_of_8_rows")
def eight_heads(m, x, k):
    m.Concat(m.Mul(m.Add(x(8, 32), x(8, 32)), x(8, 32)), m.Abs(x(8, 32)), axis=1)


@needs("broadcast_before_norm")
def embedded_batch(m, x, k):
    m.LayerNormalization(m.Add(x(2, 16, 64), k(1, 16, 64)), k(64), k(64))


@needs("tiled_operand")
def inverted_mask(m, x, k):
    m.Sub(1.0, m.Expand(x(9, 1), [9, 3]))


@needs("offset_slice", "f2")
def shifted_rows(m, x, k):
    m.Pad(m.Slice(x(8, 32), [2], [4], [0]), [1, 0, 2, 0])


@needs("offset_slice")
def cropped_image(m, x, k):
    m.Conv(m.Slice(m.Conv(x(1, 8, 16, 16), k(8, 8, 1, 1)), [1], [16], [3]), k(8, 8, 3, 3))


@needs("product_on_five_axes")
def product_of_volumes(m, x, k):
    m.MatMul(x(3, 5, 5, 4, 32), k(32, 4))


@needs("merged_pad")
def padded_pool(m, x, k):
    padded = m.Pad(m.Conv(x(1, 8, 8, 8), k(8, 8, 1, 1)), [0, 0, 0, 1, 0, 0, 0, 0])
    m.AveragePool(padded, kernel_shape=[2, 2], strides=[2, 2])


@needs("reshaped_line")
def causal_signal_in_stretches(m, x, k):
    y = m.Transpose(m.Conv(x(1, 8, 96), k(8, 8, 3), pads=[2, 0]), perm=[0, 2, 1])
    m.Reshape(y, [1, 8, 12, 8])


@needs("reshaped_line")
def column_of_pixels(m, x, k):
    m.Conv(x(1, 8, 16, 1), k(1, 8, 3, 3), pads=[1] * 4)


@needs("reshaped_line")
def causal_then_centred(m, x, k):
    m.Conv(m.Conv(x(1, 8, 32), k(8, 8, 3), pads=[2, 0]), k(8, 8, 3), pads=[1, 1])


@needs("reshaped_slopes", "f2")
def sloped_rows(m, x, k):
    y = m.Conv(x(1, 32, 2, 9), k(8, 32, 1, 1))
    m.PRelu(m.Reshape(y, [1, 8, 1, 2, 9]), k(1, 8, 1, 2, 1))


@needs("stacked_images")
def rows_on_top(m, x, k):
    y = m.Concat(x(1, 8, 2, 10), m.Conv(x(1, 8, 10, 10), k(8, 8, 1, 1)), axis=2)
    m.Conv(y, k(8, 8, 3, 3), pads=[1] * 4)


@needs("like_operands")
def sum_of_slices(m, x, k):
    m.Add(m.Slice(x(6, 32), [1], [3], [0]), m.Slice(x(6, 32), [1], [3], [0]))


def joined_inputs():
    m = Quantized("uint8")
    narrow = m.x(96)
    encoding = m._nodes[-1].input[1:]
    rows = m.qdq(m.Reshape(narrow, [6, 16]), *encoding)
    return m.finish(m.Concat(rows, m.x(values=m.normal(6, 16) * 3), axis=0))


def softmax_of_relu():
    m = Quantized("uint16")
    return m.finish(m.Softmax(m.qdq(m.Relu(m.x(4, 13)), 5e-5, np.uint16(0))))


MODELS["joined_inputs"] = "joined_input", joined_inputs()
MODELS["softmax_of_relu"] = "clamp_before_softmax", softmax_of_relu()


def verify(name, **options):
    _, m = MODELS[name]
    if isinstance(m, Quantized):
        check_steps(m, 2 if m.dtype.itemsize == 1 else 512, **options)
    else:
        check(m, **options)


@pytest.mark.parametrize("name", MODELS)
def test_a_workaround_is_needed_and_works(name):
    """Without it, some of these write out of bounds, so that runs in a child."""
    verify(name)
    code = (
        f"import test_merges; print('built', flush=True); "
        f"test_merges.verify('{name}', disable_quirks='{MODELS[name][0]}')"
    )
    with pytest.raises(AssertionError, match=r"(?s)exit -|built.*(Assertion|Backend)Error"):
        python(code, cwd=Path(__file__).parent)


def test_every_quirk_of_these_modules_has_a_model():
    ours = {q.name for q in quirks() if ".rules.merged_" in q.function.__module__}
    assert ours == {quirk for quirk, _ in MODELS.values()}


# Each makes an image of 8 channels, 12 rows and 12 columns out of one of 8, 10 and 10.
MOVES = {
    "zeros around": lambda m, x, k: m.Pad(x, [0, 0, 1, 1] * 2),
    "twos after": lambda m, x, k: m.Pad(x, [0, 0, 0, 0, 0, 0, 2, 2], k() * 0 + 2),
    "mirrored": lambda m, x, k: m.Pad(x, [0, 0, 2, 2, 0, 0, 0, 0], mode="reflect"),
    "shifted": lambda m, x, k: m.Pad(m.Slice(x, [1, 3], [10, 10], [2, 3]), [0, 0, 3, 5] + [0] * 4),
    "cropped": lambda m, x, k: m.Slice(m.Tile(x, [1, 1, 2, 2]), [1, 3], [13, 15], [2, 3]),
    "joined": lambda m, x, k: m.Concat(k(1, 8, 2, 12) * 0, m.Pad(x, [0] * 7 + [2]), axis=2),
    "spread": lambda m, x, k: m.Expand(m.ReduceMax(x, [2, 3]), [1, 8, 12, 12]),
}
READERS = {
    "conv": lambda m, x, k: m.Conv(x, k(8, 8, 3, 3), pads=[1] * 4),
    "depthwise": lambda m, x, k: m.Conv(x, k(8, 1, 2, 2), group=8),
    "transposed": lambda m, x, k: m.ConvTranspose(x, k(8, 8, 3, 3)),
    "average": lambda m, x, k: m.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]),
    "maximum": lambda m, x, k: m.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4),
    "global": lambda m, x, k: m.GlobalAveragePool(x),
    "pad": lambda m, x, k: m.Pad(x, [0, 1, 1, 0] * 2),
    "product": lambda m, x, k: m.MatMul(x, k(12, 4)),
    "softmax": lambda m, x, k: m.Softmax(x),
    "doubled": lambda m, x, k: m.Add(x, x),
    "scaled": lambda m, x, k: m.Mul(x, k()),
    "hard sigmoid": lambda m, x, k: m.HardSigmoid(x),
}


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("move", MOVES)
def test_every_reader_after_a_move(move, dtype):
    """HTP lays out an input and the result of a convolution differently."""

    def k(*shape):
        return normal(*shape, scale=0.25).astype(dtype)

    for name, read in READERS.items():
        for is_convolved in (False, True):
            m = Model()
            x = m.input(normal(1, 8, 10, 10).astype(dtype))
            read(m, MOVES[move](m, m.Conv(x, k(8, 8, 1, 1)) if is_convolved else x, k), k)
            try:
                check(m)
            except Exception as error:
                error.add_note(f"reader: {name}, after a convolution: {is_convolved}")
                raise
