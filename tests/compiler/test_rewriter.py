"""What the driver does with a rule's output at each stage, and what it tells of that."""

import json

import numpy as np
import pytest
from support import Model, check, command, normal, plan_of, qnn_ops, single
from support.qdq import Quantized, check_steps

import qnn_ep
from qnn_ep import Op
from qnn_ep.compiler import pipeline
from qnn_ep.compiler.partition import grouping
from qnn_ep.compiler.rule import FINAL, OPTIMIZE, rule


@pytest.fixture
def prepared(monkeypatch):
    """Each graph that is handed to the backend, with the rewriter that made it."""
    seen = []

    def prepare(joined, rewriter, options):
        seen.append((pipeline.prepare(joined, rewriter, options), rewriter))
        return seen[-1][0]

    monkeypatch.setattr(grouping, "prepare", prepare)
    return seen


def with_rule(monkeypatch, stage, function):
    name = {FINAL: "FINAL", OPTIMIZE: "OPTIMIZATIONS"}[stage]
    added = rule(Op.ElementWiseAbs, stage=stage, condition="Always.")(function)
    monkeypatch.setattr(pipeline, name, (*getattr(pipeline, name), added))


def through_exp(b, node):
    """Exp is not legal as it is: `exp_underflow` puts a clip before it."""
    return b.emit(Op.ElementWiseLog, b.emit(Op.ElementWiseExp, node.inputs[0]))


def rejected(b, node):
    return b.emit(qnn_ep.OpDef(name="NoSuchOp"), node.inputs[0])


POSITIVE = np.abs(normal(8)) + 1


@pytest.mark.parametrize("function", [through_exp, rejected])
def test_an_optimization_with_an_illegal_result_is_dropped(monkeypatch, function):
    with_rule(monkeypatch, OPTIMIZE, function)
    assert qnn_ops(check(single("Abs", POSITIVE))) == ["ElementWiseAbs"]


def test_the_result_of_a_final_rule_is_legalized(monkeypatch):
    with_rule(monkeypatch, FINAL, through_exp)
    ops = qnn_ops(check(single("Abs", POSITIVE)))
    assert ops == ["ReluMinMax", "ElementWiseExp", "ElementWiseLog"]


def test_a_final_rule_with_no_legal_result_sends_its_node_to_the_cpu(monkeypatch):
    with_rule(monkeypatch, FINAL, rejected)
    with pytest.warns(qnn_ep.QnnWarning, match="rejects NoSuchOp"):
        session = check(single("Abs", POSITIVE), allow_cpu=True)
    assert [refusal.node.op for refusal in plan_of(session).refusals] == ["Abs"]


def test_a_barrier_after_an_integer_minimum_is_no_clamp(prepared):
    m = Model()
    x = m.Min(m.input(np.arange(-8, 8, dtype="i4")), np.int32(3))
    m.Add(x, x)
    check(m)
    assert_barrier_is_legal(*prepared[-1])


def test_a_barrier_after_a_quantized_minimum_is_no_clamp(prepared):
    m, encoding = Quantized("uint8"), (0.02, np.uint8(128))
    limit = m.DequantizeLinear(np.uint8(100), *encoding)
    stored = m.QuantizeLinear(m.Min(m.x(4, 16), limit), *encoding)
    check_steps(m.finish(m.Add(*(m.DequantizeLinear(stored, *encoding) for _ in range(2)))))
    assert_barrier_is_legal(*prepared[-1])


def assert_barrier_is_legal(graph, rewriter):
    """HTP would fuse `max(min(x, high), constant)`, which is the fault of `empty_clamp`."""
    (barrier,) = (node for node in graph.nodes if node.op is Op.ElementWiseMaximum)
    assert barrier.inputs[0].is_constant
    assert all(map(rewriter.accepts, graph.nodes))


def test_explain_lists_the_rules_that_fired(tmp_path):
    m = Model()
    x = m.Exp(m.input(normal(4, 8)), name="first")
    m.Exp(m.Neg(x), name="second")
    path = m.save(tmp_path / "model.onnx")
    rules = json.loads(command("explain", path, "--json").stdout)["rules"]
    assert {"name": "exp_underflow", "count": 2, "nodes": ["first", "second"]} in rules
    assert qnn_ep.explain(path, disable_quirks="all", rewrites="-all").rules == ()


def test_a_graph_that_is_retried_without_optimizations_says_so(monkeypatch, tmp_path):
    def unfinalizable(b, node):
        """It passes the validator, and makes a tensor that has no source."""
        return b.emit(Op.Relu, node.inputs[0].like())

    with_rule(monkeypatch, OPTIMIZE, unfinalizable)
    model = single("Abs", POSITIVE)
    for _ in ("cold", "warm"):
        with pytest.warns(qnn_ep.QnnWarning, match="without optimizations.*failed with QNN_"):
            assert qnn_ops(check(model, cache_dir=tmp_path)) == ["ElementWiseAbs"]
    with pytest.warns(qnn_ep.QnnWarning):
        notes = qnn_ep.explain(model.bytes()).notes
    assert any("without optimizations" in note for note in notes)
