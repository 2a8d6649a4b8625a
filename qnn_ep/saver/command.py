"""Run another program with the recorder set up for it."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from qnn_ep.backend.discovery import find_backend
from qnn_ep.errors import InputError
from qnn_ep.saver import native
from qnn_ep.saver.outcome import describe_exit
from qnn_ep.saver.reader import read_trace
from qnn_ep.saver.render import render
from qnn_ep.saver.trace import TRACE_FILE, Trace


def _dumps_in(folder: Path) -> list[Path]:
    """The first process records into `folder`, and each later one into a subfolder."""
    folders = [folder, *sorted(folder.glob("process-[0-9]*"))]
    return [path for path in folders if (path / TRACE_FILE).is_file() and not path.is_symlink()]


def _wait(process: subprocess.Popen[bytes]) -> int:
    """Outlive the command, so that its dump gets rendered however it is stopped."""
    previous = signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    try:
        try:
            return process.wait()
        except KeyboardInterrupt:  # The terminal has sent it to the command too.
            return process.wait()
    finally:
        signal.signal(signal.SIGTERM, previous)


def record_command(
    command: Sequence[str],
    folder: Path,
    *,
    backend: str,
    max_runs: int | None,
    max_bytes: int | None,
    stdout: TextIO,
) -> tuple[str | None, list[Trace]]:
    """How the command failed, if it did, and the dumps that it left."""
    recorder, library = str(native.recorder_path()), find_backend(backend)
    words = [word.replace("{recorder}", recorder) for word in command]
    if not shutil.which(words[0]):  # Before the last dump is lost.
        raise InputError(f"'{words[0]}' is not a program that can be run")
    folder = native.clear_folder(folder.resolve())
    for earlier in _dumps_in(folder):
        with contextlib.suppress(OSError):  # The folder holds more than the dump.
            native.clear_folder(earlier).rmdir()
    settings = {
        "QNN_EP_RECORDER": recorder,
        "QNN_EP_RECORD_BACKEND": library,
        "QNN_EP_RECORD_DIR": folder,
        "QNN_EP_RECORD_KEEP": 1,
        "QNN_EP_RECORD_MAX_RUNS": max_runs,
        "QNN_EP_RECORD_MAX_BYTES": max_bytes,
    }
    environment = os.environ | {name: str(value) for name, value in settings.items() if value}
    status = _wait(subprocess.Popen(words, env=environment, stdout=stdout))
    traces = [read_trace(path) for path in _dumps_in(folder)]
    for trace in traces:
        render(trace)
    return describe_exit(status) if status else None, traces
