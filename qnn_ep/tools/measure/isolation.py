"""Calls functions in a child process: a backend has one chip for a process, and it may crash.

`multiprocessing` would run the caller's script again in the child, which few scripts allow for.
"""

from __future__ import annotations

import multiprocessing.spawn
import os
import pickle
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from qnn_ep import errors
from qnn_ep._util.scratch import on_termination
from qnn_ep.errors import BackendError, Error, InputError, QnnWarning

T = TypeVar("T")


class ChildDied(BackendError):
    """The call took its process down, or ran out of time."""


class Child:
    """One process serves the calls. After one that kills it, the next call starts another."""

    def __init__(self, **popen: Any) -> None:
        self._popen = popen
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., T], *arguments: object, seconds: float = 0) -> T:
        """Its warnings and our errors are raised here. `seconds`, unless 0, limits its time."""
        process = self._process = self._process or self._start()
        assert process.stdin
        assert process.stdout
        # A script's own function can be found only by importing the script.
        script = sys.modules["__main__"].__file__ if function.__module__ == "__main__" else None
        request, timer = pickle.dumps((function, arguments)), threading.Timer(seconds, process.kill)
        if seconds:
            timer.start()
        try:
            pickle.dump((script, request), process.stdin)
            process.stdin.flush()
            result, error, said = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            self.stop()
            if seconds and timer.finished.wait(0.1):
                raise ChildDied(f"no result after {seconds:g} s") from None
            raise ChildDied(f"the backend crashed, with exit status {status}") from None
        finally:
            timer.cancel()
        for message in said:
            warnings.warn(message, QnnWarning, stacklevel=2)
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def _start(self) -> subprocess.Popen[bytes]:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise InputError("this needs a child process, and a frozen application has no Python")
        return subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            **self._popen,
        )

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:  # Leaving it closes the pipes and waits.
                process.kill()

    def kill(self) -> None:
        """Safe in a signal handler and in another thread, which must not touch the pipes."""
        if process := self._process:
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)


@contextmanager
def child_process() -> Iterator[Child]:
    """It does not outlive the block, so it cannot write to a folder that has been removed."""
    child = Child()
    with on_termination(child.kill):
        try:
            yield child
        finally:
            child.stop()


def serve() -> None:
    """The child's side. Any exception but ours is a bug, which ends it with a traceback."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The backends print there.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr, attr-defined, unused-ignore]
        script, request = pickle.load(sys.stdin.buffer)
        if script:
            multiprocessing.spawn.import_main_path(script)
        function, arguments = pickle.loads(request)
        result = failure = None
        with warnings.catch_warnings(record=True) as caught:
            try:
                result = function(*arguments)
            except Error as error:  # A subclass may have a constructor that pickle cannot call.
                kind = next(k for k in type(error).__mro__ if k.__module__ == errors.__name__)
                failure = kind(str(error))
        said = [str(each.message) for each in caught if issubclass(each.category, QnnWarning)]
        pickle.dump((result, failure, said), replies)
        replies.flush()
