import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import (
    Model,
    assert_outputs,
    check,
    check_declined,
    normal,
    open_session,
    plan_of,
    python_calls_during,
    qnn_ops,
    reference,
)

import qnn_ep
from qnn_ep.api import provider_of


def heads():
    """Splits heads by shape arithmetic, as exported attention does."""
    m = Model()
    x = m.MatMul(m.input(normal(1, 3, 8), "x", ["batch", "tokens", 8]), normal(8, 8))
    sizes = [m.Unsqueeze(m.Gather(m.Shape(x), axis), [0]) for axis in (0, 1)]
    q = m.Transpose(m.Reshape(x, m.Concat(*sizes, [2], [4], axis=0)), perm=[0, 2, 1, 3])
    m.MatMul(q, m.Transpose(q, perm=[0, 1, 3, 2]))
    return m


def run(session, model, *shape, seed=0):
    feed = {"x": normal(*shape, seed=seed)}
    assert_outputs(session, feed, reference(model, feed))


def compiled_shapes(session):
    (node,) = provider_of(session).nodes
    return [variant.inputs["x"].shape for variant in node.variants]


def test_conv_dynamic_batch(backend):
    m = Model()
    m.Relu(m.Conv(m.input(normal(2, 3, 8, 8), "x", ["N", 3, 8, 8]), normal(4, 3, 3, 3)))
    session = check(m, backend_type=backend)
    run(session, m, 5, 3, 8, 8)
    assert compiled_shapes(session) == [(5, 3, 8, 8), (2, 3, 8, 8)]


def test_shape_arithmetic_is_folded():
    m = heads()
    session = open_session(m)
    assert compiled_shapes(session) == []
    for shape in [(1, 5, 8), (2, 3, 8), (4, 7, 8)]:
        run(session, m, *shape)
    assert not {"Gather", "Concat"} & set(qnn_ops(session))


def test_a_shape_seen_before_does_not_enter_python():
    m = heads()
    session = check(m)
    assert not python_calls_during(lambda: session.run(None, m.feed))
    assert python_calls_during(lambda: session.run(None, {"x": normal(1, 4, 8)}))


def test_the_least_recently_used_variant_goes_first():
    m = heads()
    session = open_session(m, max_shape_variants=2, shape_buckets="off")
    for tokens in (1, 2, 1, 3):
        run(session, m, 1, tokens, 8)
    assert compiled_shapes(session) == [(1, 3, 8), (1, 1, 8)]


def test_shapes_that_never_repeat_give_one_warning():
    m = heads()
    m.TopK("x", [1], axis=1, outputs=2, name="best")
    session = open_session(m)
    with pytest.warns(qnn_ep.QnnWarning, match="do not repeat.*padded .TopK 'best'") as caught:
        [session.run(None, {"x": normal(1, tokens, 8)}) for tokens in range(1, 13)]
    assert len(caught) == 1


@pytest.mark.parametrize(
    "shapes",
    ["batch=1,tokens=4; x=2x6x8", [{"batch": 1, "tokens": 4}, {"x": (2, 6, 8)}]],
    ids=["text", "list"],
)
def test_shapes_can_be_compiled_ahead(shapes):
    m = heads()
    session = open_session(m, precompile_shapes=shapes)
    before = set(provider_of(session).nodes[0].variants)
    assert compiled_shapes(session) == [(1, 4, 8), (2, 6, 8)]
    run(session, m, 2, 6, 8)
    assert set(provider_of(session).nodes[0].variants) == before


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ("batch=1,token=4", "did you mean 'tokens'"),
        ("batch=1", "leaves 'x' open"),
        ("x=1x2x3", "cannot be"),
        ("batch", "expected"),
    ],
)
def test_bad_shapes_to_compile_ahead(shapes, message):
    with pytest.raises(qnn_ep.OptionError, match=message):
        open_session(heads(), precompile_shapes=shapes)


def test_it_can_be_switched_off():
    session = check_declined(heads(), r"shape of 'x' is \['batch', 'tokens', 8\]", dynamic_shapes=0)
    assert plan_of(session).partitions == ()


@pytest.fixture
def no_odd_lengths(user_builder):
    @user_builder("Transpose")
    def transpose(b, x, *, perm):
        qnn_ep.require(7 not in x.shape, "seven is refused")
        return b.transpose(x, perm)


def test_a_variant_that_cannot_be_lowered_runs_on_the_cpu(no_odd_lengths):
    m = heads()
    session = check(m, allow_cpu=True)
    with pytest.warns(qnn_ep.QnnWarning, match=r"x\[1, 7, 8\].*seven is refused") as caught:
        [run(session, m, 1, 7, 8, seed=seed) for seed in range(2)]
    assert (len(caught), compiled_shapes(session)) == (1, [(1, 3, 8)])


