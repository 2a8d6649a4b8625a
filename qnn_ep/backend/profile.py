"""The backend's profile events, and Qualcomm's CSV format for them."""

from __future__ import annotations

import csv
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from qnn_ep._util.text import spreadsheet_safe
from qnn_ep.backend.executable import Executable
from qnn_ep.errors import InputError

LEVELS = {"off": 0, "basic": 1, "detailed": 2, "optrace": 2}
ESTIMATED_CYCLES, UNCOSTED_OPS = 2006, 2017  # Types of event.
CSV_HEADER = (
    "Msg Timestamp", "Message", "Time", "Unit of Measurement", "Timing Source", "Event Level",
    "Event Identifier",
)  # fmt: skip
_KINDS = {
    100: "INIT", 300: "FINALIZE", 400: "EXECUTE", 404: "NODE", 405: "EXECUTE QUEUE WAIT",
    406: "EXECUTE PREPROCESS", 407: "EXECUTE DEVICE", 408: "EXECUTE POSTPROCESS", 500: "DE-INIT",
}  # fmt: skip
_UNITS = {1: "US", 2: "BYTES", 3: "CYCLES", 4: "COUNT", 5: "OBJECT"}
_file_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class Event:
    graph: str  # The name of the executable.
    depth: int  # An event follows its parent, one level deeper.
    type: int
    unit: str
    value: int
    identifier: str

    @property
    def kind(self) -> str:
        return _KINDS.get(self.type, "BACKEND")


def take_events(executable: Executable) -> list[Event]:
    """The events of every finalize and run since the last call."""
    return [
        Event(executable.name, depth, kind, _UNITS.get(unit, "BACKEND"), value, identifier)
        for depth, kind, unit, value, identifier in executable.graph.take_events()
    ]


def append_csv(path: Path, events: Iterable[Event]) -> None:
    try:
        with _file_lock, path.open("a", newline="", encoding="utf-8") as file:
            rows = csv.writer(file, lineterminator="\n")
            if file.tell() == 0:
                rows.writerow(CSV_HEADER)
            for e in events:
                level = "SUB-EVENT" if e.depth else "ROOT"
                name = spreadsheet_safe(e.identifier) or "NULL"
                rows.writerow((0, e.kind, e.value, e.unit, "BACKEND", level, name))
    except OSError as error:
        raise InputError(f"cannot write profiling_file_path '{path}': {error.strerror}") from None
