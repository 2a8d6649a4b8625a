"""Recording sessions of our own provider."""

import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import Model, normal, open_session, python, single
from support.dumps import VARIABLE, record_model, small_model

import qnn_ep
from qnn_ep.saver.reader import read_trace
from qnn_ep.saver.replay import replay

pytestmark = pytest.mark.slow

FILES = {"Makefile", "params.bin", "qnn_replay.h", "saver_output.c", "trace.jsonl"}
RUN = """
    import qnn_ep
    from support import open_session
    from support.dumps import small_model
    m = small_model()
"""


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}


def assert_replays(folder, runs):
    outcome = replay(folder)
    assert (outcome.bit_for_bit, outcome.runs) == (True, runs), outcome.summary


def test_the_variable_records_without_computing(tmp_path):
    code = """
    import warnings
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sessions = [open_session(m), open_session(m)]
    assert len(caught) == 1 and "outputs are zeros" in str(caught[0].message), caught
    assert not any(s.run(None, m.feed)[0].any() for s in sessions)
    """
    python(RUN + code, env={VARIABLE: "7"})
    assert names_in("saver_output") == FILES  # Written at exit: the sessions were still open.
    outcome = replay("saver_output", compiled=True, out=tmp_path / "y.npz")
    assert (outcome.ok, outcome.runs, outcome.compared) == (True, 2, 0)
    m = small_model()
    np.testing.assert_array_equal(np.load("y.npz")["y"], open_session(m).run(None, m.feed)[0])


@pytest.mark.parametrize("zero_point", [np.uint8(100), np.uint16(30_000)])
def test_zeros_stay_zeros_where_the_cpu_dequantizes(monkeypatch, zero_point):
    monkeypatch.setenv(VARIABLE, "1")
    m = Model()
    m.qdq(
        m.Conv(
            m.qdq(m.input(normal(1, 3, 6, 6)), 0.03, zero_point),
            m.DequantizeLinear(np.ones((4, 3, 3, 3), "i1"), 0.01),
        ),
        0.05,
        zero_point,
    )
    with pytest.warns(qnn_ep.QnnWarning, match="zeros"):
        session = open_session(m, allow_cpu=True, offload_graph_io_quantization=1, saver_dir="dump")
    assert not session.run(None, m.feed)[0].any()
    assert read_trace("dump").runs[0].outputs[0].tensor.quantization.offset == -int(zero_point)


def test_the_live_variable_keeps_all_sessions_of_a_process_and_replaces_the_last_dump():
    code = """
    import pathlib
    for _ in range(2):
        assert open_session(m).run(None, m.feed)[0].any()
        assert pathlib.Path("saver_output/saver_output.c").exists()
    """
    record_model(small_model(seed=1), "saver_output", runs=5)
    python(RUN + code, env={VARIABLE: "live"})
    assert_replays("saver_output", runs=2)


@pytest.mark.parametrize("value", ["0", "", " -0 "])
def test_zero_is_off(monkeypatch, value):
    monkeypatch.setenv(VARIABLE, value)
    m = small_model()
    assert open_session(m).run(None, m.feed)[0].any()
    assert not names_in(".")


def test_another_value_is_an_error(monkeypatch):
    monkeypatch.setenv(VARIABLE, "yes")
    with pytest.raises(qnn_ep.InputError, match=VARIABLE):
        open_session(small_model())


def test_saver_dir_changes_no_result_and_keeps_the_options(backend):
    options = {"backend_type": backend}
    if backend == "htp":
        options |= {
            "vtcm_mb": "4",
            "qnn_context_priority": "high",
            "htp_graph_finalization_optimization_mode": "1",
        }
    # In a process of its own, since the emulator has one size of VTCM.
    code = f"""
    import os
    plain = open_session(m, **{options}).run(None, m.feed)[0]
    assert (open_session(m, saver_dir="dump", **{options}).run(None, m.feed)[0] == plain).all()
    assert os.path.exists("dump/saver_output.c")
    """
    python(RUN + code)
    assert names_in("dump") == FILES
    trace = read_trace("dump")
    assert trace.sessions[0].items() >= options.items()
    assert (trace.gaps, trace.ended) == ((), True)
    configs = {(c.option, c.value, c.custom) for call in trace.calls for c in call.configs}
    wanted = {(0, 0, (0, 0, 60)), (1, 200, ()), (0, 0, (3, 0, 4)), (0, 0, (1, 0, 3, 0x3F800000))}
    assert configs == (wanted if backend == "htp" else set())
    assert_replays("dump", runs=1)


