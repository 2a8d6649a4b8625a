"""Run the replay engine in a child process: a backend may crash, and its SoC is process-wide."""

from __future__ import annotations

import marshal
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from qnn_ep._util.resources import python_executable
from qnn_ep._util.scratch import scratch_folder
from qnn_ep.errors import InputError
from qnn_ep.saver import native
from qnn_ep.saver.outcome import Outcome, read_outcome
from qnn_ep.saver.program import make_program
from qnn_ep.saver.trace import Trace

Arguments = Sequence[str | Path]


def run_child(
    command: Arguments,
    *,
    given: bytes = b"",
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
    timeout: float | None = None,
) -> tuple[int | None, str]:
    """The exit status, None after a timeout, and the last line of its standard error."""
    with tempfile.TemporaryFile() as errors:
        try:
            status: int | None = subprocess.run(
                command,
                input=given,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env={**os.environ, **(environment or {})},
                cwd=folder,
                timeout=timeout,
            ).returncode
        except subprocess.TimeoutExpired:
            status = None
        errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
        return status, errors.read().decode("utf-8", "replace").strip().rpartition("\n")[2]


def run_engine(
    trace: Trace,
    arguments: Arguments,
    *,
    program: Path | None = None,
    environment: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> Outcome:
    """Replay `trace`, by its compiled `program` if given. `arguments` are that program's."""
    if program:
        command: Arguments = [program]
    elif python := python_executable():
        command = [python, "-I", "-S", Path(__file__).with_name("worker.py"), native.engine_path()]
    else:
        raise InputError(
            "a replay needs a child process, and this application has no Python for it"
        )
    given = b"" if program else marshal.dumps(make_program(trace))
    with scratch_folder() as scratch:
        report = scratch / "report.jsonl"
        report.touch()
        command = [*command, "--report", report, "--params", trace.params.absolute(), *arguments]
        status, printed = run_child(command, given=given, environment=environment, timeout=timeout)
        return read_outcome(report.read_bytes(), status, printed)


def compile_program(source: Path, scratch: Path, *flags: str) -> Path:
    """Build `source` into `scratch`, with $CC or the first compiler found. No Makefile is run."""
    found = next(filter(shutil.which, ("cc", "gcc", "clang", "cl")), "")
    words = shlex.split(os.environ.get("CC", ""), posix=os.name == "posix")
    compiler = [word.strip('"') for word in words] or [found]
    if not shutil.which(compiler[0]):
        raise InputError("--c needs a C compiler; install one, or name it in the variable CC")
    program = scratch / "saver_output.exe"
    if Path(compiler[0]).stem.lower() in ("cl", "clang-cl"):  # Visual Studio's flags.
        standard = "-nologo", "-std:c11", "-utf-8", f"-Fo{scratch / 'saver_output.obj'}"
        arguments = [*standard, f"-Fe{program}", f"-Tc{source.absolute()}"]
    else:
        libraries = [] if os.name == "nt" else ["-ldl"]
        arguments = ["-o", str(program), str(source.absolute()), *libraries]
    built = subprocess.run(
        [*compiler, "-w", *flags, *arguments],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if built.returncode:
        lines = (built.stderr + built.stdout).splitlines() or ["the compiler gave no reason"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise InputError(f"{source} does not compile: {reason[:400]}")
    return program
