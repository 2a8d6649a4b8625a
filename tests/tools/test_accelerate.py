"""Applications that choose their own provider, run on the NPU all the same."""

import gc
import re

import onnxruntime as ort
import pytest
from support import Model, assert_outputs, normal, reference, single
from support.process import module

import qnn_ep

APP = """
import sys, numpy as np, helper
from onnxruntime import InferenceSession
session = InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
session.run(None, {"x0": np.ones((4, 32), "f4")})
print(__name__, sys.argv[1:], helper.options())
sys.exit(3)
"""
HELPER = "import qnn_ep\ndef options(): return dict(qnn_ep.state()[0].provider_options)"


def linear():
    return single("MatMul", normal(4, 32), normal(32, 8))


@pytest.mark.parametrize("program", [["apps/app.py"], ["-m", "app"]])
def test_a_program_gets_its_arguments_and_ends_with_a_table(tmp_path, program):
    linear().save(tmp_path / "model.onnx")
    (folder := tmp_path / "apps" if len(program) == 1 else tmp_path).mkdir(exist_ok=True)
    (folder / "app.py").write_text(APP)
    (folder / "helper.py").write_text(HELPER)
    variable = {"QNN_EP_OPTIONS": r"soc_model='8 Gen 3' verify=off cpu_nodes=*M\x*"}
    flags = "--option", "verify=first", "--option", "cpu_nodes="
    done = module("qnn_ep", *flags, *program, "--option", "-m", "x", cwd=tmp_path, env=variable)
    assert done.returncode == 3, done.stderr
    assert "__main__ ['--option', '-m', 'x']" in done.stdout
    assert "'soc_model': '8 Gen 3', 'verify': 'first'" in done.stdout
    assert re.search(r"100% +1 +0 +model.onnx", done.stderr)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["doctor"], "did you mean `qnn-ep doctor`"),
        (["--option", "soc=1", "-m", "this"], "soc_model"),
    ],
)
def test_bad_arguments(arguments, message):
    done = module("qnn_ep", *arguments)
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)


def test_only_sessions_inside_the_block_move_and_closed_ones_are_remembered(capsys):
    m, settings = Model(), ort.SessionOptions()
    m.Neg(m.MatMul(m.input(normal(4, 32)), normal(32, 8)))
    with qnn_ep.accelerate(cpu_nodes="Neg") as found:
        for _ in range(2):  # The self-check's own sessions stay on the CPU.
            session = ort.InferenceSession(m.bytes(), settings, ["CPUExecutionProvider"])
            assert_outputs(session, m.feed, reference(m))
        del session
        gc.collect()
    assert [(x.runs, x.checks, list(x.cpu_nodes)) for x in found.sessions] == [
        (1, 1, ["Neg_2"])
    ] * 2
    assert capsys.readouterr().err.count("50.0%") == 2
    assert ort.InferenceSession(m.bytes()).get_providers() == ["CPUExecutionProvider"]


def test_a_session_that_saves_its_optimized_model_is_left_alone(tmp_path):
    settings = ort.SessionOptions()
    settings.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    with qnn_ep.accelerate(summary=False) as found:
        ort.InferenceSession(linear().bytes(), settings)
    assert (tmp_path / "optimized.onnx").exists()
    assert "left alone: the session is to save" in str(found)