def test_data_is_stored_once():
    weights = normal(256, 256)
    record_model(single("MatMul", normal(64, 256), weights), "dump", runs=5)
    assert Path("dump/params.bin").stat().st_size <= weights.nbytes + 2 * 64 * 256 * 4 + 256


def test_one_dump_holds_several_backends_partitions_and_shapes(cpu_backend):
    m = Model()
    text = m.Cast(m.Relu(m.input(normal(4), shape=["n"])), to=8)  # Strings stay on the CPU.
    m.Tanh(m.Cast(text, to=1))
    with qnn_ep.record("dump"):
        for backend in ("htp", "cpu"):
            session = open_session(
                m, allow_cpu=True, keep_small_partitions=True, backend_type=backend
            )
            for size in (4, 9):
                session.run(None, {"x0": normal(size)})
    trace = read_trace("dump")
    assert [library.kind for library in trace.libraries] == ["htp", "cpu"]
    assert len(trace.runs) == 8
    assert_replays("dump", runs=len(trace.runs))
    assert replay("dump", compiled=True).bit_for_bit


def test_a_block_records_a_session_that_was_open_before(backend):
    m = small_model()
    session = open_session(m, backend_type=backend)
    before = session.run(None, m.feed)
    for folder, runs in (("first", 2), ("second", 1)):
        with qnn_ep.record(folder):
            for _ in range(runs):
                np.testing.assert_array_equal(session.run(None, m.feed), before)
        np.testing.assert_array_equal(session.run(None, m.feed), before)
        assert_replays(folder, runs)
    assert {"backend_type": backend} in read_trace("second").sessions
    assert replay("second", compiled=True).bit_for_bit


def test_a_block_takes_no_run_from_a_sessions_own_dump():
    m = small_model()
    with qnn_ep.record("outer"):
        session = open_session(m)
        with qnn_ep.record("inner"):
            session.run(None, m.feed)
        session.run(None, m.feed)
        session.run(None, m.feed)
    assert session.run(None, m.feed)[0].any()
    assert_replays("inner", runs=1)
    assert_replays("outer", runs=3)


def test_an_exception_leaves_the_block_with_a_whole_dump():
    m = small_model()

    def fail():
        with qnn_ep.record("dump"):
            open_session(m).run(None, m.feed)
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert names_in("dump") == FILES
    assert_replays("dump", runs=1)


@pytest.mark.parametrize(("limit", "kept"), [({"max_runs": 3}, 3), ({"max_bytes": 200_000}, 2)])
def test_a_limit_ends_the_recording_and_not_the_runs(limit, kept):
    with qnn_ep.record("dump", **limit):
        session = open_session(single("Relu", normal(10_000)))
        for seed in range(8):
            x = normal(10_000, seed=seed)
            np.testing.assert_allclose(session.run(None, {"x0": x})[0], x.clip(0), atol=1e-3)
    assert_replays("dump", kept)
    assert "limit" in read_trace("dump").notes()[0]
    with pytest.raises(qnn_ep.InputError, match="positive"), qnn_ep.record("dump", max_runs=0):
        pass


def test_sessions_in_parallel_share_a_dump(cpu_backend):
    def work(seed):
        m = small_model(seed)
        session = open_session(m)
        return [session.run(None, m.feed)[0] for _ in range(3)]

    with qnn_ep.record("dump"), ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(8)))
    np.testing.assert_array_equal(results, [work(seed) for seed in range(8)])
    assert_replays("dump", runs=24)
    assert replay("dump", backend="cpu").ok


def test_threads_keep_their_own_blocks_and_folders():
    def work(seed):
        m = small_model(seed, name=f"x{seed}")
        if seed % 2:
            return record_model(m, f"dump{seed}", runs=3)
        session = open_session(m, saver_dir=f"dump{seed}")
        return [session.run(None, m.feed) for _ in range(3)]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    gc.collect()
    for seed in range(6):
        fed = [run.inputs[0].tensor.name for run in read_trace(f"dump{seed}").runs]
        assert fed.count(f"x{seed}") == 3
        assert_replays(f"dump{seed}", len(fed))


