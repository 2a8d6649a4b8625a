"""Planning costs little, whatever the model."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import Model, assert_outputs, check, normal, open_session, python, reference

from qnn_ep.ir import constants
from qnn_ep.options import Options
from qnn_ep.tools.model.inputs import planned_for


def peak_mib(path):
    code = """
        import sys
        from pathlib import Path
        from support import open_session
        session = open_session(sys.argv[1], allow_cpu=True, worker_process=False)
        print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    """
    return int(python(code, path).split()[-1]) / 1024


def classifier():
    """Its sides are symbolic, but only one size fits its last layer."""
    m = Model()
    x = m.input(normal(1, 1, 28, 28), shape=["batch", 1, "height", "width"])
    m.Gemm(m.Flatten(m.Relu(m.Conv(x, normal(4, 1, 3, 3)))), normal(4 * 26 * 26, 10, scale=0.02))
    return m


def amplifier():
    """A size that depends on values grows a thousandfold, as a speech model's does."""
    m = Model()
    x = m.input(normal(1, 4), shape=[1, "tokens"])
    frames = m.Cast(m.Mul(m.Ceil(m.ReduceSum(m.Abs(x), keepdims=0)), 1000.0), to=TensorProto.INT64)
    ramp = m.Cast(m.Range(np.int64(0), frames, np.int64(1)), to=TensorProto.FLOAT)
    m.ReduceMax(m.Tanh(m.Mul(m.Unsqueeze(ramp, [1]), x)), [0])
    return m


@pytest.mark.parametrize("make", [classifier, amplifier])
def test_a_guessed_size_does_not_exhaust_memory(make, tmp_path):
    m = make()
    assert peak_mib(m.save(tmp_path / "m.onnx")) < 700
    assert_outputs(open_session(m, allow_cpu=True), m.feed, reference(m))


def test_a_command_plans_for_the_sizes_that_it_is_given():
    m = classifier()
    options = planned_for(m.bytes(), m.feed, {}, Options())
    assert options == planned_for(m.bytes(), None, {"height": 28, "width": 28}, Options())
    check(m, **options.as_text())


def nested_ifs(depth, width=2000):
    m = Model()
    x, flag, w = m.input(normal(1, width)), m.input(True), m.constant(normal(width, width))

    def branch(node):
        result = helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, [1, width])
        return helper.make_graph([node], node.output[0], [], [result])

    def choice(node):
        other = helper.make_node("Neg", [x], [f"not {node.output[0]}"])
        return {"then_branch": branch(node), "else_branch": branch(other)}

    node = helper.make_node("MatMul", [x, w], ["product"])
    for level in range(depth - 1):
        node = helper.make_node("If", [flag], [f"level {level}"], **choice(node))
    m.If(flag, **choice(node))
    return m


def test_weights_are_not_copied_for_each_level_of_if(tmp_path):
    shallow, deep = (peak_mib(nested_ifs(n).save(tmp_path / f"{n}.onnx")) for n in (1, 6))
    assert deep < shallow + 30  # The weights take 15.


def test_folding_does_not_double_with_each_op_that_reads_a_constant_twice(monkeypatch):
    calls, evaluate = [], constants._Deferred.__call__
    monkeypatch.setattr(constants._Deferred, "__call__", lambda d: calls.append(1) or evaluate(d))
    m = Model()
    c = m.constant(normal(200, 200))
    for _ in range(16):
        c = m.Max(c, c)
    m.Add(m.input(normal(200, 200, seed=1)), c)
    check(m)
    assert 0 < len(calls) < 200
