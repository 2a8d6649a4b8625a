"""Lets `qnn_ep.session` see what ONNX Runtime hides: the provider, and its original errors."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qnn_ep.provider.session import Session


@dataclass
class Watch:
    sessions: list[Session] = field(default_factory=list)
    error: BaseException | None = None


_thread = threading.local()


@contextmanager
def watching() -> Iterator[Watch]:
    """ONNX Runtime calls the provider on the thread that opens the session."""
    outer, _thread.watch = current(), Watch()
    try:
        yield _thread.watch
    finally:
        _thread.watch = outer


def current() -> Watch | None:
    return getattr(_thread, "watch", None)


def report(error: BaseException) -> None:
    """native/plugin/python.h calls this with every exception that leaves a callback."""
    # The frames hold views of ONNX Runtime's weights, which are about to be freed.
    traceback.clear_frames(error.__traceback__)
    if (watch := current()) and watch.error is None:
        watch.error = error
