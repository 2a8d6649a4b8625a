"""Runs the commands of docs/walkthrough.md, and looks for the output that it shows."""

import re
import shlex
from pathlib import Path

import pytest
from support import command, python

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs" / "walkthrough.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.mark.usefixtures("cpu_backend")
def test_the_walkthrough_ends_in_a_dump_that_shows_the_fault(tmp_path):
    (script,) = blocks("python")
    (tmp_path / "make_model.py").write_text(script)
    steps = re.split(r"^\$ ", "".join(blocks("console")), flags=re.MULTILINE)[1:]
    for step in steps:
        line, *shown = step.splitlines()
        program, *arguments = shlex.split(line)
        if program == "python":
            python((tmp_path / arguments[0]).read_text(), cwd=tmp_path)
            continue
        done = command(*arguments, cwd=tmp_path)
        fails = any(text.lower().startswith("failed") for text in shown)
        assert (program, done.returncode) == ("qnn-ep", int(fails)), (
            line + done.stdout + done.stderr
        )
        printed = iter(done.stdout.replace("\\", "/").splitlines())
        for text in (text for text in shown if text != "..."):
            pattern = ".*".join(map(re.escape, text.split("...")))
            assert any(re.fullmatch(pattern, each) for each in printed), f"{text}\n{done.stdout}"

    assert (tmp_path / "small" / "saver_output.c").is_file()
    trace = (tmp_path / "small" / "trace.jsonl").read_text()
    assert "Conv2d" in trace
    assert "dilated" not in trace
