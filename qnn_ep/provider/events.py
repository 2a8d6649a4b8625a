"""The state of the open sessions, and listeners to what they do."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias


@dataclass(frozen=True, slots=True)
class PartitionState:
    name: str
    nodes: tuple[str, ...]
    is_dynamic: bool
    variants: int  # The sets of input shapes that it is compiled for now.
    # Of the self-check, for the least assured of them: untried, unchecked, repaired or passed.
    check: str = "untried"


@dataclass(frozen=True, slots=True)
class SessionState:
    id: int
    model_path: str | None
    session_options: Mapping[str, str]  # ONNX Runtime's config entries.
    provider_options: Mapping[str, str]  # As they were given.
    backend: str
    backend_path: str
    soc_model: int
    partitions: tuple[PartitionState, ...]
    cpu_nodes: Mapping[str, str]  # Each with its reason.
    runs: int
    repairs: tuple[str, ...] = ()  # As the warnings said.


@dataclass(frozen=True, slots=True)
class Event:
    kind: Literal["session", "run_start", "run_end", "close"]
    session_id: int
    state: SessionState | None = None  # For "session".


Listener: TypeAlias = Callable[[Event], object]


class Source(Protocol):
    id: int

    def state(self) -> SessionState: ...
    def listeners_changed(self) -> None: ...


# Held while a listener is introduced, so that it hears of a session before its runs.
_lock = threading.RLock()
_sessions: dict[int, Source] = {}
_listeners: list[Listener] = []


def state() -> list[SessionState]:
    """Every open session of this provider, oldest first."""
    with _lock:
        return [session.state() for session in list(_sessions.values())]


def add_listener(listener: Listener) -> None:
    """Call `listener` with a "session" event for each open session, and then with every event.

    It is called on the thread that opens or runs the session.
    """
    with _lock:
        _listeners.append(listener)
        for session in list(_sessions.values()):
            session.listeners_changed()
            _deliver(listener, Event("session", session.id, session.state()))


def remove_listener(listener: Listener) -> None:
    with _lock:
        _listeners[:] = [other for other in _listeners if other != listener]
        for session in list(_sessions.values()):
            session.listeners_changed()


def has_listeners() -> bool:
    return bool(_listeners)


def opened(session: Source) -> None:
    with _lock:
        if session.id not in _sessions:
            _sessions[session.id] = session
            session.listeners_changed()
            if _listeners:
                emit(Event("session", session.id, session.state()))


def closed(session: Source) -> None:
    with _lock:
        if _sessions.pop(session.id, None):
            emit(Event("close", session.id))


def emit(event: Event) -> None:
    with _lock:
        listeners = list(_listeners)
    for listener in listeners:
        _deliver(listener, event)


def _deliver(listener: Listener, event: Event) -> None:
    try:
        listener(event)
    except Exception:  # Watching must not change what is watched.
        logging.getLogger("qnn_ep").exception("a listener failed on %s", event.kind)
