"""Weights end up neither in files that others can read, nor in folders that a signal leaves."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from support import Model, normal, python

import qnn_ep

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a private `m.onnx` and its `samples`."""
    monkeypatch.chdir(tmp_path)
    m = Model()
    m.Relu(m.Conv(m.input(normal(1, 32, 8, 8), "x"), normal(32, 32, 3, 3, scale=0.1)), name="relu")
    m.save(tmp_path / "m.onnx").chmod(0o600)
    (tmp_path / "samples").mkdir()
    for seed in range(3):
        np.savez(f"samples/{seed}.npz", x=normal(1, 32, 8, 8, seed=seed))
    umask = os.umask(0o022)
    yield tmp_path
    os.umask(umask)


def modes(files):
    return {os.stat(file).st_mode & 0o777 for file in files}  # noqa: PTH116


def test_what_is_made_from_a_private_model_is_private(folder, break_relu):
    assert modes(qnn_ep.compile_model("m.onnx", "c.onnx").files) == {0o600}
    # This chip has no half precision, so the result is quantized whatever float costs.
    assert modes(qnn_ep.quantize("m.onnx", "samples", "q.onnx", soc_model="SA8540").files) == {
        0o600
    }
    break_relu("relu")
    cut_out = [x for x in qnn_ep.compare("m.onnx", out="case").files if "culprit" in x]
    assert (len(cut_out), modes(cut_out)) == (2, {0o600})


def test_a_file_that_is_replaced_keeps_its_mode(folder):
    (folder / "m.onnx").chmod(0o644)
    files = qnn_ep.compile_model("m.onnx", "c.onnx").files
    assert modes(files) == {0o644}
    for file in files:
        file.chmod(0o640)
    assert modes(qnn_ep.compile_model("m.onnx", "c.onnx").files) == {0o640}


COMMAND = "-m", "qnn_ep.cli"
QUANTIZE = "import qnn_ep; qnn_ep.quantize('m.onnx', 'samples', 'out/q.onnx')"


@pytest.mark.parametrize(
    ("arguments", "awaited", "number"),
    [
        ([*COMMAND, "compile", "m.onnx", "--out", "out/c.onnx"], "out/.*/*", signal.SIGTERM),
        (
            [*COMMAND, "compile", "m.onnx", "--out=out/", "--soc", "57,69"],
            "out/.*/*",
            signal.SIGHUP,
        ),
        (["-c", QUANTIZE], "tmp/*/*/*.data", signal.SIGTERM),
    ],
    ids=["compile", "child", "quantize"],
)
def test_a_signal_leaves_no_temporary_files(folder, arguments, awaited, number):
    (folder / "tmp").mkdir()
    process = psutil.Popen(
        [sys.executable, *arguments],
        env=os.environ | {"TMPDIR": str(folder / "tmp")},
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # `nohup` ignores SIGHUP.
    )
    while not any(folder.glob(awaited)):
        assert process.poll() is None
        time.sleep(0.005)
    children = process.children()
    process.send_signal(number)
    assert process.wait(60) == -number
    assert [*folder.glob("out/*"), *folder.glob("tmp/qnn_ep*")] == []
    if "57,69" in arguments:
        assert [child.is_running() for child in children] == [False]


def test_the_applications_handler_stays_and_the_default_comes_back():
    python("""
        import signal
        from qnn_ep._util.scratch import scratch_folder
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        seen = []
        signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
        with scratch_folder() as folder:
            signal.raise_signal(signal.SIGTERM)
            assert seen and folder.exists()
        assert not folder.exists() and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    """)
