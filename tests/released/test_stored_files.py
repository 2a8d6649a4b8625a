"""What each release wrote still opens. `make.py` writes a release's folder."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import assert_outputs, command, open_session, plan_of, reference

HERE = Path(__file__).parent
RELEASES = ["eb86427", "7d0db22"]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(("name", "partitions"), [("beside.onnx", 2), ("embedded.onnx", 1)])
def test_a_compiled_model_runs(release, name, partitions):
    m = runpy.run_path(str(HERE / "make.py"))["model"]()
    session = open_session(HERE / release / name, allow_cpu=partitions > 1)
    assert len(plan_of(session).partitions) == partitions
    assert_outputs(session, m.feed, reference(m))


@pytest.mark.parametrize("release", RELEASES[1:])
def test_a_model_with_a_bound_runs_up_to_it(release):
    m = runpy.run_path(str(HERE / "make.py"))["bounded_model"]()
    session = open_session(HERE / release / "bounded.onnx", allow_cpu=True)
    assert len(plan_of(session).partitions) == 1
    for rows in (2, 9, 16):
        feed = {"x0": np.array(rows, np.float32)}
        assert_outputs(session, feed, reference(m, feed))
    with pytest.raises(Exception, match="16"):
        session.run(None, {"x0": np.array(17, np.float32)})


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("flags", [(), ("--c",)])
def test_a_dump_replays(release, flags, tmp_path):
    dump = shutil.copytree(HERE / release / "dump", tmp_path / "dump")
    for arguments in (("render", dump), ("replay", dump, *flags)):
        done = command(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr
