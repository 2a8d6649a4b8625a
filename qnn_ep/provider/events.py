"""The state of the open sessions, and listeners to what they do."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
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
    compilations: int = 0  # Of graphs so far, without those loaded from a cache or a file.
    checks: int = 0  # The runs of graphs that have been compared with the CPU provider.
    # What to add to the provider's options, so that a session starts out repaired.
    repair_options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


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


@dataclass(eq=False)
class _Subscription:
    listener: Listener
    # By session. While the listener is being told of a session, that session's events wait here.
    waiting: dict[int, list[Event]] = field(default_factory=dict)


# Never held while a listener is called: that may wait for a thread which is calling us.
_lock = threading.RLock()
_sessions: dict[int, Source] = {}
_subscriptions: list[_Subscription] = []


def state() -> list[SessionState]:
    """Every open session of this provider, oldest first."""
    return [session.state() for session in list(_sessions.values())]


def add_listener(listener: Listener) -> None:
    """Call `listener` with a "session" event for each open session, and then with every event.

    It is called on the thread that opens or runs the session.
    """
    with _lock:
        sessions = list(_sessions.values())
        subscription = _Subscription(listener, {session.id: [] for session in sessions})
        _subscriptions.append(subscription)
        for session in sessions:
            session.listeners_changed()
    for session in sessions:
        _introduce(subscription, session)


def remove_listener(listener: Listener) -> None:
    with _lock:
        _subscriptions[:] = [each for each in _subscriptions if each.listener != listener]
        for session in list(_sessions.values()):
            session.listeners_changed()


def has_listeners() -> bool:
    return bool(_subscriptions)


def opened(session: Source) -> None:
    with _lock:
        if session.id in _sessions:
            return
        _sessions[session.id] = session
        session.listeners_changed()
        subscriptions = list(_subscriptions)
        for subscription in subscriptions:
            subscription.waiting[session.id] = []
    for subscription in subscriptions:
        _introduce(subscription, session)


def closed(session: Source) -> None:
    with _lock:
        was_open, subscriptions = _sessions.pop(session.id, None), list(_subscriptions)
    if was_open:
        _send(Event("close", session.id), subscriptions)


def emit(event: Event) -> None:
    _send(event, list(_subscriptions))


def _send(event: Event, subscriptions: list[_Subscription]) -> None:
    for subscription in subscriptions:
        with _lock:
            if event.session_id in subscription.waiting:
                subscription.waiting[event.session_id].append(event)
                continue
        _deliver(subscription.listener, event)


def _introduce(subscription: _Subscription, session: Source) -> None:
    event = Event("session", session.id, session.state())
    while True:
        _deliver(subscription.listener, event)
        with _lock:
            if not subscription.waiting[session.id]:
                del subscription.waiting[session.id]
                return
            event = subscription.waiting[session.id].pop(0)


def _deliver(listener: Listener, event: Event) -> None:
    try:
        listener(event)
    except Exception:  # Watching must not change what is watched.
        logging.getLogger("qnn_ep").exception("a listener failed on %s", event.kind)
