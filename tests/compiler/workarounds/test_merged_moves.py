import pytest
from support import Model, check, normal
from support.faults import Fault, each_fault, fault_of
from support.optimizations import U8, U16, Net
from support.qdq import Quantized


def joined_inputs():
    m = Quantized("uint8")
    narrow = m.x(96)
    encoding = m._nodes[-1].input[1:]
    rows = m.qdq(m.Reshape(narrow, [6, 16]), *encoding)
    return m.finish(m.Concat(rows, m.x(values=m.normal(6, 16) * 3), axis=0))


FAULTS = [
    Fault("joined_input", joined_inputs(), steps=2, is_unsafe=True),
]


@fault_of(FAULTS, "tiled_operand")
def inverted_mask(m, x, k):
    m.Sub(1.0, m.Expand(x(9, 1), [9, 3]))


@fault_of(FAULTS, "offset_slice", "f2")
def shifted_rows(m, x, k):
    m.Pad(m.Slice(x(8, 32), [2], [4], [0]), [1, 0, 2, 0])


@fault_of(FAULTS, "offset_slice")
def cropped_image(m, x, k):
    m.Conv(m.Slice(m.Conv(x(1, 8, 16, 16), k(8, 8, 1, 1)), [1], [16], [3]), k(8, 8, 3, 3))


@fault_of(FAULTS, "product_on_five_axes")
def product_of_volumes(m, x, k):
    m.MatMul(x(3, 5, 5, 4, 32), k(32, 4))


@fault_of(FAULTS, "merged_pad")
def padded_pool(m, x, k):
    padded = m.Pad(m.Conv(x(1, 8, 8, 8), k(8, 8, 1, 1)), [0, 0, 0, 1, 0, 0, 0, 0])
    m.AveragePool(padded, kernel_shape=[2, 2], strides=[2, 2])


@fault_of(FAULTS, "reshaped_line")
def causal_signal_in_stretches(m, x, k):
    y = m.Transpose(m.Conv(x(1, 8, 96), k(8, 8, 3), pads=[2, 0]), perm=[0, 2, 1])
    m.Reshape(y, [1, 8, 12, 8])


@fault_of(FAULTS, "reshaped_line")
def column_of_pixels(m, x, k):
    m.Conv(x(1, 8, 16, 1), k(1, 8, 3, 3), pads=[1] * 4)


@fault_of(FAULTS, "reshaped_line")
def causal_then_centred(m, x, k):
    m.Conv(m.Conv(x(1, 8, 32), k(8, 8, 3), pads=[2, 0]), k(8, 8, 3), pads=[1, 1])


@fault_of(FAULTS, "reshaped_slopes", "f2")
def sloped_rows(m, x, k):
    y = m.Conv(x(1, 32, 2, 32), k(8, 32, 1, 1))
    m.PRelu(m.Reshape(y, [1, 8, 1, 2, 32]), k(1, 8, 1, 2, 1))


@fault_of(FAULTS, "stacked_images")
def rows_on_top(m, x, k):
    y = m.Concat(x(1, 8, 2, 10), m.Conv(x(1, 8, 10, 10), k(8, 8, 1, 1)), axis=2)
    m.Conv(y, k(8, 8, 3, 3), pads=[1] * 4)


@fault_of(FAULTS, "like_operands")
def sum_of_slices(m, x, k):
    m.Add(m.Slice(x(6, 32), [1], [3], [0]), m.Slice(x(6, 32), [1], [3], [0]))


@fault_of(FAULTS, "reshaped_line")
def as_many_filters_as_pixels(m, x, k):
    m.Conv(x(2, 48, 1, 16), k(16, 48, 1, 16))


@fault_of(FAULTS, "pairs_on_five_axes")
def outer_maximum(m, x, k):
    m.Max(x(4, 2, 3, 1, 2), x(1, 1, 1, 2, 1))


def tiled_slice(kind, axis, before_conv=None):
    m = Net(kind)
    image = m.conv(m.fed(2, 32, 16, 16), 32, 32, 1, 1)
    half = m.held(m.Slice(image, [1 if axis == 0 else 8], [16], [axis]))
    y = m.held(m.Tile(half, [2 if i == axis else 1 for i in range(4)]))
    m.conv(m.held(m.node(before_conv, y, image)) if before_conv else y, 8, 32, 3, 3, pads=[1] * 4)
    return m


@pytest.mark.parametrize("before_conv", [None, "Min"])
@pytest.mark.parametrize("axis", [0, 2, 3])
@pytest.mark.parametrize("kind", [U8, U16])
def test_a_slice_that_is_tiled_before_a_convolution(kind, axis, before_conv):
    check(tiled_slice(kind, axis, before_conv), atol=0.15)


@fault_of(FAULTS, "transposed_columns", "f2")
def columns_after_a_convolution(m, x, c):
    m.Gather(m.Conv(x(1, 4, 2, 32), c(96, 4, 1, 1)), m.input([0, 1, 2, 3, 4, 4]), axis=3)


@fault_of(FAULTS, "transposed_columns", "f2")
def fixed_columns(m, x, c):
    m.Gather(m.Transpose(x(1, 80, 80, 24), perm=[0, 3, 1, 2]), [7, 0, 31], axis=3)


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)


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
