from support import Model, normal
from support.faults import Fault, each_fault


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


def product_between_views(shape, before, after):
    m = Model()
    rows = m.Reshape(m.Sub(m.input(normal(*shape)), 2.0), before)
    m.Relu(m.Reshape(m.MatMul(rows, normal(before[-1], 4)), after))
    return m


FAULTS = [
    Fault("product_split_into_heads", product_between_views((8, 5, 3, 3), [120, 3], [4, 5, 3, 8])),
    Fault("product_split_into_heads", product_between_views((64,), [32, 2], [128])),
    Fault("product_split_into_heads", heads(4, 4, 20)),
    Fault("product_split_into_heads", merged_heads(4, 1, 32)),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)
