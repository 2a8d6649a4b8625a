"""Wrong builders and switched-off workarounds stand for the faults that nobody has met yet."""

import json
import re
import subprocess

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from support import (
    Model,
    assert_outputs,
    check,
    command,
    normal,
    open_session,
    python_calls_during,
    reference,
    single,
)  # fmt: skip
from support.qdq import Quantized, check_steps

import qnn_ep
from qnn_ep import Op
from qnn_ep.api import provider_of
from qnn_ep.backend.discovery import find_backend
from qnn_ep.compiler import pipeline
from qnn_ep.compiler.rule import OPTIMIZE, rule
from qnn_ep.provider.check.self_check import SelfCheck


def layers(count=3, shape=None):
    m = Model()
    x = m.input(normal(4, 32), shape=shape)
    for i in range(count):
        x = m.Relu(m.MatMul(x, normal(32, 32, seed=i, scale=0.25)), name=f"relu{i}")
    m.MatMul(x, normal(32, 8))
    return m


@pytest.fixture
def break_relu(user_builder):
    def register(is_wrong):
        def relu(b, x):
            return b.emit(Op.ElementWiseAbs if is_wrong(b.node.name, x) else Op.Relu, x)

        relu.version = "1"
        user_builder("Relu")(relu)

    return register


@pytest.fixture
def checks(monkeypatch):
    """Counts the comparisons with the CPU provider."""
    made, run = [], SelfCheck.run
    monkeypatch.setattr(SelfCheck, "run", lambda *args: made.append(1) or run(*args))
    return made


def state(session):
    return provider_of(session).state()


def repaired(model, match, **options):
    with pytest.warns(qnn_ep.QnnWarning, match=match) as caught:
        session = check(model, **options)
    assert len(caught) == 1
    assert_outputs(session, model.feed, reference(model))
    return session


def test_a_right_graph_is_checked_once_and_then_runs_without_python(backend):
    m = layers()
    session = open_session(m, backend_type=backend, verify="first")
    assert [p.check for p in state(session).partitions] == ["untried"]
    assert_outputs(session, m.feed, reference(m))
    assert [p.check for p in state(session).partitions] == ["passed"]
    assert python_calls_during(lambda: session.run(None, m.feed)) == []
    assert [runner.constants for runner in provider_of(session).nodes[0].runners] == [{}]


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 1), ({"verify": "off"}, 0), ({"verify": " Always"}, 3), ({"debug": 1}, 3)],
)
def test_which_runs_are_checked(checks, options, count):
    m = layers()
    session = open_session(m, **options)
    for _ in range(3):
        assert_outputs(session, m.feed, reference(m))
    assert len(checks) == count


@pytest.mark.parametrize("worker", [True, False])
@pytest.mark.parametrize("shape", [None, ["rows", 32]], ids=["static", "dynamic"])
def test_only_the_wrong_node_goes_to_the_cpu(break_relu, shape, worker):
    break_relu(lambda name, x: name == "relu1")
    words = r"dB against the CPU provider.*Relu 'relu1' on the CPU \(\d+.*set cpu_nodes=relu1$"
    found = state(repaired(layers(shape=shape), words, allow_cpu=True, worker_process=worker))
    assert list(found.cpu_nodes) == ["relu1"]
    assert [(len(p.nodes), p.check) for p in found.partitions] == [(3, "repaired")] * 2


def test_a_fault_in_every_layer_takes_one_warning(break_relu):
    break_relu(lambda name, x: True)
    session = repaired(layers(6), "relu", allow_cpu=True)
    assert sorted(state(session).cpu_nodes) == [f"relu{i}" for i in range(6)]


def test_each_new_shape_is_checked(break_relu, recwarn):
    break_relu(lambda name, x: name == "relu0" and x.shape[0] > 4)
    m = layers(shape=["rows", 32])
    session = check(m, allow_cpu=True)
    assert state(session).cpu_nodes == {}
    for feed in ({"x0": normal(rows, 32)} for rows in (5, 6, 4, 5)):
        assert_outputs(session, feed, reference(m, feed))
    assert (len(recwarn), list(state(session).cpu_nodes)) == (1, ["relu0"])


def test_with_fallback_disabled_a_repair_on_the_cpu_is_an_error(break_relu):
    break_relu(lambda name, x: name == "relu1")
    m = layers()
    session = open_session(m)
    for _ in range(2):
        with pytest.raises(Fail, match=r"fallback to CPU EP has been explicitly disabled.*'relu1'"):
            session.run(None, m.feed)


def test_a_search_that_runs_out_of_time_ends_on_the_cpu_and_is_not_kept(break_relu, tmp_path):
    break_relu(lambda name, x: name == "relu1")
    options = {"allow_cpu": True, "cache_dir": tmp_path}
    session = repaired(layers(), "repair_seconds ran out", repair_seconds=0, **options)
    assert state(session).partitions == ()
    assert list(state(repaired(layers(), "relu1", **options)).cpu_nodes) == ["relu1"]


