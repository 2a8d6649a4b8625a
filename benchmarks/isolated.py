"""Runs jobs in child processes, so that one that crashes or hangs is a result like any other."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Died:
    """Stands for the result of a job that took its process down, or ran out of time."""

    how: str


def _serve(function: Callable[[Any], Any], pipe: Connection, folder: str) -> None:
    os.chdir(folder)
    for stream in (1, 2):  # The backends print to both.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    with suppress(EOFError):
        while True:
            pipe.send(function(pipe.recv()))


class _Child:
    def __init__(self, function: Callable[[Any], Any], folder: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(function, far_end, folder), daemon=True)
        self.process.start()
        far_end.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def run_isolated(
    function: Callable[[Job], Result], jobs: Iterable[Job], processes: int, timeout: float
) -> Generator[tuple[Job, Result | Died], None, None]:
    """Each job with its result, as they finish. A process serves jobs until one kills it."""
    waiting = iter(jobs)
    idle: list[_Child] = []
    busy: dict[_Child, tuple[Job, float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            while True:
                while len(busy) < processes and (job := next(waiting, None)) is not None:
                    child = idle.pop() if idle else _Child(function, folder)
                    busy[child] = job, time.monotonic() + timeout
                    child.pipe.send(job)
                if not busy:
                    return
                wait([child.pipe for child in busy], timeout=1)
                for child, (job, deadline) in list(busy.items()):
                    if child.pipe.poll() or time.monotonic() > deadline:
                        del busy[child]
                        result = _collect(child, timeout)
                        if not isinstance(result, Died):
                            idle.append(child)
                        yield job, result
        finally:
            for child in (*idle, *busy):
                child.stop()


def _collect(child: _Child, timeout: float) -> Any:
    if not child.pipe.poll():
        child.stop()
        return Died(f"no result after {timeout:g} s")
    try:
        return child.pipe.recv()
    except (EOFError, OSError):
        child.process.join()
        return Died(f"exit status {child.process.exitcode}")
