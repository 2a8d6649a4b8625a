"""Decide whether a session is recorded, and where to. Cheap to import."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from qnn_ep.errors import InputError, QnnWarning
from qnn_ep.saver import native
from qnn_ep.saver.destination import Destination, failure_as_warning, lock, render_dump

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

VARIABLE = "ORT_UNIT_TEST_ENABLE_QNN_SAVER"
DEFAULT_FOLDER = "saver_output"

# Called whenever a block begins or ends, so that open sessions can ask `late_provider`.
on_change: list[Callable[[], None]] = []

_blocks: list[Destination] = []
_by_folder: dict[Path, Destination] = {}
_kept_until_exit: set[Path] = set()


def variable_mode() -> Literal["off", "dry", "live"]:
    text = os.environ.get(VARIABLE, "").strip().lower()
    if text == "live":
        return "live"
    if text and not re.fullmatch(r"[+-]?[0-9]+", text):
        raise InputError(f"{VARIABLE} must be 0, another integer or 'live', not {text!r}")
    return "dry" if text.strip("+-0") else "off"


class Recording:
    """One session's part in a dump. Its QNN calls go through the QnnInterface_t at `address`.

    They then pass `through` the session's earlier recording, so that its dump misses no run.
    """

    def __init__(
        self,
        destination: Destination,
        library: Path | None,
        options: Mapping[str, str],
        through: Recording | None = None,
    ) -> None:
        self.destination = destination
        self.computes = destination.computes
        self.address: int = destination.join(library, through.address if through else 0, options)
        self._through, self._holders, self._is_closed = through, 1, False
        if through:
            through._holders += 1

    def close(self) -> None:
        """Call once the session's QNN objects are freed. Writes the C file when it is due."""
        if self.destination.is_inherited:
            return
        with lock:
            was_closed, self._is_closed = self._is_closed, True
            if not was_closed:
                self._release()

    def _release(self) -> None:
        self._holders -= 1
        if self._holders:
            return
        self.destination.leave(self.address)
        if self._through:
            self._through._release()
        if not self.destination.in_use:
            _wind_up(self.destination)


def _wind_up(destination: Destination) -> None:
    """Save or finish a dump whose last session has closed. `record` finishes its own."""
    for folder in [key for key, value in _by_folder.items() if value is destination]:
        with failure_as_warning():
            if folder in _kept_until_exit:
                destination.save()
            else:
                _by_folder.pop(folder).finish()


def _absolute(folder: str | os.PathLike[str]) -> Path:
    return Path(folder).expanduser().resolve()


def _current_block() -> Destination | None:
    """The newest block of this thread, or else of any."""
    blocks = [block for block in _blocks if not block.is_inherited]
    own = [block for block in blocks if block.thread == threading.get_ident()]
    return (own or blocks)[-1] if blocks else None


def _destination_at(folder: Path, *, computes: bool, until_exit: bool) -> Destination:
    for block in _blocks:
        if block.folder == folder and not block.is_inherited:
            return block
    known = _by_folder.get(folder)
    if known and not known.is_inherited:
        is_intact = known.dump and (known.folder / "trace.jsonl").exists()
        if is_intact and known.computes == computes and not known.finished:
            return known
        known.finish(discard=not is_intact)
    keep_existing = os.environ.get("QNN_EP_RECORD_KEEP") == "1"
    destination = Destination(folder, computes=computes, keep_existing=keep_existing)
    destination.open()
    _by_folder[folder] = destination
    (_kept_until_exit.add if until_exit else _kept_until_exit.discard)(folder)
    return destination


def _choose_destination(saver_dir: Path | None) -> Destination | None:
    mode, commanded = variable_mode(), os.environ.get("QNN_EP_RECORD_DIR")
    if saver_dir is not None:
        return _destination_at(_absolute(saver_dir), computes=mode != "dry", until_exit=False)
    if block := _current_block():
        return block
    if mode == "off" and not commanded:
        return None
    folder = _absolute(commanded or DEFAULT_FOLDER)
    return _destination_at(folder, computes=mode != "dry", until_exit=True)


def is_recorder(library: Path | None) -> bool:
    return library is not None and library.name == native.recorder_path().name


def recorded_provider(
    backend_library: Path | None, *, saver_dir: Path | None, options: Mapping[str, str]
) -> Recording | None:
    """The recording of a session that is being created, or None."""
    if is_recorder(backend_library):
        return None
    with lock:
        destination = _choose_destination(saver_dir)
        if destination is None:
            return None
        is_first = not destination.has_warned
        recording = Recording(destination, backend_library, options)
        destination.has_warned = True
    if is_first and not recording.computes:
        warnings.warn(
            f"{VARIABLE} is set: QNN calls are recorded to {destination.folder}, nothing is"
            " computed, and outputs are zeros. Set it to 'live' to compute as well.",
            QnnWarning,
            stacklevel=2,
        )
    return recording