@pytest.mark.parametrize("shape", [None, ["rows", 32]], ids=["static", "dynamic"])
def test_verdicts_are_kept_in_the_cache(break_relu, checks, tmp_path, shape):
    for _ in range(2):
        session = check(layers(shape=shape), cache_dir=tmp_path)
    assert (len(checks), state(session).partitions[0].check) == (1, "passed")
    break_relu(lambda name, x: name == "relu1")
    for _ in range(2):
        session = repaired(layers(shape=shape), "relu1", allow_cpu=True, cache_dir=tmp_path)
    assert (len(checks), list(state(session).cpu_nodes)) == (2, ["relu1"])


def scaled_sum():
    m = Model()
    m.Mul(m.Add(m.input(normal(4, 8)), normal(8), name="add"), 0.5, name="mul")
    return m


def permanent_options(session):
    (repair,) = state(session).repairs
    return dict(re.findall(r"(\w+)=(\S+)", repair.partition("permanent")[2]))


def test_a_bad_fusion_gets_a_barrier_and_the_named_option_keeps_it():
    session = repaired(scaled_sum(), "behind fusion barriers", disable_quirks="scaled_sum")
    assert state(session).cpu_nodes == {}
    assert python_calls_during(lambda: session.run(None, scaled_sum().feed)) == []
    check(scaled_sum(), disable_quirks="scaled_sum", verify="off", **permanent_options(session))


def test_a_wrong_quantized_op_is_computed_in_float():
    m = Quantized("uint16")
    w = m.DequantizeLinear(np.arange(-128, 128, 8, "i1").reshape(32, 1, 1, 1), 0.01, np.int8(0))
    m.finish(m.Conv(m.x(1, 32, 8, 8), w, group=32, name="conv"))
    with pytest.warns(qnn_ep.QnnWarning, match="in float.*float_nodes=conv$"):
        session = check_steps(m, 64, disable_quirks="all")
    check_steps(m, 64, disable_quirks="all", verify="off", **permanent_options(session))


def test_a_wrong_optimization_is_left_out(monkeypatch):
    @rule(Op.Relu, stage=OPTIMIZE, condition="Always.")
    def careless(b, node):
        return node.inputs[0]

    monkeypatch.setattr(pipeline, "OPTIMIZATIONS", (*pipeline.OPTIMIZATIONS, careless))
    repaired(layers(), "without optimizations.*rewrites=-careless$")


def test_ops_that_are_wrong_in_any_one_graph_are_parted(monkeypatch):
    @rule(Op.Tanh, stage=pipeline.Stage.FINAL)
    def miscompile(b, node):
        is_together = any(other.op is Op.ElementWiseNeg for other in b.graph.nodes)
        return b.emit(Op.ElementWiseAbs, node.inputs[0]) if is_together else None

    monkeypatch.setattr(pipeline, "FINAL", (*pipeline.FINAL, miscompile))
    m = Model()
    m.Relu(m.Tanh(m.Neg(m.input(normal(4, 8)), name="neg"), name="tanh"))
    session = repaired(m, "in a graph of its own")
    assert state(session).cpu_nodes == {}
    kept = check(m, verify="off", **permanent_options(session))
    assert [p.nodes for p in state(kept).partitions][:2] == [("neg",), ("tanh",)]


def overflowing_half():
    """No scaling helps, since the output itself is out of range."""
    m = Model()
    m.Mul(m.MatMul(m.input(np.float32([[1, 100, 500, 1e4]])), np.eye(4, dtype="f4") * 1000), 0.5)
    return m


def overflowing_int32():
    m = Model()
    m.Mod(m.Mul(m.input(np.int64([5, 30000, 49999])), 1000003), 50000)
    return m


def large_angles():
    m = Model()
    m.Sin(m.Add(m.input(np.linspace(1000, 3000, 64, dtype="f4")), 0.3))
    return m


def underflowing_half():
    m = Model()
    x = m.input(normal(64, scale=1e-3))
    m.Mul(m.Mul(x, x), x)
    return m


@pytest.mark.parametrize("make", [overflowing_half, overflowing_int32, large_angles])
def test_a_loss_of_range_or_precision_is_repaired(make):
    repaired(make(), "on the CPU", allow_cpu=True)


def test_an_underflow_is_repaired():
    m = underflowing_half()
    with pytest.warns(qnn_ep.QnnWarning, match="on the CPU"):
        check(m, allow_cpu=True, atol=1e-10)


