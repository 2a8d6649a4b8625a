"""Child processes, for what is process-wide, may crash, or is a command."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

_TIMEOUT_SECONDS = 300


def _run(arguments, cwd, env):
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **(env or {})}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_SECONDS,
        check=False,
    )


def python(code, *arguments, cwd=None, env=None):
    """Run code that can import `support`, assert that it exits 0, and return what it printed."""
    done = _run(["-c", textwrap.dedent(code), *arguments], cwd, env)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def module(name, *arguments, cwd=None, env=None):
    return _run(["-m", name, *arguments], cwd, env)


def command(*arguments, cwd=None, env=None):
    """Run `qnn-ep`."""
    return module("qnn_ep.cli", *arguments, cwd=cwd, env=env)
