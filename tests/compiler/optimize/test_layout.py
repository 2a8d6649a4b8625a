import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Model, check, normal, qnn_ops
from support.optimizations import KINDS, Net


def transposes(model, **options):
    return qnn_ops(check(model, rewrites="-all", **options)).count("Transpose")


@pytest.mark.parametrize("kind", KINDS)
def test_a_residual_network_transposes_only_at_its_ends(kind):
    m = Net(kind)
    x = m.held(m.MaxPool(m.conv(m.fed(1, 3, 12, 12), 8, 3, 3, 3), kernel_shape=[2, 2]))
    y = m.conv(m.held(m.Relu(m.conv(x, 8, 8, 3, 3, pads=[1] * 4))), 8, 8, 1, 1)
    m.conv(m.held(m.Concat(m.held(m.Add(x, y)), x, axis=1)), 4, 16, 1, 1)
    assert transposes(m, atol=0.2 if kind == "u8" else None) == 2


def test_ops_with_axes_and_constants_follow_the_layout(backend):
    m = Net()
    y = m.Mul(m.conv(m.fed(2, 4, 6, 7), 8, 4, 1, 1), normal(8, 1, 1))
    y = m.Pad(m.Slice(m.LeakyRelu(y), [1, 2], [7, 6], [1, 3]), [0, 0, 1, 0, 0, 0, 0, 2])
    a, b = m.Split(y, axis=1, num_outputs=2, outputs=2)
    m.conv(m.Sub(a, m.ReduceMax(b, [2])), 4, 3, 1, 1)
    assert transposes(m, backend_type=backend) == 2


def test_patches_become_tokens_with_no_transpose():
    m = Net()
    patches = m.conv(m.fed(1, 3, 8, 12), 16, 3, 4, 4, strides=[4, 4])
    m.Softmax(m.Transpose(m.Reshape(patches, [1, 16, 6]), perm=[0, 2, 1]))
    assert transposes(m) == 1


def test_a_transpose_of_unit_axes_is_a_reshape():
    m = Model()
    m.Relu(m.Transpose(m.input(normal(1, 5, 1, 3)), perm=[2, 1, 3, 0]))
    assert transposes(m) == 0


@st.composite
def moves(draw):
    """A chain of transposes and reshapes of 48 elements."""
    shapes = [(48,), (6, 8), (2, 24), (2, 3, 8), (6, 2, 4), (1, 6, 1, 8), (2, 3, 2, 4), (4, 1, 12)]
    m = Model()
    shape = draw(st.sampled_from(shapes))
    x = m.input(np.arange(48, dtype="f4").reshape(shape))
    for _ in range(draw(st.integers(2, 4))):
        perm = draw(st.permutations(range(len(shape))))
        x, shape = m.Transpose(x, perm=perm), [shape[axis] for axis in perm]
        if draw(st.booleans()):
            x = m.Add(x, np.arange(shape[-1], dtype="f4"))
        if draw(st.booleans()):
            shape = draw(st.sampled_from(shapes))
            x = m.Reshape(x, list(shape))
    return m


@given(moves())
def test_any_chain_of_moves_keeps_each_element_in_its_place(model):
    check(model, rtol=0, atol=0.01)


def test_a_rotation_of_few_heads_keeps_its_tokens_as_the_width():
    m = Model()
    heads = m.Transpose(m.input(normal(1, 64, 4, 32)), perm=[0, 2, 1, 3])
    m.Transpose(m.Mul(m.Sigmoid(heads), normal(64, 32)), perm=[0, 2, 1, 3])
    assert qnn_ops(check(m)).count("Transpose") == 2
