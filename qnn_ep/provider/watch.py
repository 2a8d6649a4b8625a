"""Lets `qnn_ep.session` see what ONNX Runtime hides: the provider, and its original errors."""

from __future__ import annotations

import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from qnn_ep import _native
from qnn_ep.errors import QnnWarning
from qnn_ep.ir.source import SourceGraph
from qnn_ep.ir.source.reading import read_graph
from qnn_ep.provider.config import SessionConfig
from qnn_ep.provider.session import Session

if TYPE_CHECKING:
    from qnn_ep.provider.store.outline import Outline


@dataclass
class Watch:
    outline: Outline | None = None  # If ONNX Runtime is opening that, and not the model.
    reader: Callable[[SourceGraph], None] | None = None  # If only the model's graph is wanted.
    sessions: list[Session] = field(default_factory=list)
    error: BaseException | None = None


_thread = threading.local()


@contextmanager
def watching(
    outline: Outline | None = None, reader: Callable[[SourceGraph], None] | None = None
) -> Iterator[Watch]:
    """ONNX Runtime calls the provider on the thread that opens the session."""
    outer, _thread.watch = _current(), Watch(outline, reader)
    try:
        yield _thread.watch
    finally:
        _thread.watch = outer


def _current() -> Watch | None:
    return getattr(_thread, "watch", None)


class GraphWasRead(Exception):
    """Ends the opening of a session that is not wanted."""


class _GraphReader:
    """Stands in for a `Session`, to see the graph that ONNX Runtime makes of a model."""

    def __init__(self, reader: Callable[[SourceGraph], None]) -> None:
        self._reader, self.monitor, self.compatibility = reader, _native.Monitor(), ""

    def claim(self, raw_graph: tuple[Any, ...], _: object) -> None:
        self._reader(read_graph(raw_graph))
        raise GraphWasRead

    def close(self) -> None:
        """It holds nothing."""


def open_session(entries: Mapping[str, str]) -> Session | _GraphReader:
    """native/plugin/provider.cpp calls this for each session."""
    watch = _current()
    if watch and watch.reader:
        return _GraphReader(watch.reader)
    try:
        session = Session(SessionConfig(entries), watch.outline if watch else None)
    except Exception as error:
        if not watch:  # Given `providers=[...]`, ONNX Runtime goes on without us.
            warnings.warn(f"qnn_ep cannot run this session: {error}", QnnWarning, stacklevel=2)
        raise
    if watch:
        watch.sessions.append(session)
    return session


def report(error: BaseException) -> None:
    """native/plugin/python.h calls this with every exception that leaves a callback."""
    # The frames hold views of ONNX Runtime's weights, which are about to be freed.
    traceback.clear_frames(error.__traceback__)
    if (watch := _current()) and watch.error is None:
        watch.error = error
    elif not watch and not isinstance(error, Exception) and (caller := sys._getframe().f_back):
        _raise_on_leaving(caller, error)


def _raise_on_leaving(caller: FrameType, error: BaseException) -> None:
    """ONNX Runtime turns Ctrl-C into an ordinary exception, which a server's loop would swallow.

    An exception from a profile function takes the place of the one that is leaving a frame. Python
    then removes the function.
    """

    def watch_frames(frame: FrameType, event: str, argument: object) -> None:
        if frame is caller:
            raise error

    sys.setprofile(watch_frames)
