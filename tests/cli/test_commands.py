import json

import numpy as np
import pytest
from support import Model, command, normal, single

from qnn_ep.cli import COMMANDS, build_parser

X = normal(2, 8)


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "modèles à moi"
    folder.mkdir()
    return single("Relu", X).save(folder / "relu.onnx")


def test_demo_passes_and_keeps_the_backends_chatter_out_of_stdout(tmp_path):
    done = command("demo", "--json", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["ok"], result["partitions"], result["cpu_nodes"]) == (True, 1, [])
    assert (tmp_path / "dump" / "saver_output.c").is_file()


def test_backends_lists_all_three_with_versions(cpu_backend):
    found = json.loads(command("backends", "--install", "cpu", "--json").stdout)["backends"]
    assert found["cpu"]["path"] == str(cpu_backend)
    assert all(found[kind]["api"].startswith("2.") for kind in ("htp", "cpu", "saver"))


def test_run_reads_inputs_and_saves_outputs(model, tmp_path):
    np.savez(tmp_path / "x.npz", x0=X)
    done = command("run", model, "--inputs", tmp_path / "x.npz", "--out", tmp_path / "y.npz")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Placement: 1 node on HTP in 1 partition, 0 on the CPU")
    np.testing.assert_allclose(*np.load(tmp_path / "y.npz").values(), X.clip(0), rtol=1e-6)


def test_run_names_cpu_nodes_as_text_and_exits_1_when_its_check_fails(tmp_path):
    m = Model()
    m.LinearRegressor(m.input(X), coefficients=[1.0] * 8, domain="ai.onnx.ml", name="[bold]\x1b[2J")
    m.Conv(m.input(normal(1, 3, 8, 8)), normal(4, 3, 3, 3))
    done = command("run", m.save(tmp_path / "m.onnx"), "--min-sqnr", "200")
    assert done.returncode == 1
    assert r"LinearRegressor '[bold]\x1b[2J': there is no builder" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--option", "soc=60"], "did you mean 'soc_model'"),
        (["--option", "soc_model"], "KEY=VALUE"),
        (["--inputs", "missing.npz"], "missing.npz"),
        (["--dim", "batch=2"], "no dimension 'batch'"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(model, arguments, message):
    done = command("run", model, "--json", *arguments)
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1
    assert message in done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_json(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        build_parser().parse_args([name, "--help"])
    assert "--json" in capsys.readouterr().out
