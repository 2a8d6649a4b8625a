import os
import re
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from support.dumps import VARIABLE

from qnn_ep.saver.replay import replay

pytestmark = pytest.mark.slow

SUITE = """
import pytest
from support import check, normal, single

@pytest.mark.parametrize("name", ["a/b", "a:b"])
def test_right(name):
    check(single("Relu", normal(2, 3)))

def test_wrong():
    check(single("Relu", normal(2, 3)), expected=[normal(2, 3)])

def test_without_qnn():
    assert False
"""


def run_pytest(*arguments, variable=""):
    Path("test_suite.py").write_text(SUITE)
    is_installed = any(e.module.startswith("qnn_ep") for e in entry_points(group="pytest11"))
    plugin = [] if is_installed else ["-p", "qnn_ep.saver.pytest_plugin"]
    environment = {**os.environ, VARIABLE: variable, "PYTHONPATH": os.pathsep.join(sys.path)}
    words = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", *plugin, *arguments]
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=300)


def printed_dumps(done):
    return re.findall(r"qnn-ep replay (\S+)", done.stdout)


def test_the_plugin_is_inert_unless_asked_for():
    Path("conftest.py").write_text("""
import sys
assert not {"numpy", "onnxruntime", "qnn_ep.saver.recording"} & sys.modules.keys()
""")
    done = run_pytest("-k", "right")
    assert done.returncode == 0, done.stdout + done.stderr
    assert not Path("saver_output").exists()


def test_one_test_dumps_to_the_folder_itself_and_the_replay_gives_the_verdict():
    done = run_pytest("-k", "wrong", variable="1")
    assert (done.returncode, printed_dumps(done)) == (0, ["saver_output"])
    for compiled in (False, True):
        assert re.search(
            "output .* differs .* expected", replay("saver_output", compiled=compiled).summary
        )


@pytest.mark.parametrize(("variable", "workers"), [("1", "2"), ("live", "0")])
def test_several_tests_get_a_folder_each(variable, workers):
    done = run_pytest("-k", "right or without", "-n", workers, variable=variable)
    folders = printed_dumps(done)
    assert sorted(folders) == sorted(map(str, Path("saver_output").iterdir()))
    assert [(o.ok, o.compared) for o in map(replay, folders)] == [(True, 1)] * 2


@pytest.mark.parametrize("workers", ["0", "2"])
def test_only_the_dumps_of_failed_tests_are_kept(workers):
    done = run_pytest("--qnn-saver-on-failure", "-n", workers)
    assert "2 failed, 2 passed" in done.stdout
    kept = {folder.name.partition("-")[0]: folder for folder in Path("saver_output").iterdir()}
    assert sorted(printed_dumps(done)) == sorted(map(str, kept.values()))
    assert not any(name.startswith("test_right") for name in kept)
    assert replay(kept["test_wrong"]).bit_for_bit
