"""Has the backend work in another process, so that its crash or hang is an exception here.

A worker is a plain child process with two pipes. Unlike `multiprocessing`, that works from a
daemonic process and from a script with no main guard. It exits when it is idle, or when we do.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from qnn_ep import _native
from qnn_ep.backend.library import forward_log
from qnn_ep.backend.status import BackendDied, OutsideFailure, summarize_log
from qnn_ep.errors import BackendError

_START = "import sys; sys.path[:0] = sys.argv[1:]; import qnn_ep.backend.worker_main as w; w.main()"
_START_SECONDS = 120
_POLL_SECONDS = 0.1  # On Windows, Ctrl-C does not interrupt a wait.
# Nothing in a graph sends these: they come from a user, or from a system that is out of memory.
_SENT_FROM_OUTSIDE = ("SIGHUP", "SIGINT", "SIGKILL", "SIGTERM", "SIGXCPU")
_LAST_WORDS_BYTES = 2000

_idle: list[_Worker] = []
_turns = threading.Semaphore(os.cpu_count() or 1)  # One for each worker that is busy.


class _Ended(Exception):
    pass


class _Worker:
    def __init__(self) -> None:
        # In a checkout, the sources and the extension lie apart.
        roots = Path(__file__).parents[2], Path(_native.__file__).parents[1]
        self.jobs_done = 0
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `stop`.
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-E", "-S", "-P", "-c", _START, *map(str, roots)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,  # Ctrl-C is for us to handle.
            )
        except (OSError, TypeError) as error:
            raise _cannot_start(error) from None
        threading.Thread(target=self._receive, daemon=True, name="qnn_ep worker").start()

    def _receive(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe, suppress(Exception):  # It may end inside a reply.
            while True:
                self._replies.put(pickle.load(pipe))
        self._replies.put(_Ended)
        self._process.wait()

    def send(self, request: object, stream: Iterable[object]) -> None:
        pipe = self._process.stdin
        assert pipe
        try:
            self._reply(_START_SECONDS)
        except (_Ended, TimeoutError):
            raise _cannot_start(self._last_words()) from None
        with suppress(BrokenPipeError):  # `result` finds out how it ended.
            for part in ([request], stream, [None]):
                for message in part:
                    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
            pipe.flush()

    def result(self, seconds: float) -> Any:
        try:
            result, log = self._reply(seconds)
        except TimeoutError:
            raise BackendDied(f"the backend did not answer in {seconds:.0f} s", hung=True) from None
        except _Ended:
            raise self._cause_of_death() from None
        self.jobs_done += 1
        forward_log(log)
        return result

    def _reply(self, seconds: float) -> Any:
        # Polls are counted, and not the clock, so that a machine's sleep is no hang.
        for _ in range(round(seconds / _POLL_SECONDS)):
            with suppress(Empty):
                if (reply := self._replies.get(timeout=_POLL_SECONDS)) is _Ended:
                    raise _Ended
                return reply
        raise TimeoutError

    def _last_words(self) -> str:
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
        lines = self._errors.read().decode(errors="replace").splitlines()
        return summarize_log([line for line in lines if "LIBNATIVE" not in line][-2:])

    def _cause_of_death(self) -> BackendError:
        status, said = self._process.wait(), self._last_words()
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        message = f"{how}: {said}" if said else how
        if how in _SENT_FROM_OUTSIDE or "bad_alloc" in said or "MemoryError" in said:
            return OutsideFailure(f"the worker process was ended, or ran out of memory ({message})")
        return BackendDied(f"the backend crashed ({message})")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for file in filter(None, (self._process.stdin, self._errors)):
            with suppress(OSError):  # The pipe may have bytes left to flush.
                file.close()


def _cannot_start(cause: object) -> OutsideFailure:
    return OutsideFailure(
        f"cannot start a worker process with '{sys.executable}': {cause}; "
        "worker_process=0 does without one"
    )


class Job:
    """A call of a function of `worker_main.py`. `stream` makes what follows its arguments."""

    def __init__(
        self, function: str, arguments: object, stream: Callable[[], Iterable[object]]
    ) -> None:
        self._request, self._stream = (function, arguments), stream
        self._worker: _Worker | None = None
        self._has_turn = False

    def start_early(self) -> None:
        """If a core is free. Either `result` or `cancel` must follow."""
        self._has_turn = _turns.acquire(blocking=False)
        if self._has_turn:
            try:
                self._start()
            except BackendError:  # `result` tries again, and reports it.
                self.cancel()

    def result(self, seconds: float) -> Any:
        """Raises the function's exception, or `BackendDied`."""
        self._has_turn = self._has_turn or _turns.acquire()
        try:
            result = self._wait(seconds)
        finally:
            self.cancel()
        if isinstance(result, MemoryError):
            raise OutsideFailure("the worker process ran out of memory")
        if isinstance(result, Exception):
            raise result
        return result

    def cancel(self) -> None:
        self._stop_worker()
        if self._has_turn:
            self._has_turn = False
            _turns.release()

    def _start(self) -> _Worker:
        _native.release_free_memory()  # The worker cannot reuse it.
        try:
            self._worker = _idle.pop()
        except IndexError:
            self._worker = _Worker()
        self._worker.send(self._request, self._stream())
        return self._worker

    def _wait(self, seconds: float) -> Any:
        while True:
            try:
                worker = self._worker or self._start()
                result = worker.result(seconds)
            except BackendError as error:
                # A used worker may have left while idle, or been damaged by an earlier graph.
                is_used = self._worker and self._worker.jobs_done
                if not is_used or (isinstance(error, BackendDied) and error.hung):
                    raise
                self._stop_worker()
            else:
                self._worker = None
                _idle.append(worker)
                return result

    def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.stop()


@atexit.register
def stop_idle_workers() -> None:
    """So that the next job finds nothing of earlier ones in the backend's memory."""
    with suppress(IndexError):
        while True:
            _idle.pop().stop()
