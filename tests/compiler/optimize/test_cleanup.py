from support import Model, check, normal, qnn_ops


def test_a_repeated_node_runs_once(backend):
    m = Model()
    x = m.input(normal(3, 4))
    m.Mul(m.Sigmoid(x), m.Sigmoid(x))
    assert qnn_ops(check(m, backend_type=backend)) == ["Sigmoid", "ElementWiseMultiply"]


def test_nodes_that_differ_in_a_parameter_both_run():
    m = Model()
    x = m.input(normal(4, 4))
    m.Sub(m.ReduceMax(x, [0], keepdims=0), m.ReduceMax(x, [1], keepdims=0))
    assert qnn_ops(check(m)).count("ReduceMax") == 2


def test_reshapes_merge_and_cancel():
    m = Model()
    y = m.Relu(m.Reshape(m.Reshape(m.input(normal(3, 4)), [12]), [3, 4]))
    m.Reshape(m.Reshape(y, [2, 6]), [4, 3])
    assert qnn_ops(check(m)) == ["Relu", "Reshape"]


def test_a_square_transpose_is_no_identity():
    m = Model()
    m.Transpose(m.Transpose(m.input(normal(3, 3, 3)), perm=[1, 2, 0]), perm=[1, 2, 0])
    assert qnn_ops(check(m)).count("Transpose") == 1
