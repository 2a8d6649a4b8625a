"""Runs jobs in child processes, so that one that crashes or hangs is a result like any other."""

from __future__ import annotations

import subprocess
import warnings
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

from qnn_ep._util.scratch import scratch_folder
from qnn_ep.errors import Error, QnnWarning
from qnn_ep.tools.measure.isolation import Child

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Died:
    """Stands for the result of a job that took its process down, or ran out of time."""

    how: str


def run_isolated(
    function: Callable[[Job], Result], jobs: Iterable[Job], processes: int, timeout: float
) -> Generator[tuple[Job, Result | Died], None, None]:
    """Each job with its result, as they finish. A job is taken only when a process is free."""
    warnings.simplefilter("ignore", QnnWarning)  # A job's result says what happened to it.
    waiting = iter(jobs)
    busy: dict[Future[Result], tuple[Job, Child]] = {}
    with scratch_folder() as folder, ThreadPoolExecutor(processes) as threads:
        idle = [Child(cwd=folder, stderr=subprocess.DEVNULL) for _ in range(processes)]
        try:
            while True:
                while idle and (job := next(waiting, None)) is not None:
                    child = idle.pop()
                    busy[threads.submit(child.call, function, job, seconds=timeout)] = job, child
                if not busy:
                    return
                for done in wait(busy, return_when=FIRST_COMPLETED).done:
                    job, child = busy.pop(done)
                    idle.append(child)
                    error = done.exception()
                    yield job, Died(str(error)) if isinstance(error, Error) else done.result()
        finally:
            for _, child in busy.values():
                child.kill()
            for child in idle:
                child.stop()
