"""Every steady run is native, whatever its runner's steps are."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import onnxruntime as ort
import pytest
from support import (
    Model,
    assert_outputs,
    check,
    command,
    normal,
    open_session,
    python_calls_during,
    reference,
)

import qnn_ep
from qnn_ep.api import provider_of


def layers(rows="rows"):
    m = Model()
    x = m.input(normal(4, 64), "x", [rows, 64])
    # The weights of the middle layer are too large to be part of a CPU piece's model.
    x = m.Relu(m.Gemm(m.MatMul(x, normal(64, 64, scale=0.1)), normal(64, 64, seed=1, scale=0.1)))
    m.Softmax(m.MatMul(x, normal(64, 8, scale=0.3)), axis=0)
    return m


def run(session, m, *sizes):
    for rows in sizes:
        feed = {"x": normal(rows, 64)}
        assert_outputs(session, feed, reference(m, feed))


def assert_native(session, m, rows):
    feed = {"x": normal(rows, 64, seed=rows)}
    assert python_calls_during(lambda: session.run(None, feed)) == []
    assert_outputs(session, feed, reference(m, feed))


def state(session):
    return provider_of(session).state()


@pytest.fixture
def wrong_gemm(user_builder):
    user_builder("Gemm")(lambda b, x, w, **_: b.onnx.Abs(b.onnx.MatMul(x, w)))


def test_a_new_size_in_a_bucket_runs_without_python():
    m = layers()
    session = open_session(m)
    run(session, m, 1, 2, 13)
    for rows in (14, 16, 13):
        assert_native(session, m, rows)


@pytest.mark.parametrize(("rows", "sizes"), [(4, [4]), ("rows", [4]), ("rows", [1, 2, 13, 14])])
def test_a_partition_in_pieces_runs_without_python(wrong_gemm, rows, sizes):
    m = layers(rows)
    session = open_session(m, allow_cpu=True)
    with pytest.warns(qnn_ep.QnnWarning, match="Gemm .* on the CPU"):
        run(session, m, *sizes)
    assert len(state(session).partitions) == 2
    assert_native(session, m, sizes[-1])


def test_a_shape_that_falls_back_runs_without_python(user_builder):
    @user_builder("Relu")
    def relu(b, x):
        qnn_ep.require(x.shape[0] != 7, "seven is refused")
        return b.emit(qnn_ep.Op.Relu, x)

    m = layers()
    session = open_session(m, allow_cpu=True)
    with pytest.warns(qnn_ep.QnnWarning, match="seven is refused"):
        run(session, m, 7)
    assert_native(session, m, 7)


def test_runs_go_on_while_another_bucket_is_compiled(user_builder):
    compiling, release = Event(), Event()

    @user_builder("Relu")
    def relu(b, x):
        if x.shape[0] == 48:
            compiling.set()
            assert release.wait(60)
        return b.emit(qnn_ep.Op.Relu, x)

    m = layers()
    session = open_session(m)
    run(session, m, 1, 2, 13)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(run, session, m, 40)
        assert compiling.wait(60)
        run(session, m, 2, 14)
        assert not held.done()
        release.set()
        held.result()


def test_a_runner_is_replaced_while_threads_run_it(wrong_gemm):
    m = layers()
    session = open_session(m, allow_cpu=True, shape_buckets="rows=16", max_shape_variants=2)
    with pytest.warns(qnn_ep.QnnWarning) as caught, ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda i: run(session, m, 2 + i % 15), range(90)))
    assert (len(caught), len(state(session).repairs)) == (1, 1)


def test_a_shape_that_was_compiled_ahead_stays():
    m = layers()
    session = open_session(m, precompile_shapes="rows=7", max_shape_variants=2)
    run(session, m, 3, 5, 8, 20)
    count = state(session).compilations
    run(session, m, 7)
    (node,) = provider_of(session).nodes
    assert (state(session).compilations, len(node.runners)) == (count, 2)
    assert node.runners[0].padding is None


def test_compilations_are_counted_but_not_loads(tmp_path):
    m, counts = layers(), []
    for _ in range(2):
        session = open_session(m, cache_dir=tmp_path, max_shape_variants=1, shape_buckets="off")
        for rows in (3, 3, 5):
            run(session, m, rows)
            counts.append(state(session).compilations)
    assert counts == [1, 1, 2, 0, 0, 0]
    assert state(check(layers(4))).compilations == 1


@pytest.mark.parametrize("is_late", [False, True], ids=["from the start", "late"])
def test_padded_and_repaired_runs_are_recorded_and_replayed(wrong_gemm, tmp_path, is_late):
    m, dump = layers(), tmp_path / "dump"

    def opened():
        session = open_session(m, allow_cpu=True)
        with pytest.warns(qnn_ep.QnnWarning, match="Gemm .* on the CPU"):
            run(session, m, 3, 2, 13)
        return session

    session = opened() if is_late else None
    with qnn_ep.record(dump):
        session = session or opened()
        run(session, m, 14, 15)
    assert_native(session, m, 16)
    runs = 2 if is_late else 5
    assert (dump / "trace.jsonl").read_text().count('"graphExecute"') == 2 * runs
    assert command("replay", dump).returncode == 0


def test_an_output_may_be_bound_to_an_input_that_a_later_piece_reads(user_builder):
    user_builder("Add")(lambda b, x, y: b.onnx.Sub(x, y))
    m = Model()
    state_in = m.input(normal(4, 64), "state")
    state_out = m.MatMul(state_in, normal(64, 64, scale=0.1))
    m.output(state_out, m.Add(state_out, state_in))
    with pytest.warns(qnn_ep.QnnWarning, match="Add .* on the CPU"):
        session = check(m, allow_cpu=True)
    buffer, binding = m.feed["state"].copy(), session.io_binding()
    binding.bind_ortvalue_input("state", value := ort.OrtValue.ortvalue_from_numpy(buffer))
    binding.bind_ortvalue_output(state_out, value)
    binding.bind_output(session.get_outputs()[1].name)
    session.run_with_iobinding(binding)
    for got, want in zip(binding.copy_outputs_to_cpu(), reference(m), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-2)
