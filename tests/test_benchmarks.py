"""The tools that back the manual's figures can fail."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from support.model import Model, normal

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
FAULTY_GRAPH = 1076  # Of seed 1. It has a fault that `reshaped_line` works around.


def run(script, *arguments):
    line = [sys.executable, BENCHMARKS / script, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=600, check=False)


def test_an_operator_case_that_is_lost_is_a_regression():
    options = "--only", "htp", "--jobs", 1, "-k", "sigmoid_example"
    lost = run("operators.py", *options, "--option", "cpu_nodes=Sigmoid")
    assert lost.returncode == 1, lost.stderr
    assert "sigmoid_example on htp: declined, from computed" in lost.stdout


def test_the_fuzzer_finds_and_shrinks_a_fault_that_the_check_would_repair(tmp_path):
    options = "--seed", 1, "--first", FAULTY_GRAPH, "--graphs", 1, "--jobs", 1, "--out", tmp_path
    assert "1 repaired" in run("fuzz.py", *options, "--option", "disable_quirks=all").stdout
    found = run("fuzz.py", *options, "--option", "disable_quirks=all", "--option", "verify=off")
    assert (found.returncode, "1 wrong" in found.stdout) == (1, True), found.stdout + found.stderr
    (case,) = tmp_path.glob("*/model.onnx")
    assert len(onnx.load(case).graph.node) <= 3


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
    assert float(done.stdout.splitlines()[-1].split()[1]) > 0
