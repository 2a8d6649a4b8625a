import numpy as np
import pytest
from support import Model, normal
from support.faults import Fault, case, each_fault
from support.qdq import Quantized, check_steps

from qnn_ep import Emitter, Op, Unsupported
from qnn_ep.compiler.workarounds.quantized_products import quantized_matmul_extras
from qnn_ep.ir.encodings import UINT8, Grid
from qnn_ep.ir.graph import Node
from qnn_ep.ir.target import Target
from qnn_ep.ir.tensor import Encoding, Tensor


def scaled_channels():
    m = Quantized("uint16")
    steps = np.linspace(-128, 127, 32).astype("i1").reshape(32, 1, 1, 1)
    w = m.DequantizeLinear(steps, 0.01, np.int8(0))
    return m.finish(m.Conv(m.x(1, 32, 8, 8), w, group=32))


def wide_conv(x, w, weight_type="int8", **attributes):
    m = Quantized("uint16")
    return m.finish(m.Conv(m.x(*x), m.w(*w, dtype=weight_type), **attributes))


FAULTS = [
    Fault("long_wide_kernel", wide_conv((1, 8, 64), (8, 8, 7), "int16", dilations=[3]), steps=24),
    Fault(
        "long_strided_kernel",
        wide_conv((2, 8, 32, 32), (8, 8, 10, 10), strides=[2, 2], pads=[5] * 4),
        steps=48,
        is_unsafe=True,
    ),
    Fault("bias_scale", case("conv_bias_scale", "uint8"), steps=1),
    Fault("pointwise_depthwise", scaled_channels(), steps=4),
    Fault("small_weights", case("matmul_int4", "uint16", (8, 8, 8)), steps=2),
    Fault("vanishing_weights", case("conv_dead_channel", "uint16"), steps=4),
    Fault("vanishing_weights", case("conv_depthwise_dead_channel", "uint16"), steps=8),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)


def test_quantized_matmul_extras():
    """The validator is never offered what would crash it."""
    x = Grid(UINT8, 1.0, 0).tensor((2, 2))
    by_column = Tensor((2, 2), UINT8, Encoding((1.0, 2.0), (0, 0), 1))
    for inputs, reason in (((x, by_column), "per-channel"), ((x, x, x), "bias")):
        with pytest.raises(Unsupported, match=reason):
            quantized_matmul_extras.function(
                Emitter(Target("htp")), Node(Op.MatMul, inputs, (x,), {})
            )


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_one_input_channel(dtype):
    m = Quantized(dtype)
    m.finish(m.MatMul(m.x(1, 1), m.w(1, 96, axis=1)))
    check_steps(m, 2 if dtype == "uint8" else 64, worker_process=True)


def test_one_input_channel_with_scales_that_make_the_backend_hang():
    m, w = Model(), normal(96) * 0.6
    x = m.DequantizeLinear(m.input(np.full((1, 1), 205, "u1")), 0.0022691153, np.uint8(0))
    steps, scales = (127 * np.sign(w)).astype("i1")[None], abs(w) / np.float32(127)
    product = m.MatMul(x, m.DequantizeLinear(steps, scales, np.zeros(96, "i1"), axis=1))
    m.QuantizeLinear(product, 0.01265188, np.uint8(146))
    check_steps(m, 1, worker_process=True, rewrites="-all", finalize_search_seconds=0)
