"""One folder that this process records into, shared by the sessions that go there."""

from __future__ import annotations

import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from qnn_ep.errors import InputError, QnnWarning
from qnn_ep.ir.target import BACKEND_IDS
from qnn_ep.saver import native

# Re-entrant, because collecting garbage may close a session at any point.
lock = threading.RLock()
# Writing the C file reads all of the trace. A longer one is rendered each time that it has doubled,
# and at the end, which keeps the work linear in the number of sessions.
_ALWAYS_RENDERED_BYTES = 1 << 16


def render_dump(dump: native.Dump) -> None:
    from qnn_ep.saver.reader import read_trace
    from qnn_ep.saver.render import render

    dump.raise_if_incomplete()
    render(read_trace(dump.folder))


class Destination:
    """The dump is opened on first use. Callers hold `lock`."""

    def __init__(
        self,
        folder: Path,
        *,
        computes: bool,
        max_runs: int = 0,
        max_bytes: int = 0,
        keep_existing: bool = False,
    ) -> None:
        self.folder, self.computes = folder, computes
        self.dump: native.Dump | None = None
        self.finished = self.has_warned = False
        self.thread = threading.get_ident()
        self._process = os.getpid()
        self._max_runs, self._max_bytes, self._keep_existing = max_runs, max_bytes, keep_existing
        self._channels: dict[tuple[Path | None, int, int], int] = {}
        self._users: Counter[int] = Counter()
        self._rendered_bytes = 0

    @property
    def is_inherited(self) -> bool:
        """Whether this belongs to the process that ours was forked from."""
        return os.getpid() != self._process

    @property
    def in_use(self) -> bool:
        return bool(self._channels)

    def open(self) -> native.Dump:
        if self.dump is None:
            self.dump = native.Dump.open(
                self.folder,
                max_runs=self._max_runs,
                max_bytes=self._max_bytes,
                keep_existing=self._keep_existing,
            )
            wanted, self.folder = self.folder, self.dump.folder
            if self.folder != wanted and not self._keep_existing:
                message = f"another recording is using {wanted}, so this one goes to {self.folder}"
                warnings.warn(message, QnnWarning, stacklevel=2)
        return self.dump

    def join(self, library: Path | None, through: int, options: Mapping[str, str]) -> int:
        """The address of the provider for one more session."""
        dump = self.open()
        kind = str(options.get("backend_type", "")).strip().lower()
        backend_id = 0 if library else BACKEND_IDS.get(kind, BACKEND_IDS["htp"])
        key = library, through, backend_id
        if key not in self._channels:
            self._channels[key] = dump.open_channel(library, through, self.computes, backend_id)
        address = self._channels[key]
        self._users[address] += 1
        dump.append({"session": {str(name): str(value) for name, value in options.items()}})
        return address

    def leave(self, address: int) -> None:
        self._users[address] -= 1
        if not self._users[address]:
            self._channels = {key: used for key, used in self._channels.items() if used != address}
            native.close_channel(address)

    def save(self) -> None:
        """Make the trace whole, and write the C file if that is due. More sessions may follow."""
        if self.dump and not self.finished:
            self.dump.seal()
            self.dump.raise_if_incomplete()
            trace = self.folder / "trace.jsonl"
            size = trace.stat().st_size if trace.exists() else 0
            if size < _ALWAYS_RENDERED_BYTES or size >= 2 * self._rendered_bytes:
                self._rendered_bytes = size
                render_dump(self.dump)

    def finish(self, *, discard: bool = False) -> None:
        """Stop recording, write the C file and give up the folder. Open sessions run on."""
        was_finished, self.finished = self.finished, True
        if self.dump is None or was_finished or self.is_inherited:
            return
        try:
            self.dump.stop()
            if not discard:
                render_dump(self.dump)
        finally:
            self.dump.release(discard=discard)


@contextmanager
def failure_as_warning() -> Iterator[None]:
    """For a failure where none can be raised: in a session's destructor, or at exit."""
    try:
        yield
    except InputError as error:
        warnings.warn(str(error), QnnWarning, stacklevel=2)
