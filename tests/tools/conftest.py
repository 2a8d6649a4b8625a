import numpy as np
import pytest
from support import Model, normal

import qnn_ep


@pytest.fixture
def mlp():
    """Makes blocks of MatMul, Add and Relu, which ONNX Runtime rewrites with new names."""

    def make(blocks=3, shape=None, relu_name="/block.{}/Relu"):
        m = Model()
        x = m.input(normal(2, 4, 16), "x", shape)
        for i in range(blocks):
            x = m.MatMul(x, normal(16, 16, seed=i, scale=0.4), name=f"/block.{i}/MatMul")
            x = m.Add(x, normal(16, seed=i), name=f"/block.{i}/Add")
            x = m.Relu(x, name=relu_name.format(i))
        return m

    return make


@pytest.fixture
def break_relu(user_builder):
    """Makes the Relu nodes of these names let negative values through."""

    def register(*names):
        @user_builder("Relu")
        def relu(b, x):
            return b.emit(qnn_ep.Op.ElementWiseAbs if b.node.name in names else qnn_ep.Op.Relu, x)

    return register


@pytest.fixture
def conv_chain():
    """Makes a chain of Convs: in float, or quantized with these scales for their results."""

    def make(scales=None):
        m = Model()
        x = m.input(normal(1, 4, 8, 8), "x")
        x = m.qdq(x, 0.03, np.uint8(128)) if scales else x
        for i in range(3):
            weights = np.random.default_rng(i).integers(-20, 20, (4, 4, 3, 3), np.int8)
            w = (
                m.DequantizeLinear(weights, 1 / 64, np.int8(0))
                if scales
                else weights / np.float32(64)
            )
            x = m.Conv(x, w, pads=[1] * 4, name=f"conv{i}")
            x = m.qdq(x, scales[i], np.uint8(128)) if scales else x
        return m

    return make
