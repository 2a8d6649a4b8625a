"""The backend crashes, hangs or fails, through a library that forwards all its other calls."""

import errno
import json
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from support import Model, check, command, normal, open_session, python

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.backend import worker
from qnn_ep.backend.discovery import find_backend
from qnn_ep.saver.replay import replay

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parents[1]
APART = {"cpu_nodes": "Neg", "allow_cpu": True, "keep_small_partitions": True}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("injector")
    defines = f'-DREAL="{find_backend("htp")}"', f'-DPLAN="{folder / "plan"}"'
    source, include = TESTS / "support" / "injector.c", f"-I{TESTS.parent / 'native'}"
    path = folder / "injector.so"
    subprocess.run(["cc", "-shared", "-fPIC", include, *defines, source, "-o", path], check=True)
    return path


@pytest.fixture
def plan(library):
    path = library.with_name("plan")
    yield path
    for file in (path, path.with_suffix(".pid")):
        file.unlink(missing_ok=True)


def model(shape=None):
    m = Model()
    x = m.MatMul(m.input(normal(4, 32), shape=shape), normal(32, 32, scale=0.2))
    bad = m.Sin(x, name="bad")
    return m.output(m.MatMul(bad, normal(32, 8)), bad)


def cpu_nodes(session):
    return [refusal.node.name for refusal in provider_of(session).refusals()]


@pytest.mark.parametrize("shape", [None, ["rows", 32]], ids=["static", "dynamic"])
@pytest.mark.parametrize(("how", "said"), [("segv", "SIGSEGV"), ("abort", "SIGABRT")])
def test_a_crash_in_finalize_names_its_node(library, plan, how, said, shape):
    plan.write_text(f"finalize {how} Sin")
    with pytest.warns(qnn_ep.QnnWarning, match=rf"'bad'.*the backend crashed \({said}"):
        session = check(model(shape), backend_path=library, allow_cpu=True)
    assert "bad" in cpu_nodes(session)


@pytest.mark.parametrize("how", ["segv", "1003000"])
def test_a_failure_of_the_first_run_is_repaired(library, plan, how):
    plan.write_text(f"execute {how} bad")
    with pytest.warns(qnn_ep.QnnWarning, match="failed its check: .*Sin 'bad' on the CPU"):
        session = check(model(), backend_path=library, allow_cpu=True)
    assert cpu_nodes(session) == ["bad"]


def test_with_the_check_off_a_crash_is_an_error(library, plan):
    plan.write_text("execute segv bad")
    with pytest.raises(Fail, match=r"the backend crashed \(SIGSEGV.*verify=auto"):
        check(model(), backend_path=library, verify="off")


