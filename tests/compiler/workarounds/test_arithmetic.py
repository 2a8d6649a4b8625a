import numpy as np
from support import Model, check, normal, qnn_ops, single
from support.faults import Fault, each_fault, floats, integers

from qnn_ep.backend.backend import keeping_graphs
from qnn_ep.ir.ops import Op


def scaled_sum():
    m = Model()
    m.Mul(m.Add(m.input(normal(4, 8)), normal(8)), 0.5)
    return m


def empty_clamp(dtype, low):
    m = Model()
    m.Max(m.Min(m.input(np.arange(-4, 4, dtype=dtype)), np.zeros((), dtype)), np.array(low, dtype))
    return m


def after_pad(op, shape, pads, *operands):
    m = Model()
    m.node(op, m.Pad(m.Abs(m.input(normal(*shape))), pads), *operands)
    return m


def mean_of_products():
    m = Model()
    m.ReduceMean(m.Mul(m.input(normal(2, 1, 5, 4)), m.input(normal(2, 1, 1, 4))), [2])
    return m


def after_product(op, parts=1):
    m, eye = Model(), np.eye(32, dtype="f4")
    ys = [m.MatMul(m.input(normal(16, 32, scale=2, seed=n)), eye) for n in range(parts)]
    m.node(op, m.Concat(*ys, axis=0) if parts > 1 else ys[0])
    return m


FAULTS = [
    Fault("atan_overflow", single("Atan", floats(-40000, 1, 60000))),
    Fault("division_as_shift", single("Div", integers(64), np.int32(4))),
    Fault("divisor_range", single("Div", floats(3e4, 1, -500), floats(3e4, 2, 6e4), inputs=2)),
    Fault("divisor_range", single("Div", floats(2**-10, 2**-12), floats(2**-20, 2**-18), inputs=2)),
    Fault("divisor_range", single("Div", floats(3e4, 1, -500), floats(3e4, 2, 6e4))),
    Fault("empty_clamp", empty_clamp("i8", 0)),
    Fault("empty_clamp", empty_clamp("f2", 2)),
    Fault("exp_underflow", single("Exp", -np.arange(0, 3000, 8, dtype="f4"))),
    Fault("fused_activation", after_product("Sigmoid")),
    Fault("fused_activation", after_product("Tanh")),
    Fault("large_angles", single("Sin", np.arange(100, dtype="f4"))),
    Fault("power_of_short_rows", after_pad("Pow", (3, 4), [0, 2, 0, 0], 3.0)),
    Fault("power_of_short_rows", after_pad("Pow", (8, 2, 1, 14), [0, 0, 0, 2] + [0] * 4, 3.0)),
    Fault(
        "power_underflow", single("Pow", floats(0, 2, 2, 0.5), floats(0, -200, -999, 3), inputs=2)
    ),
    Fault("product_of_lines", mean_of_products()),
    Fault("scaled_sum", scaled_sum()),
    Fault("tall_hard_sigmoid", after_pad("HardSigmoid", (9, 40, 3), [0, 1, 0, 0, 2, 0])),
    Fault("integer_modulo", single("Mod", integers(64), np.int32(-7)), "cpu"),
    Fault("prelu_broadcast", single("PRelu", normal(2, 3, 4, 5), normal(3, 1, 1)), "cpu"),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)


def test_large_swish_stays_fused():
    m = Model()
    y = m.Conv(m.input(normal(1, 8, 48, 48)), normal(8, 8, 1, 1))
    m.Mul(y, m.Sigmoid(y))
    assert "ReluMinMax" not in qnn_ops(check(m, atol=0.03))


def test_many_short_rows_are_joined_for_a_power():
    """As a column they take the emulator so long that it passes for a hang."""
    model = single("LpPool", normal(1, 3, 32, 32, 32), kernel_shape=[2, 2, 2], p=3)
    with keeping_graphs() as kept:
        check(model)
    (graph,) = kept.values()
    powers = [node for node in graph.nodes if node.op is Op.ElementWisePower]
    assert powers
    assert all(node.output.shape[-1] > 32 for node in powers)
