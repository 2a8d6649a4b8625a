import shutil
from dataclasses import replace

import numpy as np
import pytest
from support import Model, normal, open_session
from support.dumps import (
    VERSION_1,
    crashing_graph,
    graph_with_a_repeated_name,
    make,
    record_model,
    run_program,
    small_model,
    with_call,
)

from qnn_ep.saver.reader import read_trace
from qnn_ep.saver.trace import Blob, Call
from qnn_ep.saver.writer import write_dump


def with_changed_output(dump, folder, change):
    trace = read_trace(dump)
    (output,) = trace.runs[0].outputs
    recorded = np.frombuffer(trace.read(output.data), "f4").copy()
    recorded[5] = change(recorded[5])
    outputs = (replace(output, data=Blob.of(recorded.tobytes())),)
    return write_dump(with_call(trace, "graphExecute", outputs=outputs), folder)


def test_a_live_dump_replays_bit_for_bit(cli, dump, way):
    done = cli("replay", dump, *way, "--json")
    assert (done.status, done.json["bit_for_bit"], done.json["outputs_compared"]) == (0, True, 2)


def test_a_dump_of_the_first_format_still_replays(cli, way):
    before = sorted(VERSION_1.iterdir())
    done = cli("replay", VERSION_1, *way, "--json")
    assert (done.status, done.json["outputs_compared"]) == (0, 1)
    assert sorted(VERSION_1.iterdir()) == before


def test_make_builds_a_program_that_needs_nothing_else(cli, dump, htp, tmp_path):
    (dump / "trace.jsonl").unlink()
    assert cli("replay", dump, "--c", "--json").json["bit_for_bit"]
    program = make(dump)
    done = run_program(program, htp, cwd=tmp_path)
    assert done.returncode == 0
    assert done.stdout.startswith("passed: the outputs agree bit for bit")
    for arguments in (
        [],
        ["missing.so"],
        [htp, "--rtol", "x"],
        [htp, "--what"],
        [htp, "--input", "x", "Makefile"],
    ):
        refused = run_program(program, *arguments, cwd=dump)
        assert (refused.returncode, refused.stderr[:6]) == (2, "error:"), arguments


def test_one_wrong_bit_is_found_and_named(cli, dump, tmp_path, way):
    changed = with_changed_output(
        dump, tmp_path / "changed", lambda v: np.nextafter(v, np.float32(9))
    )
    done = cli("replay", changed.folder, *way, "--json")
    (difference,) = done.json["differences"]
    assert (done.status, difference["call"], difference["wrong_elements"]) == (
        1,
        changed.runs[0].number,
        1,
    )
    assert "output 'y'" in difference["message"]
    assert "element 5 " in difference["message"]
    assert cli("replay", changed.folder, "--atol", "1e-6").status == 0


@pytest.mark.parametrize(("change", "largest"), [(0.25, 0.25), (np.nan, "inf"), (np.inf, "inf")])
def test_another_backend_gets_tolerances(cli, dump, tmp_path, cpu_backend, change, largest):
    close = cli("replay", dump, "--backend", "cpu", "--json")
    assert (close.status, close.json["bit_for_bit"], close.json["outputs_compared"]) == (
        0,
        False,
        2,
    )
    assert cli("replay", dump, "--backend", cpu_backend, "--rtol", "0", "--atol", "0").status == 1
    changed = with_changed_output(dump, tmp_path / "changed", lambda value: value + change)
    done = cli("replay", changed.folder, "--backend", "cpu", "--json")
    assert done.status == 1
    assert done.json["differences"][0]["largest_error"] == pytest.approx(largest, abs=0.01)


def test_other_inputs_give_what_a_session_gives(cli, dump, tmp_path, way):
    other = normal(1, 3, 6, 6, seed=9)
    np.savez("x.npz", x=np.asfortranarray(other, "f8"))
    assert cli("replay", dump, *way, "--inputs", "x.npz", "--out", "y.npz").status == 0
    with np.load("y.npz") as saved:
        assert sorted(saved) == ["y", "y@0"]
        np.testing.assert_array_equal(
            saved["y"], open_session(small_model()).run(None, {"x": other})[0]
        )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"z": np.zeros(3)}, "no input 'z'; it has 'x'"),
        ({"x": np.zeros((6, 6, 3))}, "has shape [1, 3, 6, 6]"),
        ({"x": np.full((1, 3, 6, 6), 1e300)}, "do not fit"),
    ],
)
def test_bad_inputs_are_named(cli, dump, arrays, message):
    np.savez("x.npz", **arrays)
    done = cli("replay", dump, "--inputs", "x.npz")
    assert done.status == 2
    assert message in done.err


