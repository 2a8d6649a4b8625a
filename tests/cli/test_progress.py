import pytest
from support import normal, single

from qnn_ep._util import progress
from qnn_ep._util.search import minimize
from qnn_ep.cli import main, steps
from qnn_ep.tools.measure.runners import Npu


@pytest.fixture
def model(tmp_path):
    return str(single("Relu", normal(2, 8)).save(tmp_path / "m.onnx"))


def test_a_long_search_shows_its_time_and_a_counter(monkeypatch, capsys):
    monkeypatch.setattr(steps, "_SECONDS_BETWEEN_LINES", 0)
    shown = steps.Steps(is_quiet=False)
    with shown.step("Searching"):
        minimize("abcd", lambda kept: "c" in kept)
    assert " s: attempt 1, 4 of 4 left" in capsys.readouterr().err
    assert shown.findings == {"search": "The fault shows with only these: c."}


def test_an_interrupted_run_has_told_the_placement_and_what_it_knows(model, monkeypatch, capfd):
    def interrupted(*_):
        progress.learned("check", "A node is wrong.")
        raise KeyboardInterrupt

    monkeypatch.setattr(Npu, "infer", interrupted)
    assert main(["run", model]) == 130
    out, err = capfd.readouterr()
    assert "Placement: 1 node on HTP" in out
    assert "so far: A node is wrong." in err


def test_run_names_its_dump(model, tmp_path, capfd):
    assert main(["run", model, "--record", str(tmp_path / "dump")]) == 0
    assert f"Recorded to {tmp_path / 'dump'}" in capfd.readouterr().out
