"""Quantization as ONNX spells it other than by DequantizeLinear, op, QuantizeLinear."""

import numpy as np
import pytest
from support import Model, check, check_declined, normal, qnn_ops, reference, single
from support.qdq import check_steps, nibbles

MS = {"domain": "com.microsoft"}
FLOAT_EDGES = {"Quantize", "Dequantize"}


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(
        limits.min, limits.max, shape, dtype, endpoint=True
    )


def encoding(scale, dtype, offset=0):
    """With the zero point `offset` from the middle of the type."""
    limits = np.iinfo(dtype)
    return np.float32(scale), np.array((limits.min + limits.max + 1) // 2 + offset, dtype)


def activation(m, dtype, *shape, scale=0.02, offset=-9):
    return m.input(integers(dtype, *shape, seed=len(m.feed))), *encoding(scale, dtype, offset)


def weights(*shape, channels=None):
    scale = np.linspace(0.002, 0.004, channels, dtype="f4") if channels else np.float32(0.003)
    # Seven bits, since on some processors the CPU provider's sums of products saturate.
    return integers("i1", *shape) // 2, scale, np.zeros(np.shape(scale), "i1")


def qlinear_conv(m, dtype, x=None):
    x = x or activation(m, dtype, 1, 4, 8, 8)
    bias, y = integers("i2", 6).astype("i4") // 8, encoding(0.015, dtype, 5)
    return m.QLinearConv(*x, *weights(6, 4, 3, 3, channels=6), *y, bias, pads=[1, 1, 1, 1]), *y


def unary(op, scale, offset=0, **attributes):
    return lambda m, t: m.node(
        op, *activation(m, t, 1, 4, 6, 8), *encoding(scale, t, offset), **attributes, **MS
    )


def binary(op):
    return lambda m, t: m.node(
        op, *activation(m, t, 2, 5, 8), *activation(m, t, 8, offset=20), *encoding(0.05, t), **MS
    )


def qgemm(m, t):
    bias = integers("i2", 6).astype("i4") // 8
    operands = *activation(m, t, 5, 32), *weights(6, 32, channels=6), bias, *encoding(0.01, t)
    m.QGemm(*operands, alpha=0.5, transB=1, **MS)


QLINEAR = {
    "conv": qlinear_conv,
    "matmul": lambda m, t: m.QLinearMatMul(
        *activation(m, t, 2, 5, 32), *weights(32, 6, channels=6), *encoding(0.02, t)
    ),
    "gemm": qgemm,
    "add": binary("QLinearAdd"),
    "mul": binary("QLinearMul"),
    "sigmoid": unary("QLinearSigmoid", 1 / 256, -128),
    "leaky_relu": unary("QLinearLeakyRelu", 0.015, -80, alpha=0.2),
    "softmax": unary("QLinearSoftmax", 1 / 256, -128, axis=-1, opset=13),
    "softmax_old": unary("QLinearSoftmax", 1 / 256, -128, axis=2, opset=11),
    "average_pool": unary("QLinearAveragePool", 0.015, kernel_shape=[2, 2], strides=[2, 2]),
    "global_average_pool": unary("QLinearGlobalAveragePool", 0.005, channels_last=1),
    "concat": lambda m, t: m.QLinearConcat(
        *encoding(0.03, t),
        *activation(m, t, 2, 3),
        *activation(m, t, 2, 5, scale=0.03),
        axis=1,
        **MS,
    ),
    "where": lambda m, t: m.QLinearWhere(
        m.input(normal(4, 8) > 0),
        *activation(m, t, 4, 8),
        *activation(m, t, 4, 8, scale=0.03),
        *encoding(0.03, t),
        **MS,
    ),
}


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize("name", QLINEAR)
def test_qlinear_operator(name, dtype, backend):
    m = Model()
    QLINEAR[name](m, dtype)
    session = check_steps(m, 1, backend_type=backend)
    assert backend == "cpu" or FLOAT_EDGES.isdisjoint(qnn_ops(session))


def test_qgemm_with_a_float_output(backend):
    m = Model()
    m.QGemm(*activation(m, "u1", 5, 32), *weights(32, 6), **MS)
    check(m, backend_type=backend)


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_integers_moved_between_qlinear_operators_stay_quantized(dtype, backend):
    m = Model()
    x, *given = activation(m, dtype, 1, 8, 8, 4)
    y, scale, zero = qlinear_conv(m, dtype, (m.Transpose(x, perm=[0, 3, 1, 2]), *given))
    y = m.MaxPool(m.Pad(y, [0, 0, 1, 1] * 2, zero), kernel_shape=[2, 2], strides=[2, 2])
    y = m.Resize(m.Clip(y, zero), None, [1.0, 1.0, 2.0, 2.0])
    m.Flatten(m.Concat(*m.Split(y, axis=1, num_outputs=2, outputs=2)[::-1], axis=2))
    m.QLinearSigmoid(y, scale, zero, *encoding(1 / 256, dtype, -128), **MS)
    ops = qnn_ops(check_steps(m, 1, backend_type=backend))
    assert backend == "cpu" or {"Cast", *FLOAT_EDGES}.isdisjoint(ops)


def test_a_scale_that_comes_at_run_time_is_declined():
    m = Model()
    m.QuantizeLinear(m.input(normal(8)), m.input(np.float32(0.1)), np.uint8(3))
    check_declined(m, "'scale' must be a constant", offload_graph_io_quantization=0)


@pytest.mark.parametrize(
    ("bits", "block_size", "zero_points"),
    [
        (4, 32, None),
        (4, 16, "packed"),
        (4, 32, "float"),
        (8, 32, "packed"),
        (2, 16, None),
        (4, 128, None),
    ],
)
def test_matmul_nbits(bits, block_size, zero_points, backend):
    k, n = 80, 12
    blocks = -(-k // block_size)
    zeros = {
        None: None,
        "packed": integers("u1", n * -(-blocks * bits // 8)),
        "float": normal(n * blocks) + 8,
    }[zero_points]
    packed, scales = integers("u1", n, blocks, block_size * bits // 8), normal(n * blocks) / 50
    operands = normal(2, 3, k), packed, scales, zeros, None, normal(n)
    m = single("MatMulNBits", *operands, K=k, N=n, bits=bits, block_size=block_size, **MS)
    check(m, backend_type=backend)


@pytest.mark.parametrize("with_zero_points", [False, True])
@pytest.mark.parametrize("kind", ["int4", "uint4", "packed", "uint8"])
def test_gather_block_quantized(kind, with_zero_points, backend):
    m = Model()

    def stored(*shape):
        if kind.endswith("4"):
            return nibbles(m, integers(kind[0] + "1", *shape) // 16)
        return integers("u1", shape[0], shape[1] // 2 if kind == "packed" else shape[1])

    zeros = stored(10, 4) if with_zero_points else None
    operands = stored(10, 64), m.input([[3, -1, 0]]), normal(10, 4), zeros
    m.GatherBlockQuantized(*operands, block_size=16, bits=8 if kind == "uint8" else 4, **MS)
    check(m, backend_type=backend)


@pytest.mark.parametrize(
    "quantization",
    [
        ((), {}),
        ((12,), {"axis": 1}),
        ((40,), {"axis": 0}),
        ((3, 12), {"axis": 0, "block_size": 16}),
    ],
)
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2"])
def test_weight_only(dtype, quantization, backend):
    m, (shape, attributes) = Model(), quantization
    scale = np.asarray((np.abs(normal(*shape)) + 0.5) / np.iinfo(dtype).max, "f4")
    zero = np.asarray(integers(dtype, *shape) // 2)
    m.MatMul(
        m.input(normal(3, 40)),
        m.DequantizeLinear(integers(dtype, 40, 12), scale, zero, **attributes),
    )
    assert FLOAT_EDGES.isdisjoint(qnn_ops(check(m, backend_type=backend)))


def on_a_grid(*shape):
    """Values that DynamicQuantizeLinear keeps exactly."""
    steps = integers("u1", *shape).astype("f4")
    steps.flat[:2] = 0, 255
    return (steps - 100) / 64


def dynamic_layer(m, quantized, op, w, **attributes):
    integers, scale, zero = quantized
    product = m.Cast(m.node(op, integers, w[0], zero, w[2], **attributes), to=1)
    return m.Mul(product, m.Mul(scale, w[1]))


def test_dynamic_quantization_shared_by_several_layers(backend):
    m = Model()
    quantized = m.DynamicQuantizeLinear(m.input(on_a_grid(1, 4, 6, 32)), outputs=3)
    dynamic_layer(m, quantized, "MatMulInteger", weights(32, 8))
    dynamic_layer(m, quantized, "MatMulInteger", weights(32, 5, channels=5))
    kernel = integers("u1", 3, 4, 3, 3), *encoding(0.01, "u1", 7)
    dynamic_layer(m, quantized, "ConvInteger", kernel, pads=[1, 1, 1, 1])
    m.DequantizeLinear(*quantized)
    assert "Quantize" not in qnn_ops(check(m, backend_type=backend))


def test_dynamic_quantization_is_nearer_to_the_float_model():
    m, x, w = Model(), normal(6, 64), weights(64, 8)
    dynamic_layer(m, m.DynamicQuantizeLinear(m.input(x), outputs=3), "MatMulInteger", w)
    exact = x @ (w[0] * w[1])
    (ours,) = check(m, expected=[exact]).run(None, m.feed)
    assert np.abs(ours - exact).max() < np.abs(reference(m)[0] - exact).max()


def test_dynamic_quantization_whose_integers_are_seen_is_declined():
    m = Model()
    quantized = m.DynamicQuantizeLinear(m.input(on_a_grid(6, 32)), outputs=3)
    m.output(dynamic_layer(m, quantized, "MatMulInteger", weights(32, 8)), quantized[0])
    check_declined(m, "no scales that change at run time")


def test_fused_dynamic_operators(backend):
    m, (w, scale, zero) = Model(), weights(32, 8, channels=8)
    m.DynamicQuantizeMatMul(m.input(on_a_grid(6, 32)), w, scale, zero, normal(8), **MS)
    x, x_scale, x_zero = activation(m, "u1", 6, 32)
    m.MatMulIntegerToFloat(x, w, x_scale, scale, x_zero, zero, normal(8), **MS)
    check(m, backend_type=backend)


@pytest.mark.parametrize(
    "shapes", [((5, 300), (300, 4)), ((2, 1, 3, 8), (4, 8, 2)), ((8,), (2, 8, 3)), ((3, 8), (8,))]
)
def test_matmul_integer_is_exact(shapes, backend):
    operands = (*(integers("u1", *shape) for shape in shapes), np.uint8(3), np.uint8(9))
    check(single("MatMulInteger", *operands, inputs=4), backend_type=backend)


@pytest.mark.parametrize(
    "attributes", [{}, {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}]
)
def test_conv_integer_is_exact(attributes, backend):
    x, w = integers("u1", 2, 4, 7, 6), integers("u1", 6, 4 // attributes.get("group", 1), 3, 2)
    check(
        single("ConvInteger", x, w, np.uint8(3), np.uint8(99), **attributes), backend_type=backend
    )


def test_a_large_integer_product_is_declined():
    m = single("MatMulInteger", integers("u1", 64, 256), integers("u1", 256, 256))
    check_declined(m, "would be too slow")
