"""Has the backend work in another process, so that its crash or hang is an exception here.

A worker is a plain child process with two pipes. Unlike `multiprocessing`, that works from a
daemonic process and from a script with no main guard. It exits when it is idle, or when we do.
"""

from __future__ import annotations

import atexit
import itertools
import os
import pickle
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

from qnn_ep import _native
from qnn_ep._util.resources import python_executable
from qnn_ep.backend.library import forward_log
from qnn_ep.backend.status import BackendDied, OutsideFailure, WorkerHasNoDevice, summarize_log
from qnn_ep.errors import BackendError

_START = "import sys; sys.path[:0] = sys.argv[1:]; import qnn_ep.backend.worker_main as w; w.main()"
_START_SECONDS = 120
_POLL_SECONDS = 0.1  # On Windows, Ctrl-C does not interrupt a wait.
# Nothing in a graph sends these: they come from a user, or from a system that is out of memory.
_SENT_FROM_OUTSIDE = ("SIGHUP", "SIGINT", "SIGKILL", "SIGTERM", "SIGXCPU")
_ENDED_ON_WINDOWS = (1, 15, 0xC000013A, 0xFFFFFFFF)  # By taskkill, os.kill, Ctrl-C, Stop-Process.
_STDERR_TAIL_BYTES = 2000

Reply: TypeAlias = tuple[Any, Sequence[tuple[int, str]]]  # A result, and the backend's log.

_idle: list[_Worker] = []
_turns = threading.Semaphore(os.cpu_count() or 1)  # One for each worker that is busy.


class _Ended(Exception):
    pass


class _Stale(BackendError):
    """A used worker has failed. It may have left while idle, or an earlier graph damaged it."""


class _Worker:
    def __init__(self) -> None:
        # In a checkout, the sources and the extension lie apart.
        roots = Path(__file__).parents[2], Path(_native.__file__).parents[1]
        self._is_used = False
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `stop`.
        try:
            self._process = subprocess.Popen(
                [python_executable() or "", "-E", "-S", "-P", "-c", _START, *map(str, roots)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,  # Ctrl-C is for us to handle.
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # On Windows too.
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
            raise _cannot_start(self._stderr_tail()) from None
        for message in itertools.chain([request], stream, [None]):
            try:
                pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
                if message is request or message is None:  # The request ends its idle time.
                    pipe.flush()
            except OSError:  # EPIPE, or on Windows EINVAL. `result` finds out how it ended.
                return

    def result(self, seconds: float, is_cancelled: Callable[[], bool]) -> Reply:
        has_device = False
        try:
            if (problem := self._reply(seconds, is_cancelled)) is not None:
                raise WorkerHasNoDevice(problem)
            has_device = True
            reply: Reply = self._reply(seconds, is_cancelled)
        except TimeoutError:
            death: BackendError = BackendDied(
                f"the backend did not answer in {seconds:.0f} s", hung=True
            )
        except _Ended:
            death = self._cause_of_death()
        else:
            self._is_used = True
            return reply
        raise death if has_device or isinstance(death, OutsideFailure) else WorkerHasNoDevice(death)

    def _reply(self, seconds: float, is_cancelled: Callable[[], bool] = bool) -> Any:
        # Polls are counted, and not the clock, so that a machine's sleep is no hang.
        for _ in range(round(seconds / _POLL_SECONDS)):
            if is_cancelled():
                raise futures.CancelledError
            with suppress(Empty):
                if (reply := self._replies.get(timeout=_POLL_SECONDS)) is _Ended:
                    raise _Ended
                return reply
        raise TimeoutError

    @contextmanager
    def stopped_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.stop()
            is_hang = isinstance(error, BackendDied) and error.hung
            if self._is_used and isinstance(error, BackendError) and not is_hang:
                raise _Stale from None
            raise

    def _stderr_tail(self) -> str:
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - _STDERR_TAIL_BYTES))
        lines = self._errors.read().decode(errors="replace").splitlines()
        return summarize_log([line for line in lines if "LIBNATIVE" not in line][-2:])

    def _cause_of_death(self) -> BackendError:
        status, said = self._process.wait(), self._stderr_tail()
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        message = f"{how}: {said}" if said else how
        was_ended = how in _SENT_FROM_OUTSIDE or (
            os.name == "nt" and status in _ENDED_ON_WINDOWS and not said
        )
        if was_ended or "bad_alloc" in said or "MemoryError" in said:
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
        f"cannot start a worker process with '{python_executable()}': {cause}; "
        "worker_process=0 does without one"
    )


class WorkerCall:
    """A call of a function of `worker_main.py`. `stream` makes what follows its arguments.

    A turn is given back when the worker answers or times out, whatever the caller is doing. So a
    thread that waits for a turn never waits for another thread's locks or later calls.
    """

    def __init__(
        self,
        function: str,
        arguments: object,
        stream: Callable[[], Iterable[object]],
        timeout: float,
    ) -> None:
        self._request, self._stream, self._timeout = (function, arguments), stream, timeout
        self._early: Future[Reply] | None = None
        self._is_cancelled = False

    def start_early(self) -> None:
        """If a core is free. Either `result` or `cancel` must follow."""
        if not _turns.acquire(blocking=False):
            return
        with ExitStack() as turn, suppress(BackendError):  # `result` tries again, and reports it.
            turn.callback(_turns.release)
            worker, early = self._send(), Future[Reply]()

            def wait(turn: ExitStack) -> None:
                try:
                    with turn:
                        reply = self._receive(worker)
                    early.set_result(reply)
                except Exception as error:
                    early.set_exception(error)

            # An executor would refuse work once the main thread has ended, and delay the exit.
            threading.Thread(target=wait, args=[turn.pop_all()], daemon=True).start()
            self._early = early

    def result(self) -> Any:
        """Raises the function's exception, `BackendDied` or `WorkerHasNoDevice`."""
        while True:
            with suppress(_Stale):
                result, log = self._await(self._early) if self._early else self._call()
                break
        forward_log(log)
        if isinstance(result, MemoryError):
            raise OutsideFailure("the worker process ran out of memory")
        if isinstance(result, Exception):
            raise result
        return result

    def cancel(self) -> None:
        """Returns when a worker that was started early has been ended."""
        self._is_cancelled = True
        if self._early:
            self._early.exception()
        self._early = None

    def _await(self, early: Future[Reply]) -> Reply:
        while not futures.wait([early], _POLL_SECONDS).done:
            pass
        self._early = None
        return early.result()

    def _call(self) -> Reply:
        while not _turns.acquire(timeout=_POLL_SECONDS):
            pass
        try:
            return self._receive(self._send())
        finally:
            _turns.release()

    def _send(self) -> _Worker:
        _native.release_free_memory()  # The worker cannot reuse it.
        try:
            worker = _idle.pop()
        except IndexError:
            worker = _Worker()
        with worker.stopped_on_failure():
            worker.send(self._request, self._stream())
        return worker

    def _receive(self, worker: _Worker) -> Reply:
        with worker.stopped_on_failure():
            reply = worker.result(self._timeout, lambda: self._is_cancelled)
        _idle.append(worker)
        return reply


@atexit.register
def stop_idle_workers() -> None:
    """So that the next call finds nothing of earlier ones in the backend's memory."""
    with suppress(IndexError):
        while True:
            _idle.pop().stop()