@pytest.mark.slow
def test_a_hang_names_its_node_and_is_not_cached(library, plan, tmp_path):
    plan.write_text("finalize hang Sin")
    options = {"backend_timeout_seconds": 3, "cache_dir": tmp_path, "rewrites": "-all"}
    with pytest.warns(qnn_ep.QnnWarning, match="'bad'.*did not answer in 3 s"):
        check(model(), backend_path=library, allow_cpu=True, **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("worker", [True, False])
@pytest.mark.parametrize("call", ["finalize -1007 Sin", "execute -1007 bad"])
def test_a_restart_of_the_npu_is_retried(library, plan, call, worker):
    plan.write_text(call)
    session = check(model(), backend_path=library, worker_process=worker)
    assert not plan.exists()
    assert provider_of(session).repairs() == []


@pytest.mark.parametrize(("how", "said"), [("1007", "COMMUNICATION"), ("kill", "out of memory")])
def test_a_failure_that_is_not_the_graphs_is_raised_and_not_cached(
    library, plan, tmp_path, how, said
):
    options = {"backend_path": library, "cache_dir": tmp_path, "allow_cpu": True}
    plan.write_text(f"finalize {how} Sin")
    with pytest.raises(qnn_ep.BackendError, match=said):
        open_session(model(), **options)
    plan.write_text(f"execute {how} bad")
    with pytest.raises(Fail, match=said):
        check(model(), **options)
    plan.unlink()
    assert cpu_nodes(check(model(), **options)) == []


@pytest.mark.parametrize("call", ["finalize segv Sin", "execute segv bad"])
@pytest.mark.parametrize("name", ["run", "explain", "compare", "report"])
@pytest.mark.slow
def test_the_commands_outlive_the_backend(library, plan, tmp_path, name, call):
    plan.write_text(call)
    extra = {"run": ("--record", tmp_path / "dump"), "report": ("--out", tmp_path / "r.html")}
    path, option = model().save(tmp_path / "m.onnx"), f"backend_path={library}"
    done = command(name, path, "--option", option, "--json", *extra.get(name, ()))
    assert done.returncode in (0, 1), done.stderr
    assert "crashed" in json.dumps(json.loads(done.stdout)) + done.stderr


def start_hanging(library, plan, tmp_path, call, opening, m=None):
    """A process that is waiting for its worker, and that worker."""
    plan.write_text(call)
    code = f"""if True:
        import numpy as np, onnxruntime as ort, qnn_ep, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        path, options = sys.argv[1], dict(backend_path=sys.argv[2])
        qnn_ep.register()
        try:
            {opening}.run(None, dict(x0=np.ones((4, 32), "f4")))
        except KeyboardInterrupt:
            sys.exit(42)
    """
    line = [sys.executable, "-c", code, (m or model()).save(tmp_path / "m.onnx"), library]
    process, pid = subprocess.Popen(line), plan.with_suffix(".pid")
    while not (pid.exists() and pid.read_text().endswith("\n")):
        assert process.poll() is None
        time.sleep(0.05)
    return process, psutil.Process(int(pid.read_text()))


def assert_ends(worker):
    for _ in range(400):
        try:
            if worker.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    worker.kill()
    pytest.fail("the worker is an orphan")


OURS = "qnn_ep.session(path, **options)"
PLAIN = "ort.InferenceSession(path, providers=[(qnn_ep.get_ep_name(), options)])"


@pytest.mark.parametrize("opening", [OURS, PLAIN], ids=["ours", "plain"])
@pytest.mark.parametrize("call", ["finalize hang Sin", "execute hang bad"])
def test_ctrl_c_ends_the_worker_and_is_a_keyboard_interrupt(library, plan, tmp_path, call, opening):
    process, worker = start_hanging(library, plan, tmp_path, call, opening)
    process.send_signal(signal.SIGINT)
    try:
        assert process.wait(20) == 42
    finally:
        process.kill()
    assert_ends(worker)


def test_a_killed_process_leaves_no_orphan(library, plan, tmp_path):
    process, worker = start_hanging(library, plan, tmp_path, "finalize hang Sin", OURS)
    process.kill()
    process.wait()
    assert_ends(worker)


def test_it_works_from_a_daemonic_process_and_without_a_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, psutil\n"
        "from support import check, normal, single\n"
        "multiprocessing.current_process().daemon = True\n"
        "check(single('Relu', normal(4)))\n"
        "print(len(psutil.Process().children()), 'child')\n"
    )
    printed = python("import runpy; runpy.run_path('script.py', run_name='__main__')", cwd=tmp_path)
    assert printed.count("1 child") == 1


