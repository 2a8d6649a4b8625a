"""Patterns that users of QNN have had trouble with, with floats for inputs and outputs."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from support import Model, check, normal, qnn_ops, reference
from support.qdq import Quantized, fit, nibbles


def activation(m, dtype, *shape):
    values = m.normal(*shape) + 0.3
    scale, zero = fit(values, dtype)
    name = m.qdq(m.input(values), scale, zero)
    m.scales[name] = scale
    return name


def check_through(m, y, steps, encoding=None):
    """Ends the model with Q and DQ. Nothing else may be dequantized."""
    scale, zero = encoding or fit(reference(m)[0], m.dtype)
    m.qdq(y, scale, zero)
    ops = qnn_ops(check(m, rtol=0, atol=(steps + 0.01) * scale, optimize=True))
    assert ops.count("Dequantize") == 1
    return ops


def test_batchnorm_per_channel_params_u8():
    m = Quantized("uint8")
    gain = m.w(values=np.geomspace(0.01, 3, 8), axis=0)
    statistics = m.normal(8), m.normal(8), np.abs(m.normal(8)) + 0.5
    check_through(m, m.BatchNormalization(activation(m, "uint8", 1, 8, 6, 6), gain, *statistics), 2)


def test_conv_relu_nonzero_zero_point_u8():
    m = Quantized("uint8")
    x, w = activation(m, "uint8", 1, 4, 8, 8), m.w(values=m.normal(8, 4, 3, 3) / 4, axis=0)
    y = m.Relu(m.Conv(x, w, m.bias(8, x, w), pads=[1, 1, 1, 1]))
    assert "Relu" in check_through(m, y, 2, (np.float32(6 / 255), np.uint8(85)))


def test_a_relu_that_saturation_does_is_dropped():
    m = Quantized("int8")
    y = m.Relu(m.Conv(m.x(1, 4, 8, 8), m.w(8, 4, 3, 3, axis=0)))
    assert "Relu" not in check_through(m, y, 1)


def test_dynamic_quant_matmulinteger(backend):
    m, rng = Model(), np.random.default_rng(0)
    steps = rng.integers(0, 256, (1, 6, 32))
    steps.flat[:2] = 0, 255
    x, scale, zero = m.DynamicQuantizeLinear(m.input(np.float32(steps - 120) / 64), outputs=3)
    product = m.MatMulInteger(x, rng.integers(-63, 64, (32, 16), np.int8), zero, np.int8(0))
    m.Add(m.Mul(m.Cast(product, to=1), m.Mul(scale, 0.004)), normal(16))
    assert "FullyConnected" in qnn_ops(check(m, optimize=True, backend_type=backend))


def test_matmul_int4_block_weight_only(backend):
    m, rng = Model(), np.random.default_rng(0)
    steps, zeros = (nibbles(m, rng.integers(-8, 8, (n, 32), np.int8)) for n in (128, 4))
    w = m.DequantizeLinear(steps, np.abs(normal(4, 32)) / 20, zeros, axis=0, block_size=32)
    m.MatMul(m.input(normal(1, 4, 128)), w)
    check(m, optimize=True, backend_type=backend)


def test_matmul_int4_per_channel_u16():
    m = Quantized("uint16")
    check_through(m, m.MatMul(activation(m, "uint16", 1, 4, 64), m.w(64, 32, axis=1, bits=4)), 2)


def test_matmul_two_activations_u16():
    m = Quantized("uint16")
    operands = activation(m, "uint16", 1, 2, 8, 16), activation(m, "uint16", 1, 2, 16, 8)
    check_through(m, m.MatMul(*operands), 4)


def test_pad_float_into_quantize_u8():
    m = Quantized("uint8")
    padded = m.Pad(m.input(normal(1, 4, 20)), [0, 0, 2, 0, 0, 2])
    check_through(m, m.Conv(m.qdq(padded, 0.025, np.uint8(128)), m.w(8, 4, 5, axis=0)), 2)


def test_softmax_symmetric_output_u8():
    m = Quantized("uint8")
    y = m.Softmax(activation(m, "uint8", 1, 2, 8, 8))
    check_through(m, y, 2, (np.float32(2 / 255), np.uint8(127)))


def run_a_cnn(dtype, **options):
    m = Quantized(dtype)

    def layer(y, reach):
        scale, zero = fit(np.array([-reach / 2, reach]), dtype)
        name = m.qdq(y, scale, zero)
        m.scales[name] = scale
        return name

    x, w = activation(m, dtype, 1, 3, 16, 16), m.w(values=m.normal(16, 3, 3, 3) / 4, axis=0)
    y = layer(m.Relu(m.Conv(x, w, m.bias(16, x, w), strides=[2, 2], pads=[1] * 4)), 4)
    z = layer(m.Conv(y, m.w(values=m.normal(16, 1, 3, 3) / 3, axis=0), group=16, pads=[1] * 4), 4)
    z = layer(m.BatchNormalization(z, *m.rng.uniform(0.5, 1, (4, 16)).astype("f4")), 4)
    z = layer(m.MaxPool(layer(m.Add(y, layer(m.Mish(z), 4)), 6), kernel_shape=[2, 2]), 6)
    z = layer(m.Flatten(layer(m.GlobalAveragePool(z), 4)), 4)
    layer(m.Gemm(z, m.w(values=m.normal(16, 10) / 4, axis=1)), 4)
    ops = qnn_ops(check(m, rtol=0, atol=0.05, **options))
    assert (ops.count("Quantize"), ops.count("Dequantize")) == (1, 1)


def test_a_cnn_on_a_chip_without_float():
    """HTP keeps one generation of chip for a whole process."""
    here = Path(__file__).parent
    paths = os.pathsep.join([str(here), str(here.parents[1]), os.environ.get("PYTHONPATH", "")])
    code = "import test_reported as t\nfor d in 'int8', 'uint16': t.run_a_cnn(d, soc_model=30)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": paths}, check=True)
