import json

import pytest
from support import command, normal, open_session, reference, single
from support.optimizations import Net

import qnn_ep
from qnn_ep import BackendError
from qnn_ep.options import parse_options
from qnn_ep.tools.deploy import tuning as tune
from qnn_ep.tools.measure.cycles import Cost
from qnn_ep.tools.measure.isolation import Child


def stem():
    m = Net()
    m.conv(m.fed(1, 3, 96, 96), 32, 3, 7, 7, strides=[2, 2], pads=[3] * 4)
    return m


def test_compile_tunes_and_writes_a_model_that_runs(tmp_path):
    m, out = stem(), tmp_path / "out.onnx"
    done = command("compile", m.save(tmp_path / "m.onnx"), "--tune", "--out", out, "--json")
    assert done.returncode == 0, done.stderr
    tuning = json.loads(done.stdout)["compiled"][0]["tuning"]
    tried = {each["change"]: each for each in tuning["alternatives"]}
    assert list(tried) == ["htp_graph_finalization_optimization_mode=3", "rewrites=-space_to_depth"]
    assert tried["rewrites=-space_to_depth"]["verdict"] == "no faster"
    costs = [tuning["cycles_before"], *(each["cycles"] for each in tried.values())]
    assert tuning["cycles_after"] == min(costs)
    assert abs(open_session(out).run(None, m.feed)[0] - reference(m)[0]).max() < 0.02


def test_wins_add_up_and_given_options_stay(monkeypatch):
    costs = {"-polyphase": 100, "-polyphase,-tile_rows": 90, "-polyphase,-tile_rows,-fold_time": 80}
    fired = frozenset({"tile_rows", "split_heads", "fold_time", "fold_scales"})

    def call(self, function, model, dims, feed, options, to_beat):
        if (rewrites := ",".join(options.rewrites)) not in costs:
            raise BackendError("the backend crashed")
        return tune._Measured(Cost(costs[rewrites], 0, 0), 40.0, fired)

    monkeypatch.setattr(Child, "call", call)
    given = {"rewrites": "-polyphase", "htp_graph_finalization_optimization_mode": 2}
    tuning = tune.tuned("model.onnx", parse_options(given), {}, {})
    assert tuning.options == {"rewrites": "-polyphase,-tile_rows,-fold_time"}
    assert (tuning.cycles_before, tuning.cycles_after) == (100, 80)
    assert [each.verdict[:6] for each in tuning.alternatives] == ["kept", "failed", "kept"]


@pytest.mark.parametrize(
    ("uncounted", "sqnr_db", "verdict"),
    [((0, 0), 40, "kept"), ((0, 0), 38, "less"), ((1, 0), 40, "leaves"), ((0, 1), 40, "leaves")],
)
def test_fewer_cycles_alone_do_not_win(uncounted, sqnr_db, verdict):
    best = tune._Measured(Cost(100, 0, 0), 40, frozenset())
    outcome = best._replace(cost=Cost(50, *uncounted), sqnr_db=sqnr_db)
    assert tune._verdict(outcome, best, least_db=39).startswith(verdict)


def test_a_backend_without_estimates_is_an_error(tmp_path, cpu_backend):
    m = single("Relu", normal(4))
    with pytest.raises(BackendError, match="needs HTP's estimate"):
        qnn_ep.compile_model(
            m.save(tmp_path / "m.onnx"), tmp_path / "out.onnx", tune=True, backend_type="cpu"
        )
