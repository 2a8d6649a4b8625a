"""Sends the sessions of an application to the NPU, although it asks for other providers."""

from __future__ import annotations

import os
import shlex
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from qnn_ep import _native, api
from qnn_ep.errors import OptionError
from qnn_ep.options import options_as_text, parse_options
from qnn_ep.provider.events import SessionState
from qnn_ep.tools.results import percent, table

if TYPE_CHECKING:
    from qnn_ep.provider.session import Session

VARIABLE = "QNN_EP_OPTIONS"


class Accelerated:
    """What `accelerate` has sent to the NPU. As text it is a table."""

    def __init__(self) -> None:
        self._sessions: list[Session | SessionState] = []  # A closed one leaves its last state.
        self._left_alone: list[tuple[str, str]] = []

    @property
    def sessions(self) -> list[SessionState]:
        """Oldest first, with those that have been closed."""
        return [x if isinstance(x, SessionState) else x.state() for x in self._sessions]

    def _add(self, opened: ort.InferenceSession) -> None:
        self._sessions.append(provider := api.provider_of(opened))

        def keep_state(place: int = len(self._sessions) - 1) -> None:
            self._sessions[place] = provider.state()

        weakref.finalize(opened, keep_state).atexit = False

    def __str__(self) -> str:
        rows: list[tuple[object, ...]] = [
            (percent(_share(x)), x.compilations, len(x.repairs), _name(x.model_path))
            for x in self.sessions
        ]
        rows += [("-", "-", "-", f"{name}, left alone: {why}") for name, why in self._left_alone]
        if not rows:
            return "No ONNX Runtime session was opened in this process."
        return "\n".join(table(("Nodes on the NPU", "Compilations", "Repairs", "Model"), rows, 3))


def _share(state: SessionState) -> float:
    on_npu = len({node for partition in state.partitions for node in partition.nodes})
    return on_npu / (on_npu + len(state.cpu_nodes) or 1)


def _name(model: object) -> str:
    return Path(model).name if isinstance(model, str | os.PathLike) else "(from memory)"


@contextmanager
def accelerate(*, summary: bool = True, **options: object) -> Iterator[Accelerated]:
    """Every `onnxruntime.InferenceSession` that is opened inside, on any thread, uses the NPU.

    The keywords are provider options, and override those in the variable QNN_EP_OPTIONS. With
    `summary`, the end of the block prints a table of the sessions to standard error.
    """
    given = options_as_text(_from_environment() | options)
    parse_options(given)  # So that a bad one is not left to the application to swallow.
    found, original = Accelerated(), ort.InferenceSession.__init__

    @wraps(original)
    def open_session(
        self: Any, path_or_bytes: Any, sess_options: Any = None, *providers: Any, **keywords: Any
    ) -> None:
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("qnn_ep.")
        if is_ours or (why := _why_not(sess_options)):
            found._left_alone += [] if is_ours else [(_name(path_or_bytes), why)]
            return original(self, path_or_bytes, sess_options, *providers, **keywords)  # type: ignore[no-any-return]
        others = {k: x for k, x in keywords.items() if k not in ("providers", "provider_options")}
        api.register()
        api.open_with(partial(construct, self, others), path_or_bytes, sess_options, given)
        return found._add(self)

    def construct(self: Any, keywords: Mapping[str, Any], *arguments: Any, **more: Any) -> Any:
        original(self, *arguments, **{**keywords, **more})
        return self

    ort.InferenceSession.__init__ = open_session
    try:
        yield found
    finally:
        ort.InferenceSession.__init__ = original
        if summary:
            print(f"qnn_ep:\n{found}", file=sys.stderr)


def _why_not(settings: ort.SessionOptions | None) -> str:
    if _native.is_forked_child():
        return "a forked process cannot use the NPU"
    if settings and settings.optimized_model_filepath:
        return "the session is to save its optimized model"
    if settings and settings.has_providers() and not api.has_provider(settings):
        return "its options name a provider already"
    return ""


def _from_environment() -> dict[str, str]:
    """As in `soc_model=SM8650 cache_dir='my cache'`. A backslash is an ordinary character."""
    words = shlex.shlex(os.environ.get(VARIABLE, ""), posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""
    try:
        return dict(word.split("=", 1) for word in words)
    except ValueError:
        raise OptionError(f"{VARIABLE} must hold words of the form KEY=VALUE") from None
