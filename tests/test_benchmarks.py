"""The tools that back the manual's figures can fail."""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def run(script, *arguments):
    line = [sys.executable, BENCHMARKS / script, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=600, check=False)


def test_an_operator_case_that_is_lost_is_a_regression():
    options = "--only", "htp", "--jobs", 1, "-k", "sigmoid_example"
    lost = run("operators.py", *options, "--option", "cpu_nodes=Sigmoid")
    assert lost.returncode == 1, lost.stderr
    assert "sigmoid_example on htp: declined, from computed" in lost.stdout
