import numpy as np
import pytest
from support import normal, open_session
from support.optimizations import U16, Net, check_optimization

from qnn_ep.backend.backend import keeping_graphs


def attention(spread, reach):
    """The weights spread over this many steps, and the scores have this range."""
    m = Net(U16)
    x = m.fed(1, 32, 128)

    def projection(seed, gain, perm):
        w, scale = normal(128, 128, seed=seed) * gain / 128**0.5, gain / 128**0.5 / spread
        stored = m.DequantizeLinear(np.rint(w / scale).clip(-127, 127).astype("i1"), scale)
        m.unquantized[stored], bounds = w.astype("f4"), (-4 * gain, 4 * gain)
        y = m.held(m.Reshape(m.held(m.MatMul(x, stored), *bounds), [1, 32, 4, 32]), *bounds)
        return m.held(m.Transpose(y, perm=perm), *bounds)

    queries, keys = projection(1, reach / 24, [0, 2, 1, 3]), projection(2, 1.0, [0, 2, 3, 1])
    weights = m.held(m.Softmax(m.held(m.MatMul(queries, keys), -reach, reach)), 0.0, 1.0)
    m.held(m.MatMul(weights, projection(3, 1.0, [0, 2, 1, 3])))
    return m


@pytest.mark.parametrize(
    ("spread", "reach", "widths"),
    [(10, 100.0, [2, 2]), (30, 8.0, [1, 1]), (30, 40.0, [1, 2]), (30, 100.0, [2, 2])],
)
def test_the_bytes_of_keys_and_values(spread, reach, widths):
    with keeping_graphs() as kept:
        open_session(attention(spread, reach))
    (graph,) = kept.values()
    assert [n.inputs[1].dtype.itemsize for n in graph.nodes if n.op.name == "MatMul"] == widths


def test_mild_attention_hides_the_rounding():
    check_optimization(attention(30, 8.0), "narrow_attention", cheaper=True, against_float=True)


def test_a_product_outside_attention_is_left():
    m = Net(U16)
    m.held(m.MatMul(m.linear(m.fed(1, 4, 32, 128), 128, 32), m.fed(1, 4, 32, 32)), -32.0, 32.0)
    check_optimization(m, "narrow_attention", fires=False)
