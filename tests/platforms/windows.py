"""What differs on Windows: paths, files that are open, processes and exit. `.ci/windows` runs it.

Every path here has letters outside ASCII, and outside any one code page.
"""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qnn_ep
from qnn_ep.api import provider_of
from qnn_ep.backend import worker
from qnn_ep.cli.demo import build_model
from qnn_ep.ir.source.cpu import cpu_session

FEED = {"image": np.random.default_rng(0).standard_normal((1, 3, 32, 32)).astype("f4")}


@pytest.fixture
def model(tmp_path):
    assert sys.platform == "win32"
    path = tmp_path / "Zoë 模型" / "model.onnx"
    path.parent.mkdir()
    path.write_bytes(build_model())
    return path


def assert_right(session):
    (expected,) = cpu_session(build_model()).run(None, FEED)
    np.testing.assert_allclose(session.run(None, FEED)[0], expected, atol=2e-3)
    assert not provider_of(session).refusals()


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], input=b"", capture_output=True, timeout=200)
    said = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 0, said
    return said


def test_a_session_is_compiled_and_checked_in_the_worker(model, monkeypatch):
    jobs, start = [], worker.WorkerCall.__init__
    monkeypatch.setattr(
        worker.WorkerCall,
        "__init__",
        lambda job, kind, *rest: jobs.append(kind) or start(job, kind, *rest),
    )
    session = qnn_ep.session(model)
    assert_right(session)
    assert jobs == ["finalize", "run"]
    assert [each.check for each in provider_of(session).state().partitions] == ["passed"]


def test_the_cache_is_used_and_a_damaged_entry_is_replaced(model):
    cache = model.with_name("caché")

    def entries_after_a_run():
        assert_right(qnn_ep.session(model, cache_dir=cache))
        gc.collect()
        return {file: file.read_bytes() for file in cache.rglob("*") if file.is_file()}

    first = entries_after_a_run()
    assert entries_after_a_run() == first
    largest = max(first, key=lambda file: len(first[file]))
    damaged = first[largest][:-1000]
    largest.write_bytes(damaged)
    assert len(entries_after_a_run()[largest]) > len(damaged)


def test_a_compiled_model_runs(model):
    compiled = qnn_ep.compile_model(model, model.with_name("compilé.onnx"), soc_model="X Elite")
    assert compiled.checked_on == "seeded inputs"
    assert_right(qnn_ep.session(compiled.files[0]))


def test_a_recording_replays(model):
    dump = model.with_name("dümp")
    with qnn_ep.record(dump):
        assert_right(qnn_ep.session(model))
    assert '"ok": true' in python("-m", "qnn_ep.cli", "replay", dump, "--json")
    # `.ci/windows` builds this one's C program, which ends with the context still open.
    with qnn_ep.record(os.environ["DUMP"]):
        session = qnn_ep.session(model)
        assert_right(session)


@pytest.mark.parametrize("in_worker", ["1", "0"])
def test_exit_with_an_open_session(model, in_worker):
    code = """if True:
        import sys, numpy, qnn_ep
        session = qnn_ep.session(sys.argv[1], worker_process=sys.argv[2])
        print(session.run(None, {"image": numpy.ones((1, 3, 32, 32), "f4")})[0].shape)
    """
    assert "(1, 10)" in python("-c", code, model, in_worker)


def test_doctor():
    assert "All is well" in python("-m", "qnn_ep.cli", "doctor")


def test_shared_memory_is_found_beside_the_driver():
    """`.ci/windows` has built a library that has only the names."""
    import shutil
    import winreg

    code = "from qnn_ep import _native; print(_native.has_shared_memory())"
    assert "False" in python("-c", code)
    folder = Path(os.environ["SYSTEMROOT"], "System32", "DriverStore", "npu")
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy("rpc.dll", folder / "libcdsprpc.dll")
    service = winreg.HKEY_LOCAL_MACHINE, r"SYSTEM\CurrentControlSet\Services\qcnspmcdm"
    with winreg.CreateKey(*service) as key:
        driver = r"\SystemRoot\System32\DriverStore\npu\qcnspmcdm.sys"
        winreg.SetValueEx(key, "ImagePath", 0, winreg.REG_EXPAND_SZ, driver)
    try:
        assert "True" in python("-c", code)
    finally:
        winreg.DeleteKey(*service)
