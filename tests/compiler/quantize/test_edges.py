"""QuantizeLinear and DequantizeLinear on their own, and quantized tensors read as integers."""

import numpy as np
import onnx
import pytest
from support import Model, check, check_declined, normal, qnn_ops, single
from support.qdq import TYPES, Quantized, check_steps, fit, quantized


def every_value(dtype):
    limits = np.iinfo(dtype)
    return np.arange(limits.min, limits.max + 1).astype(dtype).reshape(4, 2, -1)


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
@pytest.mark.parametrize("dtype", TYPES)
def test_quantize_and_dequantize(dtype, size, backend):
    x = (normal(3, 100) + 0.5) * np.float32(size)
    encoding = fit(x * 0.8, dtype)
    check_steps(single("QuantizeLinear", x, *encoding), 1, backend_type=backend)
    m = single("DequantizeLinear", every_value(dtype), *encoding)
    check(m, rtol=1e-5, atol=encoding[0] / 50, backend_type=backend)


@pytest.mark.parametrize("shape", [(), (2, 1, 3, 2, 2, 3)])
def test_scalars_and_high_ranks(shape, backend):
    m = Model()
    m.qdq(m.Relu(m.qdq(m.input(normal(*shape)), 1 / 32, np.uint8(99))), 1 / 32, np.uint8(3))
    check(m, atol=1 / 32, backend_type=backend)


def test_defaults_and_output_types(backend):
    m, x = Model(), normal(2, 16)
    m.QuantizeLinear(m.input(x), 0.013)
    m.QuantizeLinear(m.input(x), 0.0013, output_dtype=onnx.TensorProto.INT16)
    m.QuantizeLinear(m.input(x.astype("f2")), np.float16(0.03), np.int8(3))
    check_steps(m, 1, backend_type=backend)
    check(single("DequantizeLinear", every_value("i1"), np.float16(0.03)), backend_type=backend)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("blocked", [False, True])
def test_several_scales(dtype, blocked, backend):
    x = normal(2, 4, 16) * np.arange(1, 5, dtype="f4")[:, None]
    scale, zero = fit(x, dtype, axis=1)
    steps, attributes = quantized(x, scale, zero, 1), {"axis": 1}
    if blocked:
        scale, zero = (np.broadcast_to(p[:, None], (2, 4, 2)) for p in (scale, zero))
        attributes = {"axis": -1, "block_size": 8}
    there = single("QuantizeLinear", x, scale, zero, **attributes)
    back = single("DequantizeLinear", steps, scale, zero, **attributes)
    if backend == "htp" and "16" in dtype:
        check_declined(there, "half precision", offload_graph_io_quantization=0)
        check_declined(back, "half precision", offload_graph_io_quantization=0)
    else:
        check_steps(there, 1, backend_type=backend)
        check(back, backend_type=backend)


def test_int32_at_run_time(cpu_backend):
    m = single("DequantizeLinear", np.array([-100_000, 7, 3_000_000], "i4"), 1e-4)
    check(m, backend_type="cpu")
    check_declined(m, "half precision", offload_graph_io_quantization=0)


def test_four_bit_activations_are_declined():
    m = Model()
    steps = m.QuantizeLinear(m.input(normal(8)), 0.5, output_dtype=onnx.TensorProto.INT4)
    m.DequantizeLinear(steps, 0.5)
    check_declined(m, "8 or 16 bits", offload_graph_io_quantization=0)


def test_constants_are_quantized_when_the_graph_is_built(backend):
    m = Model()
    m.Add(m.input(normal(4, 8)), m.qdq(m.constant(normal(8)), 0.25, np.int8(2)))
    assert qnn_ops(check(m, backend_type=backend)) == ["ElementWiseAdd"]


@pytest.mark.parametrize("dtype", TYPES)
def test_quantized_tensor_read_as_integers(dtype, backend):
    m, zero = Model(), np.array(77, dtype)
    x = m.input(every_value(dtype))
    m.DequantizeLinear(x, 0.0123, zero)
    m.Add(m.Cast(x, to=onnx.TensorProto.INT32), np.int32(1))
    check(m, backend_type=backend)


@pytest.mark.parametrize("dtype", TYPES)
def test_integers_read_with_another_encoding(dtype, backend):
    m = Model()
    x = m.input(every_value(dtype))
    computed = m.Cast(
        m.input(every_value(dtype).astype("i4")),
        to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)),
    )
    for source, scale, zero in ((x, 0.0123, 77), (x, 0.3, 5), (x, 0.001, 120), (computed, 0.3, 5)):
        m.DequantizeLinear(source, scale, np.array(zero, dtype))
    check(m, rtol=2e-6, atol=4e-4, backend_type=backend)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_integer_arithmetic_between_quantize_and_dequantize(dtype, backend):
    m, zero = Model(), np.array(20, dtype)
    steps = m.QuantizeLinear(m.input(np.rint(normal(4, 16) * 8) / 8), 1 / 8, zero)
    m.DequantizeLinear(m.Add(steps, np.array(3, dtype)), 0.3, zero)
    m.Cast(steps, to=onnx.TensorProto.FLOAT)
    m.ArgMax(steps, axis=1)
    check(m, backend_type=backend)


@pytest.mark.parametrize("optimize", [False, True])
def test_real_values_that_are_outputs_as_well(optimize, backend):
    m = Quantized("uint8")
    x = m.x(4, 16)
    y = m.Sigmoid(x)
    m.output(x, y, m.qdq(y, 1 / 256, np.uint8(0)))
    check(m, atol=1.01 / 256, optimize=optimize, backend_type=backend)


def test_one_result_quantized_in_two_ways():
    m = Quantized("uint8")
    y = m.Add(m.x(4, 16), m.x(4, 16))
    m.QuantizeLinear(y, 0.05, np.uint8(128))
    m.QuantizeLinear(y, 0.0002, np.int16(0))
    assert "Dequantize" not in qnn_ops(check_steps(m))


@pytest.mark.parametrize("first", TYPES)
@pytest.mark.parametrize("second", TYPES)
def test_mixed_types(first, second, backend):
    m = Quantized(first)
    m.finish([m.Add(m.x(4, 16), m.x(16, dtype=second)), m.MatMul(m.x(4, 64), m.w(64, 8))], second)
    ops = qnn_ops(check_steps(m, 3, backend_type=backend))
    assert backend == "cpu" or "Dequantize" not in ops


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_signed_tensors_are_converted_only_at_the_edges(dtype):
    m = Quantized(dtype)
    y = m.x(4, 16)
    for op in ("Abs", "Neg"):
        y = m.qdq(m.node(op, y), *fit(np.array([-4, 4]), dtype))
    # Each of the three ops may be a step off, and the last grid is finer than the others.
    assert qnn_ops(check_steps(m.finish(m.Abs(y)), 4)).count("Convert") == 2


def test_a_range_beyond_half_precision_is_declined_if_it_needs_float():
    m = Quantized("uint8")
    m.finish(m.CumSum(m.x(values=normal(8) * 1e6), 0))
    check_declined(m, "exceeds half precision")