def test_it_is_an_error_where_cpu_fallback_is_disabled(no_odd_lengths):
    m = heads()
    session = open_session(m)
    with pytest.raises(Exception, match="seven is refused; CPU fallback is disabled"):
        run(session, m, 1, 7, 8)
    run(session, m, 1, 6, 8)


def test_an_empty_batch_is_right():
    m = heads()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", qnn_ep.QnnWarning)
        run(open_session(m, allow_cpu=True), m, 0, 3, 8)


def test_a_shape_that_depends_on_data_ends_a_partition():
    m = Model()
    x = m.MatMul(m.input(normal(6, 8), "x"), normal(8, 8), name="before")
    keep = m.input(np.array([1, 0, 1, 1, 0, 0], bool), "keep")
    m.MatMul(m.Compress(x, keep, axis=0), normal(8, 8, seed=1), name="after")
    session = check(m, allow_cpu=True)
    kinds = [(p.nodes[0].name, p.is_dynamic) for p in plan_of(session).partitions]
    assert kinds == [("before", False), ("after", True)]
    feed = {**m.feed, "keep": np.ones(6, bool)}
    assert_outputs(session, feed, reference(m, feed))


def test_a_shape_that_comes_from_the_cpu_selects_the_variant():
    """The partition's inputs keep their shapes here, and only a value tells the runs apart."""
    m = Model()
    rows = m.Shape(m.input(normal(2, 1), "like", ["rows", 1]), end=1, name="host")
    m.Reshape(m.MatMul(m.input(normal(3, 8), "x"), normal(8, 8)), m.Concat(rows, [-1], axis=0))
    session = check(m, allow_cpu=True, cpu_nodes="host")
    assert [refusal.node.name for refusal in plan_of(session).refusals] == ["host"]
    feed = {**m.feed, "like": normal(4, 1)}
    assert_outputs(session, feed, reference(m, feed))


def test_sizes_that_must_add_up_are_found():
    m = Model()
    past, new = (m.input(normal(1, 3, 8), name, [1, name, 8]) for name in ("past", "new"))
    mask = m.input(normal(1, 6, 1), "mask", [1, "total", 1])
    m.MatMul(m.Add(m.Concat(past, new, axis=1), mask), normal(8, 8))
    check(m)


def test_threads_with_different_shapes():
    m = heads()
    session = open_session(m, max_shape_variants=3, shape_buckets="off")
    with ThreadPoolExecutor(8) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", qnn_ep.QnnWarning)
        list(pool.map(lambda i: run(session, m, 1, 1 + i % 4, 8, seed=i), range(32)))
    assert len(compiled_shapes(session)) == 3


def test_axes_that_are_a_model_input_are_compiled_for():
    m = Model()
    m.ReduceSum(m.input(normal(3, 3), "x"), m.input([0], "axes"), keepdims=0, outputs=["y"])
    proto = m.proto()
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [3]))
    session = open_session(proto.SerializeToString())
    for axis in (0, 1, -1, 0):
        feed = {**m.feed, "axes": np.array([axis])}
        assert_outputs(session, feed, [m.feed["x"].sum(axis)])
    assert len(compiled_shapes(session)) == 3


def test_a_mask_is_still_a_mask_when_its_softmax_is_on_the_cpu():
    m = Model()
    x = m.input(normal(1, 6, 8), shape=[1, "tokens", 8])
    kept = m.input(np.arange(6).reshape(1, 1, 6) < 4, shape=[1, 1, "tokens"])
    scores = m.MatMul(x, m.Transpose(x, perm=[0, 2, 1]))
    m.MatMul(m.Softmax(m.Add(scores, m.Where(kept, 0.0, np.finfo("f4").min))), x)
    session = check(m, allow_cpu=True, cpu_nodes="Softmax", keep_small_partitions=True)
    assert [refusal.node.op for refusal in provider_of(session).refusals()] == ["Softmax"]


def test_a_size_that_is_declared_inside_the_model_may_be_stale():
    m = Model()
    inner = m.Abs(m.MatMul(m.input(normal(3, 4), shape=["batch", 4]), normal(4, 4)))
    m.MatMul(inner, normal(4, 4))
    proto = m.proto()
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info(inner, 1, [1, 4]))
    session = open_session(proto.SerializeToString(), allow_cpu=True, cpu_nodes="Abs")
    assert_outputs(session, m.feed, reference(m))
    assert len(provider_of(session).nodes) == 2
