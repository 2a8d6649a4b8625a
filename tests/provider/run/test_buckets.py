"""When a dynamic partition gets padded graphs, and how many it keeps."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
from support import Model, assert_outputs, normal, open_session, python_calls_during, reference

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.backend.worker import WorkerCall
from qnn_ep.provider.planning import Planning


def attention(width=8):
    m = Model()
    x = m.MatMul(m.input(normal(1, 3, 8), "x", ["batch", "tokens", 8]), normal(8, width, scale=0.2))
    y = m.MatMul(m.Softmax(m.MatMul(x, m.Transpose(x, perm=[0, 2, 1]))), x)
    m.Relu(m.MatMul(y, normal(width, width, scale=0.2)), name="relu")
    return m


def run(session, m, *lengths, batch=1):
    for tokens in lengths:
        feed = {"x": normal(batch, tokens, 8)}
        assert_outputs(session, feed, reference(m, feed))


def compiled(session):
    """The batch and the tokens of each graph, from the last used."""
    (node,) = provider_of(session).nodes
    return [variant.inputs["x"].shape[:2] for variant in node.variants]


def lengths(session):
    return [tokens for _, tokens in compiled(session)]


def test_from_the_third_shape_on_sizes_are_rounded_up(backend):
    m = attention()
    session = open_session(m, backend_type=backend)
    run(session, m, 5, 9, *range(10, 70, 7), 1, 2)
    assert lengths(session) == [32, 1, 96, 64, 9, 5]
    assert [p.check for p in provider_of(session).state().partitions] == ["passed"]
    feed = {"x": normal(1, 9, 8)}
    assert not python_calls_during(lambda: session.run(None, feed))


def test_a_batch_has_finer_buckets():
    m = attention()
    session = open_session(m)
    for batch in range(1, 9):
        run(session, m, 5, batch=batch)
    assert compiled(session) == [(8, 5), (6, 5), (4, 5), (2, 5), (1, 5)]


def test_a_caller_who_pads_gets_graphs_that_run_without_python():
    m = attention()
    session = open_session(m)
    run(session, m, 32, 64, 128)
    feed = {"x": normal(1, 128, 8)}
    assert not python_calls_during(lambda: session.run(None, feed))


@pytest.mark.parametrize(
    "buckets", ["20,10", " tokens = 10x20 ", "batch=4;tokens=10,20", [10, 20], {"tokens": (10, 20)}]
)
def test_buckets_can_be_given(buckets):
    m = attention()
    session = open_session(m, shape_buckets=buckets)
    run(session, m, 3, 4, 9, 11, 20, 21)
    assert lengths(session) == [32, 20, 10, 3]


@pytest.mark.parametrize("off", ["off", False, 0])
def test_buckets_can_be_switched_off(off):
    m = attention()
    session = open_session(m, shape_buckets=off)
    run(session, m, 3, 4, 5, 6)
    assert lengths(session) == [6, 5, 4, 3]


@pytest.mark.parametrize("buckets", ["tokens=", "8,-1", "tokens=0", "large"])
def test_bad_buckets(buckets):
    with pytest.raises(qnn_ep.OptionError, match="expected auto, off, or sizes"):
        open_session(attention(), shape_buckets=buckets)


def test_a_dimension_that_the_model_lacks_is_a_warning():
    with pytest.warns(qnn_ep.QnnWarning, match="named 'token'.*did you mean 'tokens'"):
        open_session(attention(), shape_buckets="token=16")


def test_a_shape_that_was_compiled_ahead_is_not_padded():
    m = attention()
    session = open_session(m, precompile_shapes="batch=1,tokens=7")
    run(session, m, 3, 4, 5, 7)
    feed = {"x": normal(1, 7, 8)}
    assert not python_calls_during(lambda: session.run(None, feed))


@pytest.mark.parametrize("limit", [{"max_shape_variants": 3}, {"max_variant_mb": 7}], ids=str)
def test_a_graph_goes_before_the_next_is_compiled(limit, monkeypatch):
    m, held, plan = attention(1024), [], Planning.plan_variant
    session = open_session(m, **limit)

    def counting(*arguments):
        held.append(len(compiled(session)))
        return plan(*arguments)

    monkeypatch.setattr(Planning, "plan_variant", counting)
    for tokens in (3, 4, 5, 40, 70):
        session.run(None, {"x": normal(1, tokens, 8)})
    assert (held, lengths(session)) == ([0, 1, 2, 2, 2], [96, 64, 32])


def test_a_padded_graph_is_checked_and_repaired(user_builder):
    @user_builder("Relu")
    def relu(b, x):
        return b.emit(qnn_ep.Op.ElementWiseAbs if x.shape[1] == 32 else qnn_ep.Op.Relu, x)

    m = attention()
    session = open_session(m, allow_cpu=True)
    with pytest.warns(qnn_ep.QnnWarning, match="Relu 'relu' on the CPU") as caught:
        run(session, m, 3, 4, 5, 20, 32)
    assert (len(caught), list(provider_of(session).state().cpu_nodes)) == (1, ["relu"])


def test_the_cache_keeps_padded_graphs(tmp_path, monkeypatch):
    m = attention()
    run(open_session(m, cache_dir=tmp_path), m, 3, 4, 5)
    monkeypatch.setattr("qnn_ep.compiler.partition.planner.Planner.plan_variant", None)
    session = open_session(m, cache_dir=tmp_path)
    run(session, m, 3, 4, 20)
    assert lengths(session) == [32, 4, 3]


def test_inputs_that_the_model_refuses_spoil_nothing():
    m = Model()
    m.MatMul(m.Gather(normal(10, 8), m.input([1], "ids", ["tokens"])), normal(8, 8))
    session = open_session(m)
    for count in (2, 3, 5, 6):
        feed = {"ids": np.arange(count)}
        assert_outputs(session, feed, reference(m, feed))
        if count == 3:
            with pytest.raises(Exception, match=r"out of data bounds|out of range"):
                session.run(None, {"ids": np.full(4, 99)})
    assert sum(bool(x.padding) for x in provider_of(session).nodes[0].runners) == 1


def test_threads_share_a_padded_graph():
    m = attention()
    session = open_session(m)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: run(session, m, 2 + i % 29), range(64)))
    assert len(compiled(session)) == 3


def test_explain_says_whether_sizes_can_be_padded():
    m, dims = attention(), {"batch": 1, "tokens": 6}
    assert "(dynamic, padded)" in str(qnn_ep.explain(m.bytes(), dims=dims))
    m.TopK("x", [1], axis=1, outputs=2, name="best")
    result = qnn_ep.explain(m.bytes(), dims=dims)
    assert not result.partitions[0].padded
    assert "cannot be padded: TopK 'best': it ranks along" in result.notes[0]


def test_a_run_that_waits_for_the_compiler_holds_up_no_other_session(monkeypatch):
    m, waiting, done, result = attention(), Event(), Event(), WorkerCall.result

    def slow_once(call):
        if not waiting.is_set():
            waiting.set()
            assert done.wait(30)
        return result(call)

    first = open_session(m)
    monkeypatch.setattr(WorkerCall, "result", slow_once)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(run, first, m, 5)
        assert waiting.wait(30)
        run(open_session(m), m, 6)
        done.set()
        held.result()