def late_provider(
    backend_library: Path | None,
    *,
    options: Mapping[str, str],
    own: Recording | None,
    late: Recording | None,
) -> Recording | None:
    """Where an open session's runs belong now: in `late` still, in a new recording, or nowhere new.

    `own` is the recording that it was created with, and `late` the last answer of this function.
    """
    if backend_library is None or is_recorder(backend_library) or (own and not own.computes):
        return None
    with lock:
        blocks = [block for block in _blocks if block.computes and not block.is_inherited]
        home = next((r.destination for r in (late, own) if r and r.destination in blocks), None)
        if home:  # A block of another thread does not take the session away.
            blocks = [block for block in blocks if block.thread == home.thread]
        if not blocks or (own and own.destination is blocks[-1]):
            return None
        if late and late.destination is blocks[-1]:
            return late
        through = own if own and not own.destination.finished else None
        return Recording(blocks[-1], backend_library, options, through)


def _vacate(folder: Path) -> None:
    """Drop the dump that an environment variable began in `folder`, if no session uses it."""
    earlier = _by_folder.get(folder)
    if earlier and not earlier.in_use:
        _by_folder.pop(folder).finish(discard=True)


def _announce_change() -> None:
    for hook in list(on_change):
        hook()


@contextlib.contextmanager
def block(destination: Destination) -> Iterator[None]:
    """Send all sessions to `destination` meanwhile. The caller finishes it."""
    with lock:
        _vacate(destination.folder)
        _blocks.append(destination)
    try:
        _announce_change()
        yield
    finally:
        with lock:
            _blocks.remove(destination)
        _announce_change()


def _limit(name: str, value: int | None) -> int:
    if value is not None and not (isinstance(value, int) and 0 < value < 2**64):
        raise InputError(f"{name} must be a positive integer, not {value!r}")
    return value or 0


@contextlib.contextmanager
def record(
    folder: str | os.PathLike[str], *, max_runs: int | None = None, max_bytes: int | None = None
) -> Iterator[Path]:
    """Record the QNN calls of all sessions, new or already open, into `folder`.

    Replaces the dump that is there, and gives the folder that is used. The recording ends early
    after `max_runs` runs of a graph (default 10,000), or when the runs would take more than
    `max_bytes` (default 1 GiB). Raises InputError if the dump cannot be written in full.
    """
    destination = Destination(
        _absolute(folder),
        computes=variable_mode() != "dry",
        max_runs=_limit("max_runs", max_runs),
        max_bytes=_limit("max_bytes", max_bytes),
    )
    gc.collect()  # Or a dropped session that is in a cycle leaves its weights in the dump.
    with lock:
        _vacate(destination.folder)
        destination.open()
    try:
        with block(destination):
            yield destination.folder
    except BaseException:
        with failure_as_warning(), lock:  # The error that is being debugged comes first.
            destination.finish()
        raise
    with lock:
        destination.finish()


def _default_destination() -> Destination | None:
    folder = _absolute(os.environ.get("QNN_EP_RECORD_DIR") or DEFAULT_FOLDER)
    return _current_block() or _by_folder.get(folder)


def is_on() -> bool:
    """Whether a session created now is recorded without asking for it."""
    with lock:
        current = _current_block()
    return bool(current or variable_mode() != "off" or os.environ.get("QNN_EP_RECORD_DIR"))


def computes() -> bool:
    """Whether a session created now gives real outputs."""
    with lock:
        current = _current_block()
    return current.computes if current else variable_mode() != "dry"


def store_expected(name: str, values: ArrayLike, *, rtol: float = 0.0, atol: float = 0.0) -> None:
    """Have a replay check the output `name` of the latest recorded run against `values`."""
    from qnn_ep.saver.writer import append_expected

    with lock:
        destination = _default_destination()
        if destination is None or destination.dump is None:
            raise InputError("nothing has been recorded, so no output can be expected")
        append_expected(destination.dump, name, values, rtol, atol)
        if destination not in _blocks and not destination.in_use:
            destination.save()


def get_recorder_path() -> str:
    """A QNN backend library that records its client's calls and forwards them to a real backend.

    The variable QNN_EP_RECORD_BACKEND names that backend; this sets it to HTP if it is unset.
    QNN_EP_RECORD_DIR names the folder (default ./saver_output). `qnn-ep record` sets both.
    """
    from qnn_ep.backend.discovery import find_backend

    if not os.environ.get("QNN_EP_RECORD_BACKEND"):
        with contextlib.suppress(InputError):  # The recorder itself reports a missing backend.
            os.environ["QNN_EP_RECORD_BACKEND"] = str(find_backend("htp"))
    atexit.unregister(_render_exported)
    atexit.register(_render_exported, os.getpid())
    return str(native.recorder_path())


def _render_exported(process: int) -> None:
    if os.getpid() == process and (dump := native.Dump.exported()):
        dump.stop()
        with failure_as_warning():
            render_dump(dump)


@atexit.register
def _finish_all() -> None:
    for destination in [*_by_folder.values(), *_blocks]:
        if not destination.is_inherited:
            with failure_as_warning(), lock:
                destination.finish()
