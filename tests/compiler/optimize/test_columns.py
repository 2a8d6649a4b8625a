import numpy as np
import pytest
from support import check, normal, qnn_ops
from support.optimizations import KINDS, Net, check_optimization


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [1, 2])
def test_packed_queries_keys_and_values(kind, batch):
    m = Net(kind)
    packed = m.held(m.Reshape(m.linear(m.fed(batch, 32, 128), 128, 384), [batch, 32, 3, 4, 32]))
    packed = m.held(m.Transpose(packed, perm=[2, 0, 3, 1, 4]))
    q, k, v = (m.held(m.Gather(packed, index)) for index in range(3))
    scores = m.held(m.MatMul(q, m.held(m.Transpose(k, perm=[0, 1, 3, 2]))), -32.0, 32.0)
    m.held(m.MatMul(m.held(m.Softmax(scores), 0.0, 1.0), v))
    on, _ = check_optimization(m, "split_projections")
    assert "StridedSlice" not in on


def test_a_slice_of_rows_is_left():
    m = Net()
    packed = m.Reshape(m.linear(m.fed(1, 32, 64), 64, 192), [1, 32, 2, 96])
    m.Slice(packed, [4, 0], [20, 32], [1, 3])
    check_optimization(m, "split_projections", fires=False)


def rotated(shape, other=False):
    m, half = Net(), shape[-1] // 2
    x = m.fed(*shape)
    first = m.Slice(m.fed(*shape) if other else x, [0], [half], [-1])
    m.Mul(m.Concat(m.Neg(m.Slice(x, [half], [2 * half], [-1])), first, axis=-1), normal(*shape))
    return m


@pytest.mark.parametrize("shape", [(1, 4, 64, 32), (2, 33, 3, 64), (1, 9, 1, 128), (5, 8)])
def test_half_a_rotation(shape):
    assert "Concat" not in check_optimization(rotated(shape), "shuffle_channels")[0]


def test_channels_of_two_tensors_are_left():
    check_optimization(rotated((1, 4, 64, 32), other=True), "shuffle_channels", fires=False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("queries", [1, 7, 40])
@pytest.mark.parametrize(("batch", "groups"), [(1, 2), (2, 3), (1, 1)])
def test_grouped_queries(kind, queries, batch, groups):
    m, heads = Net(kind), 3 * groups

    def repeated():
        x = m.held(m.Unsqueeze(m.fed(batch, groups, 96, 32), [2]))
        x = m.held(m.Expand(x, [batch, groups, 3, 96, 32]))
        return m.held(m.Reshape(x, [batch, heads, 96, 32]))

    keys = m.held(m.Transpose(repeated(), perm=[0, 1, 3, 2]))
    scores = m.held(m.MatMul(m.fed(batch, heads, queries, 32), keys), -32.0, 32.0)
    m.held(m.MatMul(m.held(m.Softmax(scores), 0.0, 1.0), repeated()))
    # A product of two 16-bit operands has 62 to 67 dB on HTP, depending on its shape.
    enough = {"enough_db": 62} if kind == "u16" else {}
    assert "Tile" not in check_optimization(m, "grouped_queries", **enough)[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("channels", "length", "taps", "stride", "pads"),
    [
        (1, 4000, 10, 5, [0, 0]),
        (2, 1003, 7, 3, [3, 3]),
        (1, 16_001, 16, 8, [8, 0]),
        (1, 1001, 16, 8, [8, 8]),
        (4, 77, 3, 4, [0, 0]),
    ],
)
def test_a_strided_signal(kind, channels, length, taps, stride, pads):
    m = Net(kind)
    m.conv(m.fed(1, channels, length), 32, channels, taps, strides=[stride], pads=pads)
    check_optimization(m, "strided_signal")


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_of_sequences(kind):
    m = Net(kind)
    x = m.fed(4, 16, 48)
    y = m.held(m.LayerNormalization(x, np.ones(48, "f4"), np.zeros(48, "f4")))
    m.held(m.Add(x, m.linear(m.held(m.Gelu(m.linear(y, 48, 96))), 96, 48)))
    check_optimization(m, "merge_batches")


@pytest.mark.parametrize("shape", [(1, 32), (3, 512)])
def test_running_counts(shape):
    m = Net()
    m.CumSum(m.Cast(m.input(normal(*shape) > -1), to=7), 1)
    assert "FullyConnected" in qnn_ops(check(m))
