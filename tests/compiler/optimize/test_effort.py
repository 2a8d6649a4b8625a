import numpy as np
import pytest
from support.checks import open_session
from support.optimizations import FLOAT, U8, Net, check_optimization

from qnn_ep.backend.backend import keeping_graphs


def attention(kind="float"):
    m = Net(kind)
    m.attention(m.fed(1, 32, 384), 32, 12, 32)
    return m


def modes(model, **options):
    with keeping_graphs() as kept:
        open_session(model, **options)
    return [graph.optimization_mode for graph in kept.values()]


def test_a_quantized_graph_is_finalized_for_longer():
    check_optimization(attention(U8), "longer_finalize", cheaper=True)


def test_a_short_float_graph_is_not():
    m = Net()
    m.Relu(m.linear(m.fed(32, 64), 64, 64))
    check_optimization(m, "longer_finalize", fires=False)


@pytest.mark.parametrize(
    ("kind", "rows", "width", "mode"),
    [
        (FLOAT, 8, 64, 3),
        (FLOAT, 8, 512, 0),
        (FLOAT, 256, 512, 3),
        (U8, 8, 512, 0),
        (U8, 128, 512, 3),
    ],
)
def test_only_a_graph_that_waits_for_its_weights_keeps_the_default_mode(kind, rows, width, mode):
    m = Net(kind)
    x = m.fed(rows, width)
    for _ in range(8):
        x = m.held(m.Gelu(m.linear(x, width, width)))
    assert modes(m) == [mode]


def test_weights_in_blocks_are_work_and_not_waiting():
    m, random = Net(), np.random.default_rng(0)
    x = m.fed(8, 512)
    for _ in range(8):
        steps = random.integers(0, 256, (512, 16, 16), np.uint8)
        scales = random.uniform(0.005, 0.02, 512 * 16).astype("f4")
        sizes = {"K": 512, "N": 512, "bits": 4, "block_size": 32}
        x = m.Gelu(m.MatMulNBits(x, steps, scales, domain="com.microsoft", **sizes))
    assert modes(m) == [3]
    assert modes(m, rewrites="-low_bit_weights") == [0]
