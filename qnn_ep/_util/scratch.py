"""Temporary files, which may hold weights, and so must go even if the process is told to end.

SIGTERM and SIGHUP end a process without running `finally` blocks. While there is something to
clean up, a handler does that and then lets the signal take its course. It is set only in place of
the default action, and Python lets only the main thread set it.
"""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_cleanups: list[Callable[[], object]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cleanups.clear)  # The files are the parent's.


def _terminate(number: int, frame: object) -> None:
    for cleanup in _cleanups[::-1]:
        with suppress(OSError):
            cleanup()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # The first process of a container ignores a signal with no handler.


@contextmanager
def on_termination(cleanup: Callable[[], object]) -> Iterator[None]:
    """Call `cleanup` if one of the signals ends the process inside the block."""
    is_main = threading.current_thread() is threading.main_thread()
    taken = [each for each in _SIGNALS if is_main and signal.getsignal(each) == signal.SIG_DFL]
    _cleanups.append(cleanup)
    for number in taken:
        signal.signal(number, _terminate)
    try:
        yield
    finally:
        with suppress(ValueError):  # In a forked child.
            _cleanups.remove(cleanup)
        for number in taken:
            if signal.getsignal(number) is _terminate:
                signal.signal(number, signal.SIG_DFL)


@contextmanager
def scratch_folder(beside: Path | None = None) -> Iterator[Path]:
    """A folder that only this user can read: a temporary one, or a hidden one beside a file."""
    parent = beside.parent if beside else Path(tempfile.gettempdir())
    prefix = f".{beside.name}" if beside else "qnn_ep"
    folder = parent.absolute() / f"{prefix}.{os.urandom(6).hex()}"

    def remove() -> None:
        shutil.rmtree(folder, ignore_errors=True)

    with on_termination(remove):
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            remove()
