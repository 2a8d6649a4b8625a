import pytest
from support.checks import open_session
from support.optimizations import FLOAT, U8, Net, check_optimization

from qnn_ep.backend.backend import keeping_graphs


def attention(kind="float"):
    m = Net(kind)
    m.attention(m.fed(1, 32, 384), 32, 12, 32)
    return m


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
def test_nor_is_one_that_waits_for_its_weights(kind, rows, width, mode):
    m = Net(kind)
    x = m.fed(rows, width)
    for _ in range(8):
        x = m.held(m.Gelu(m.linear(x, width, width)))
    with keeping_graphs() as kept:
        open_session(m)
    assert [graph.optimization_mode for graph in kept.values()] == [mode]
