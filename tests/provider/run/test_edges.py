"""Models whose inputs and outputs are unusual, and values at the edge of a graph."""

import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import (
    Model,
    assert_outputs,
    check,
    check_declined,
    normal,
    open_session,
    reference,
    single,
)

import qnn_ep
from qnn_ep.api import provider_of

X = normal(4, 8)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("i8", 2**31), ("i8", -(2**31) - 1), ("i8", 2**40), ("u8", 2**31), ("u4", 2**31)],
)
def test_an_integer_input_beyond_32_bits_is_an_error_that_names_it(backend, dtype, value):
    m = single("Transpose", np.arange(6, dtype=dtype).reshape(2, 3))
    session = check(m, backend_type=backend)
    m.feed["x0"][1, 1] = value
    with pytest.raises(Exception, match=f"'x0'.* holds {value} at element 4"):
        session.run(None, m.feed)


@pytest.mark.parametrize(("dtype", "large"), [("i8", 2**30), ("u8", 2**30), ("u4", 60_000)])
def test_an_integer_result_that_overflows_in_a_later_run_is_an_error_that_names_it(dtype, large):
    small = np.array([1, 2], dtype)
    session = check(single("Mul", small, small, inputs=2, name="square"))
    big = np.array([1, large], dtype)
    with pytest.raises(Exception, match=r"'square_out0'.*overflowed"):
        session.run(None, {"x0": big, "x1": big})


@pytest.mark.parametrize("limit", [2**31 - 1, -(2**31)])
def test_an_integer_result_that_is_truly_at_the_limit_is_right(limit):
    m = single("Add", np.array([1, limit // 2]), np.array([1, limit - limit // 2]), inputs=2)
    assert_outputs(check(m), m.feed, reference(m))


def test_the_lowest_int32_keeps_its_sign_in_int64():
    check(single("Cast", np.array([-(2**31), 1 - 2**31, 5], "i4"), to=7), verify="off")


@pytest.mark.parametrize("op", ["Gather", "GatherElements"])
def test_an_index_out_of_range_is_an_error_in_a_checked_run(op):
    m = single(op, X, np.full((1, 8), 4), inputs=2)
    with pytest.raises(Exception, match=r"(?i)while running Gather"):
        open_session(m).run(None, m.feed)


def test_a_weight_that_the_session_options_replace():
    m, other = Model(), normal(8, 8, seed=1)
    m.MatMul(m.input(X), w := m.constant(normal(8, 8)))
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(other)
    options.add_initializer(w, value)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    assert_outputs(qnn_ep.session(m.bytes(), options), m.feed, [X @ other])


def test_a_float_bias_keeps_its_value_in_a_channel_of_tiny_weights():
    m, scales = Model(), np.array([1e-2, 1e-9], "f4")
    w = m.DequantizeLinear(np.ones((2, 4, 1, 1), "i1"), scales, np.zeros(2, "i1"), axis=0)
    x = m.qdq(m.input(normal(1, 4, 8, 8)), 1e-4, np.uint16(32768))
    m.qdq(m.Conv(x, w, np.array([0.5, 2], "f4")), 1e-4, np.uint16(32768))
    check(m, optimize=True, verify="off", allow_cpu=True)


def test_an_int64_constant_beyond_32_bits_is_right():
    check_declined(single("Add", np.arange(4), np.array([2**40])), "32 bits")


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)], ids=str)
def test_scalars_and_empty_tensors(backend, shape):
    m = Model()
    m.Add(m.Tanh(m.input(normal(*shape))), 1.0)
    check(m, backend_type=backend)


def test_an_empty_tensor_beside_a_full_one(backend):
    m = Model()
    empty = m.Relu(m.input(normal(0, 8)))
    check(m.output(empty, m.Relu(m.Concat(empty, m.input(X), axis=0))), backend_type=backend)


def test_unused_inputs_and_an_input_that_is_an_output(backend):
    m = Model()
    x, _, passed = m.input(X), m.input(normal(2)), m.input(normal(3))
    check(m.output(x, passed, m.Tanh(x)), backend_type=backend)


def test_one_value_under_several_names(backend):
    m = Model()
    x = m.input(X)
    y = m.Tanh(x)
    check(m.output(y, m.Identity(y), m.Identity(y), m.Identity(x), m.Tanh(x)), backend_type=backend)


def test_a_node_whose_result_is_never_used():
    m = Model()
    x = m.input(X)
    m.Tanh(x)
    check(m.output(m.Unique(x)), allow_cpu=True, keep_small_partitions=1)


def test_an_initializer_that_a_run_may_override():
    m = single("MatMul", X, normal(8, 8), inputs=2)
    proto = m.proto()
    proto.graph.initializer.append(numpy_helper.from_array(np.eye(8, dtype="f4"), "x1"))
    session = open_session(proto.SerializeToString())
    assert_outputs(session, {"x0": X}, [X])
    assert_outputs(session, m.feed, reference(m))