def test_a_session_that_waits_to_be_collected_is_not_recorded():
    gc.disable()
    try:
        m = small_model()
        cycle = [open_session(m)]
        cycle[0].run(None, m.feed)
        cycle.append(cycle)
        del cycle
        record_model(single("Relu", normal(4)), "dump")
    finally:
        gc.enable()
    assert Path("dump/params.bin").stat().st_size == 2 * normal(4).nbytes  # Input and output.


@pytest.mark.slow
def test_many_recordings_one_after_another():
    m = single("Relu", normal(4))
    for index in range(140):  # More than can be open at once.
        open_session(m, saver_dir="dump").run(None, {"x0": normal(4, seed=index)})
    assert names_in("dump") == FILES
    assert_replays("dump", runs=1)


def test_a_second_process_does_not_touch_a_dump_in_progress():
    m = small_model()
    with qnn_ep.record("dump"):
        session = open_session(m)
        python(RUN + "    open_session(m, saver_dir='dump').run(None, m.feed)")
        session.run(None, m.feed)
        session.run(None, m.feed)
    (other,) = Path("dump").glob("process-*")
    assert_replays("dump", runs=2)
    assert_replays(other, runs=1)


def test_replacing_a_dump_keeps_other_files(dump):
    own = {"Makefile": "all:\n", "notes.txt": "mine", "main.c": "int main;"}
    for name, text in own.items():
        (dump / name).write_text(text)
    (dump / "saver_output").write_text("built from the old dump")
    record_model(small_model(), dump)
    assert {name: (dump / name).read_text() for name in own} == own
    assert names_in(dump) == FILES | set(own) | {"saver_output.mk"}


@pytest.mark.parametrize("name", ["params.bin", "trace.jsonl"])
def test_a_foreign_file_with_one_of_our_names_is_not_overwritten(name):
    Path(name).write_text("precious")
    with (
        pytest.raises(qnn_ep.InputError, match=f"{name} is not part of a dump"),
        qnn_ep.record("."),
    ):
        pass
    assert (names_in("."), Path(name).read_text()) == ({name}, "precious")


def test_an_unwritable_folder_is_an_error_at_once():
    Path("file").touch()
    with pytest.raises(qnn_ep.InputError, match=r"cannot record to .*Not a directory"):
        open_session(small_model(), saver_dir="file/dump")


def test_a_full_disk_is_reported_and_the_dump_never_passes(cli, way):
    python("""
        import resource
        import pytest, qnn_ep
        from support import normal, open_session, single
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, -1))
        with pytest.raises(qnn_ep.InputError, match="incomplete.*params"), qnn_ep.record("dump"):
            session = open_session(single("Relu", normal(10_000)))
            for seed in range(8):
                assert session.run(None, {"x0": normal(10_000, seed=seed)})[0].any()
    """)
    assert "saver_output.c" not in names_in("dump")
    done = cli("replay", "dump", *way)
    assert done.status == 1
    assert "the dump is incomplete" in done.out


def test_a_killed_process_leaves_a_dump_that_replays(cli):
    code = """
import qnn_ep
from support import normal, open_session, single
m = single("MatMul", normal(256, 256), normal(256, 256))
session = open_session(m, saver_dir="dump")
print("ready", flush=True)
while True:
    session.run(None, m.feed)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE
    ) as child:
        try:
            assert b"ready\n" in child.stdout
            while True:  # Until it is stopped within a run, after the first.
                child.send_signal(signal.SIGSTOP)
                assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
                trace = read_trace("dump")
                if trace.in_flight and len(trace.runs) > 1:
                    break
                child.send_signal(signal.SIGCONT)
                time.sleep(0.02)
        finally:
            child.kill()
    assert "saver_output.c" not in names_in("dump")
    for arguments in (["replay"], ["replay", "--c"], ["render"]):
        done = cli(*arguments, "dump")
        assert done.status == 0
        assert (
            f"in flight when the recording ended: call {len(trace.calls)}, graphExecute" in done.out
        )


def test_a_forked_child_leaves_the_dump_alone():
    code = """
    import os, sys
    session = open_session(m, saver_dir="dump")
    session.run(None, m.feed)
    if os.fork() == 0:
        sys.exit()
    os.wait()
    assert not os.path.exists("dump/saver_output.c")
    session.run(None, m.feed)
    """
    python(RUN + code)
    assert_replays("dump", runs=2)