def test_the_switch_keeps_everything_in_this_process(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr("qnn_ep.backend.worker._idle", [])
    session = check(model(), worker_process=False)
    assert [p.check for p in provider_of(session).state().partitions] == ["passed"]
    with pytest.raises(qnn_ep.BackendError, match=r"cannot start a worker.*worker_process=0"):
        open_session(model())


def in_three_partitions():
    m = Model()
    x = m.input(normal(4, 32))
    for op, name in (("Tanh", "first"), ("Sin", "bad"), ("Tanh", "last")):
        x = m.Neg(m.node(op, m.MatMul(x, normal(32, 32, scale=0.2)), name=name))
    return m


def test_partitions_are_finalized_side_by_side(monkeypatch):
    worker.stop_idle_workers()
    steps, send, result = [], worker._Worker.send, worker.WorkerCall.result
    monkeypatch.setattr(worker._Worker, "send", lambda *a: steps.append("send") or send(*a))
    monkeypatch.setattr(worker.WorkerCall, "result", lambda *a: steps.append("wait") or result(*a))
    monkeypatch.setattr(worker, "_turns", threading.Semaphore(2))
    monkeypatch.setattr("qnn_ep.compiler.partition.grouping._IN_PARALLEL", 2)
    check(in_three_partitions(), **APART)
    assert steps[:6] == ["send", "send", "wait", "send", "wait", "wait"]


def test_a_crash_in_one_partition_leaves_the_others(library, plan):
    plan.write_text("finalize segv Sin")
    with pytest.warns(qnn_ep.QnnWarning, match="'bad'.*the backend crashed"):
        session = check(in_three_partitions(), backend_path=library, **APART)
    assert "bad" in cpu_nodes(session)
    assert not {"first", "last"} & set(cpu_nodes(session))


def test_a_call_that_is_never_collected_gives_its_turn_back(monkeypatch):
    """Its owner may be waiting for a lock, or for a turn for an earlier partition."""
    monkeypatch.setattr(worker, "_turns", threading.Semaphore(1))
    session = open_session(model())
    backend = provider_of(session).connection.backend
    call = worker.WorkerCall("finalize", (backend._setup, "empty", []), list, 60)
    call.start_early()
    try:
        assert worker._turns.acquire(timeout=120)
    finally:
        call.cancel()


def test_threads_open_sessions_and_compile_shapes_with_fewer_turns_than_threads():
    python("""
        import faulthandler, threading
        from concurrent.futures import ThreadPoolExecutor
        from qnn_ep.backend import worker
        from qnn_ep.compiler.partition import grouping
        from support import Model, check, normal, open_session

        faulthandler.dump_traceback_later(240, exit=True)
        worker._turns, grouping._IN_PARALLEL = threading.Semaphore(1), 3
        pieces, dynamic = Model(), Model()
        x = pieces.input(normal(1, 8))
        for _ in range(4):
            x = pieces.Neg(pieces.Tanh(x))
        dynamic.Tanh(dynamic.input(normal(1, 8), shape=["rows", 8]))
        shared = open_session(dynamic, shape_buckets="off")

        def work(rows):
            check(pieces, cpu_nodes="Neg", allow_cpu=True, keep_small_partitions=True)
            return len(shared.run(None, {"x0": normal(rows, 8)})[0])

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, range(1, 9))) == list(range(1, 9))
    """)


def test_ctrl_c_ends_a_worker_that_was_started_early(library, plan, tmp_path):
    apart = "qnn_ep.session(path, cpu_nodes='Neg', keep_small_partitions=1"
    process, worker = start_hanging(
        library, plan, tmp_path, "finalize hang Sin", f"{apart}, **options)", in_three_partitions()
    )
    process.send_signal(signal.SIGINT)
    try:
        assert process.wait(20) == 42
    finally:
        process.kill()
    assert_ends(worker)


def test_a_worker_that_has_left_is_replaced_whatever_its_pipe_raises(monkeypatch):
    def dump_as_on_windows(message, pipe, protocol, dump=pickle.dump):
        try:
            dump(message, pipe, protocol)
            pipe.flush()
        except BrokenPipeError:
            failures.append(message)
            raise OSError(errno.EINVAL, "Invalid argument") from None

    failures = []
    worker.stop_idle_workers()
    check(model())
    (idle,) = worker._idle
    while idle._replies.empty():  # Until it has said that it is ready.
        time.sleep(0.01)
    idle._process.kill()
    idle._process.wait()
    monkeypatch.setattr(pickle, "dump", dump_as_on_windows)
    assert cpu_nodes(check(model())) == []
    assert len(failures) == 1


@pytest.fixture
def app(tmp_path, monkeypatch):
    """Stands in for an application that holds Python, and notes if it is started."""
    path = tmp_path / "app"
    path.write_text('#!/bin/sh\ntouch "$0.started"\n')
    path.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(path))
    worker.stop_idle_workers()
    yield
    assert not path.with_suffix(".started").exists()


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("base_exec_prefix", "/none")])
def test_an_app_without_a_python_compiles_in_its_own_process(
    app, monkeypatch, tmp_path, name, value
):
    monkeypatch.setattr(sys, name, value, raising=False)
    with pytest.warns(qnn_ep.QnnWarning, match="has no Python to start"):
        check(model(), saver_dir=tmp_path / "dump")
    assert not worker._idle
    with pytest.raises(qnn_ep.InputError, match="has no Python"):
        replay(tmp_path / "dump")


def test_an_embedded_interpreter_starts_the_python_that_it_comes_from(app):
    check(model())
    assert len(worker._idle) == 1
