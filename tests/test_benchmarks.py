"""The tools that back the manual's figures can fail."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.model import Model, normal

pytestmark = pytest.mark.slow

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
FAULTY_GRAPH = 1076  # Of seed 1. It has a fault that `reshaped_line` works around.
OVERFLOWING_GRAPH = 29  # Of seed 0. It squares its input.


def run(script, *arguments):
    line = [sys.executable, BENCHMARKS / script, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=600, check=False)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_an_operator_case_that_is_lost_is_a_regression():
    options = "--only", "htp", "--jobs", 1, "-k", "sigmoid_example"
    lost = run("operators.py", *options, "--option", "cpu_nodes=Sigmoid")
    assert lost.returncode == 1, lost.stderr
    assert "sigmoid_example on htp: declined, from computed" in lost.stdout


def test_the_fuzzer_finds_and_shrinks_a_fault_that_the_check_would_repair(tmp_path):
    options = "--seed", 1, "--first", FAULTY_GRAPH, "--graphs", 1, "--jobs", 1, "--out", tmp_path
    options += "--option", "disable_quirks=all"
    assert "1 repaired" in run("fuzz.py", *options, "--option", "verify=always").stdout
    found = run("fuzz.py", *options, "--option", "verify=off")
    assert (found.returncode, "1 wrong" in found.stdout) == (1, True), found.stdout + found.stderr
    (case,) = tmp_path.glob("*/model.onnx")
    assert len(onnx.load(case).graph.node) <= 3


def test_the_fuzzer_finds_an_overflow_after_the_first_run():
    options = "--first", OVERFLOWING_GRAPH, "--graphs", 1, "--jobs", 1, "--shrink", 0, "--option"
    assert "wrong: run " in run("fuzz.py", *options, "verify=first").stdout
    assert run("fuzz.py", *options, "verify=always").returncode == 0


def test_the_fuzzer_warms_up_and_then_goes_up_and_down(load):
    cases = [load("fuzz_runs").make_case(0, number) for number in range(40)]
    for case in cases:
        assert not case.feeds[0]["x"].any()
        assert case.network.format != "float" or np.diff(case.magnitudes).min() < 0
    magnitudes = [each for case in cases for each in case.magnitudes[1:]]
    assert (min(magnitudes), max(magnitudes)) == pytest.approx((1e-4, 1e4))
    assert {case.feeds[0]["x"].dtype.kind for case in cases} == {"f", "i"}


def test_the_judge_excuses_only_what_float32_cannot_compute(load):
    wrongness, want = load("fuzz_judge").wrongness, 1e-4 * normal(100)
    off, endless = 2 * want, np.full(100, np.inf)
    assert "an error of" in wrongness([off, want, want, want, off], 1e-7)
    assert wrongness([off, want, want, off, off], 1e-7) is None
    assert wrongness([endless, want, want, want, want], 1e-7) == "not finite"
    assert wrongness([want, endless, endless, endless, endless], 1e-7) is None


def test_an_application_fails_on_its_result_and_on_its_placement(load, monkeypatch, tmp_path):
    applications, m = load("applications"), Model()
    m.Sqrt(m.MatMul(m.Abs(m.input(normal(8, 64))), np.full((64, 64), 2, "f4")))
    path = m.save(tmp_path / "m.onnx")

    def loudness(_):
        session = applications.ort.InferenceSession(path)
        for peak in (1, 10_000):
            yield session.run(None, {"x0": peak * m.feed["x0"]})[0] / peak**0.5

    def verdict(**options):
        with monkeypatch.context() as patch:  # It undoes what `compare` replaces.
            patch.setattr(applications.ort, "InferenceSession", applications.ort.InferenceSession)
            return applications.compare(applications.Job("m", tmp_path, options)).verdict

    Application = load("apps.catalog").Application
    monkeypatch.setitem(applications.APPLICATIONS, "m", Application(loudness, "", 0.9))
    assert verdict(verify="off") == "DIFFERENT"
    assert verdict(cpu_nodes="Abs,MatMul,Sqrt") == "ON THE CPU"


def test_decoding_counts_the_graphs_and_compares_the_tokens(tmp_path):
    m = Model()
    m.input(np.zeros((1, 1), "i8"), "input_ids", [1, "tokens"])
    scores = m.MatMul(m.Gather(normal(50, 64), "input_ids"), normal(64, 50), outputs=["logits"])
    m.output(scores)
    done = run("decode.py", m.save(tmp_path / "m.onnx"), 3, 4, "--steps", 2)
    assert done.returncode == 0, done.stderr
    assert ("2 graphs" in done.stdout, "other tokens: 0" in done.stdout) == (True, True)


def test_a_sweep_shows_where_a_form_stops_winning():
    rows = run("sweeps.py", "shuffle_channels").stdout.splitlines()
    ratios = [float(cell) for cell in next(row for row in rows if "SoC 52" in row).split()[2:]]
    assert ratios[0] < 1 < ratios[-1]


def test_the_host_is_timed_without_the_npu():
    done = run("host_time.py", "image_padded")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[-2:]]
    assert [(row[0], float(row[1]) > 0) for row in rows] == [
        ("image_padded", True),
        ("guard", True),
    ]