@pytest.mark.parametrize("name", ['a "b" \\ %s %n', "é/名前", "Tanh_0#0.out0", "x" * 3000], ids=len)
def test_any_name(backend, name):
    m = Model()
    m.node("Neg", m.Tanh(m.input(X, name), name="Tanh_0"), name=name, outputs=[name + "_"])
    check(m, backend_type=backend)


def body(nodes, inputs, outputs, own_weights=True):
    def declare(items):
        return [helper.make_tensor_value_info(*item) for item in items]

    weights = [numpy_helper.from_array(normal(8, 8, scale=0.3), "w")] * own_weights
    return helper.make_graph(nodes, outputs[-1][0], declare(inputs), declare(outputs), weights)


def branching(own_weights=True):
    m = Model()
    w = "w" if own_weights else m.input(normal(8, 8, scale=0.3))
    outer = m.MatMul(m.input(X), normal(8, 8))
    branches = {
        f"{key}_branch": body(
            [helper.make_node("MatMul", [outer, w], ["p"]), helper.make_node(op, ["p"], [key])],
            [],
            [(key, TensorProto.FLOAT, X.shape)],
            own_weights,
        )
        for key, op in (("then", "Abs"), ("else", "Relu"))
    }
    return m.output(m.If(m.input(True, "flag"), **branches))


@pytest.mark.parametrize("own_weights", [False, True])
def test_a_model_with_branches_can_be_compiled(tmp_path, own_weights):
    m = branching(own_weights)
    qnn_ep.compile_model(m.save(tmp_path / "m.onnx"), tmp_path / "ctx.onnx")
    session = open_session(tmp_path / "ctx.onnx")
    for flag in (True, False):
        feed = {**m.feed, "flag": np.array(flag)}
        assert_outputs(session, feed, reference(m, feed))


def test_the_branches_of_an_if_run_on_the_backend():
    m = branching()
    session = check(m, allow_cpu=True)
    assert len(provider_of(session).nodes) == 3
    feed = {**m.feed, "flag": np.array(False)}
    assert_outputs(session, feed, reference(m, feed))


@pytest.mark.parametrize("shape", [X.shape, ["rows", 8]], ids=str)
def test_the_body_of_a_loop_runs_on_the_backend(shape):
    m = Model()
    flag = (TensorProto.BOOL, [])
    nodes = [
        helper.make_node("MatMul", ["a", "w"], ["b"]),
        helper.make_node("Identity", ["go"], ["on"]),
    ]
    inputs = [("i", TensorProto.INT64, []), ("go", *flag), ("a", TensorProto.FLOAT, shape)]
    m.Loop(
        3,
        True,
        m.input(X),
        body=body(nodes, inputs, [("on", *flag), ("b", TensorProto.FLOAT, shape)]),
    )
    (node,) = provider_of(session := check(m, allow_cpu=True)).nodes
    assert [member.op for member in node.partition.nodes] == ["MatMul"]
    assert_outputs(session, m.feed, reference(m))


@pytest.mark.parametrize("keep", [None, 100], ids=["missing", "short"])
def test_external_data_that_is_not_all_there(tmp_path, keep):
    m, data = single("MatMul", X, normal(8, 512)), tmp_path / "weights.data"
    onnx.save(m.proto(), tmp_path / "m.onnx", save_as_external_data=True, location=data.name)
    assert_outputs(open_session(tmp_path / "m.onnx"), m.feed, reference(m))
    data.write_bytes(data.read_bytes()[:keep]) if keep else data.unlink()
    with pytest.raises(qnn_ep.InputError, match=r"(?i)external|weights\.data"):
        open_session(tmp_path / "m.onnx")


def at_offset(array, offset):
    memory = np.zeros(array.nbytes + 64, "u1")
    start = offset - memory.ctypes.data % 16 + 16
    view = memory[start : start + array.nbytes].view(array.dtype)
    view[:] = array
    return view


@pytest.mark.parametrize("length", [1, 7, 33, 1025])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "u8", "i2", "i1"])
def test_buffers_at_odd_addresses_and_of_any_length(backend, dtype, length):
    values = (np.arange(length) % 100).astype(dtype)
    m = single("Concat", values, values[:1], axis=0, name="y")
    session = open_session(m, backend_type=backend)
    for offset in (1, 3):
        given, result = at_offset(values, offset), at_offset(np.ones(length + 1, dtype), offset)
        binding = session.io_binding()
        binding.bind_input("x0", "cpu", 0, given.dtype, given.shape, given.ctypes.data)
        binding.bind_output("y_out0", "cpu", 0, result.dtype, result.shape, result.ctypes.data)
        session.run_with_iobinding(binding)
        np.testing.assert_allclose(result, reference(m)[0], rtol=1e-6, atol=1e-6)


def test_run_async():
    m, results, done = single("Tanh", X), [], threading.Event()
    session = qnn_ep.session(m.bytes(), two_threads())
    session.run_async(None, m.feed, lambda outputs, *_: (results.extend(outputs), done.set()), None)
    assert done.wait(60)
    np.testing.assert_allclose(results[0], np.tanh(X), atol=5e-3)


def two_threads():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    return options