def test_always_finds_what_a_later_input_does():
    m = overflowing_half()
    session, small = open_session(m, allow_cpu=True, verify="always"), {"x0": normal(1, 4)}
    assert_outputs(session, small, reference(m, small))
    with pytest.warns(qnn_ep.QnnWarning, match="on the CPU"):
        assert_outputs(session, m.feed, reference(m))


def test_one_wrong_row_among_thousands_is_found(user_builder):
    keep = np.ones((4096, 1), "f4")
    keep[77] = 0
    user_builder("Neg")(lambda b, x: b.onnx.Mul(x, b.constant(-keep)))
    repaired(single("Neg", normal(4096, 8)), "3[0-9].* a few elements", allow_cpu=True)


def test_a_partition_that_the_cpu_provider_lacks_says_that_it_is_unchecked():
    m = single("Erf", normal(8).astype("f8"))
    session = open_session(m)
    with pytest.warns(qnn_ep.QnnWarning, match="is not checked"):
        session.run(None, m.feed)
    assert state(session).partitions[0].check == "unchecked"


def test_a_repaired_run_is_recorded_without_the_search(break_relu, tmp_path):
    break_relu(lambda name, x: name == "relu1")
    with qnn_ep.record(tmp_path / "dump"), pytest.warns(qnn_ep.QnnWarning, match="relu1"):
        check(layers(), allow_cpu=True)
    trace = (tmp_path / "dump" / "trace.jsonl").read_text()
    assert (trace.count('"graphFinalize"'), trace.count('"graphExecute"')) == (3, 2)
    assert command("replay", tmp_path / "dump").returncode == 0


@pytest.mark.parametrize("how", ["option", "compare"])
def test_a_fault_leaves_a_c_program_that_prints_the_wrong_element(tmp_path, how):
    m = scaled_sum()
    m.MatMul("x0", normal(8, 8))
    if how == "option":
        repaired(m, "barriers", disable_quirks="scaled_sum", fault_dir=tmp_path)
    else:
        result = qnn_ep.compare(m.bytes(), m.feed, out=tmp_path, disable_quirks="scaled_sum")
        assert {"add", "mul"} >= {layer.name for layer in result.culprits} != set()
    (program,) = tmp_path.glob("*/saver_output.c")
    assert "FullyConnected" not in program.read_text()
    subprocess.run(["make", "-s"], cwd=program.parent, check=True)
    line = ["./saver_output", find_backend("htp")]
    done = subprocess.run(line, cwd=program.parent, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert re.search(r"mul_out0.*expected", done.stdout + done.stderr, re.S)


def test_run_and_explain_show_the_repair(tmp_path):
    m = overflowing_half()
    path, inputs = m.save(tmp_path / "m.onnx"), tmp_path / "inputs.npz"
    np.savez(inputs, **m.feed)
    ran = json.loads(command("run", path, "--inputs", inputs, "--json").stdout)
    assert (ran["ok"], ran["backend_nodes"], len(ran["repairs"])) == (True, 0, 1)
    assert {node.stage for node in qnn_ep.explain(path, inputs).nodes} == {"check"}


def notes_of(path):
    nodes = (node for node in onnx.load(path).graph.node if node.op_type == "EPContext")
    texts = (a.s for node in nodes for a in node.attribute if a.name == "notes")
    return [json.loads(text)["qnn_ep"] for text in texts]


def test_compile_repairs_and_says_what_was_checked(tmp_path):
    m, out = scaled_sum(), tmp_path / "out.onnx"
    line = "compile", m.save(tmp_path / "m.onnx"), "--out", out, "--option", "disable_quirks=all"
    assert "right on seeded inputs, after 1 repair" in command(*line).stdout
    assert_outputs(open_session(out), m.feed, reference(m))
    (notes,) = notes_of(out)
    assert (notes["checked_on"], notes["repaired_with"]) == ("seeded inputs", ["barrier_nodes"])

    assert "not checked" in command(*line, "--no-verify").stdout
    assert notes_of(out)[0]["checked_on"] is None
    with pytest.raises(AssertionError):
        assert_outputs(open_session(out), m.feed, reference(m))


def test_compile_writes_nothing_that_failed(tmp_path):
    m = overflowing_half()
    path = m.save(tmp_path / "m.onnx")
    with pytest.raises(qnn_ep.BackendError, match="explicitly disabled"):
        qnn_ep.compile_model(path, tmp_path / "out.onnx", allow_cpu=False, inputs=m.feed)
    assert list(tmp_path.iterdir()) == [path]


def test_a_cpu_node_may_read_weights_that_another_node_prepares(break_relu):
    break_relu(lambda name, x: name == "wrong")
    m = Model()
    shifted = m.Add(m.input(normal(4, 32)), m.Reshape(normal(32), [1, 32]))
    m.MatMul(m.Relu(shifted, name="wrong"), normal(32, 8))
    repaired(m, "Relu 'wrong' on the CPU", allow_cpu=True)