def test_statuses_are_compared(cli, tmp_path):
    g = graph_with_a_repeated_name()
    done = cli("replay", g.write(tmp_path / "unexpected").folder, "--json")
    (difference,) = done.json["differences"]
    assert (done.status, difference["function"]) == (1, "tensorCreateGraphTensor")
    assert (
        "'twice' failed with status 7003 [QNN_TENSOR_ERROR_ALREADY_EXISTS" in difference["message"]
    )

    *calls, last = g.trace().calls[: difference["call"]]
    trace = replace(g.trace(), calls=(*calls, replace(last, status=7003)))
    done = cli("replay", write_dump(trace, tmp_path / "recorded").folder, "--json")
    assert (done.status, len(done.json["recorded_failures"])) == (0, 1)


def test_a_crash_names_its_call(cli, tmp_path, htp):
    folder = crashing_graph().write(tmp_path / "crash").folder
    done = cli("replay", folder)
    assert done.status == 1
    assert "graphFinalize crashed with SIGFPE" in done.out
    alone = run_program(make(folder), htp)
    assert alone.returncode == 1
    assert "graphFinalize died of signal 8" in alone.stdout


def test_a_slow_replay_times_out(cli, dump):
    done = cli("replay", dump, "--timeout", "0.001", "--json")
    assert (done.status, done.json["differences"][0]["kind"]) == (1, "timeout")


def test_nothing_of_a_dump_runs_without_the_c_flag(cli, dump, tmp_path):
    trace = read_trace(dump)
    backend = next(call.number for call in trace.calls if call.function == "backendCreate")
    register = Call(10_000, "backendRegisterOpPackage", backend=backend, package=("no.so", "f", ""))
    live = tuple(call for call in trace.calls if not call.function.endswith("Free"))
    folder = write_dump(replace(trace, calls=(*live, register)), tmp_path / "package").folder
    source = folder / "saver_output.c"
    source.write_text(
        source.read_text().replace(
            "  return replay_main", '  fopen("ran", "w");\n  return replay_main'
        )
    )
    plain = cli("replay", folder)
    assert (plain.status, (tmp_path / "ran").exists()) == (0, False)
    assert "the op package no.so" in plain.out
    compiled = cli("replay", folder, "--c")
    assert (compiled.status, (tmp_path / "ran").exists()) == (1, True)
    assert "running it as a program" in compiled.out


def test_names_stay_text(cli, htp, tmp_path):
    name = 'a"b\\c*/ ??/ %s%n\n#error $(shell touch made) {{ 7*7 }} \x1b[31m é模'
    m = Model()
    m.Relu(m.input(normal(2, 3), name), name=name + "node", outputs=[name + "out"])
    folder = tmp_path / "dé jà $(vu)"
    record_model(m, folder, saver_dir=folder)
    assert read_trace(folder).runs[0].inputs[0].tensor.name == name
    (tmp_path / "x.raw").write_bytes(normal(2, 3).tobytes())
    done = run_program(make(folder), htp, "--verbose", "--input", name, tmp_path / "x.raw")
    assert done.returncode == 0, done.stderr
    assert "\x1b" not in done.stdout + cli("show", folder).out
    assert not (folder / "made").exists()


def test_render_restores_the_c_files(cli, dump):
    originals = {
        name: (dump / name).read_bytes() for name in ("saver_output.c", "qnn_replay.h", "Makefile")
    }
    for name in originals:
        (dump / name).unlink()
    assert cli("render", dump).status == 0
    assert {name: (dump / name).read_bytes() for name in originals} == originals


def test_a_replay_can_be_recorded(cli, dump, tmp_path, cpu_backend):
    assert cli("replay", dump, "--backend", "cpu", "--record", "on_cpu").status == 0
    assert read_trace("on_cpu").libraries[0].kind == "cpu"
    assert cli("replay", "on_cpu", "--json").json["bit_for_bit"]
    assert cli("replay", dump, "--record", dump).status == 2
    assert len(read_trace(dump, check_data=True).runs) == 2


def test_show_lists_the_graph_and_the_calls(cli, dump):
    shown = cli("show", dump).out
    for text in (
        "SoC SC8380XP",
        "input 'x' float32[1,3,6,6]",
        "Conv2d(",
        "stride=[1, 1]",
        "2 runs",
    ):
        assert text in shown
    data = cli("show", dump, "--json").json
    assert data["graphs"][0]["ops"]["Conv2d"] == 1
    assert len(data["calls"]) == len(read_trace(dump).calls)


@pytest.mark.parametrize("name", ["replay", "render", "show"])
def test_what_is_no_dump_is_refused(cli, dump, name):
    shutil.copytree(dump, "no_params", ignore=shutil.ignore_patterns("params.bin"))
    for folder, message in (
        ("missing", "does not exist"),
        (".", "holds no trace"),
        ("no_params", "params.bin"),
    ):
        done = cli(name, folder)
        assert done.status == 2
        assert message in done.err
