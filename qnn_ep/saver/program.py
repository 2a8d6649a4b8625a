"""A trace as the tables of native/replay/program.h, for the C file and the worker alike."""

from __future__ import annotations

import dataclasses
from typing import Any

from qnn_ep.saver.trace import Blob, Call, Tensor, Trace

NEVER_RETURNED = -1

# Plain dicts and lists, keyed by the C field names. Fields that are zero are left out.
Program = dict[str, Any]


class _Tables:
    def __init__(self) -> None:
        self.blobs: dict[Blob, int] = {}
        self.tensors: dict[Tensor, int] = {}
        self.tensor_rows: list[dict[str, Any]] = []

    def lower(self, value: Any) -> Any:
        if isinstance(value, Blob):
            return self.blobs.setdefault(value, len(self.blobs) + 1)
        if isinstance(value, Tensor):
            if value not in self.tensors:
                self.tensor_rows.append(self.row(value))
                self.tensors[value] = len(self.tensor_rows)
            return self.tensors[value]
        if isinstance(value, tuple):
            return [self.lower(item) for item in value]
        return self.row(value) if dataclasses.is_dataclass(value) else value

    def row(self, record: Any) -> dict[str, Any]:
        values = ((name, getattr(record, name)) for name in record.__slots__)
        row = {name: self.lower(value) for name, value in values if value or value == ""}
        if isinstance(record, Call) and record.status is None:
            row["status"] = NEVER_RETURNED
        return row


def make_program(trace: Trace) -> Program:
    tables = _Tables()
    calls = [tables.row(call) for call in trace.calls]
    blobs = [
        {"offset": blob.offset, "size": blob.size, "checksum": blob.checksum}
        if blob.content is None
        else {"size": blob.size, "bytes": blob.content}
        for blob in tables.blobs
    ]
    return {
        "libraries": [
            {"backend_id": library.backend_id, "computes": int(library.computes)}
            for library in trace.libraries
        ],
        "blobs": [{}, *blobs],  # Index 0 means none.
        "tensors": [{}, *tables.tensor_rows],
        "calls": calls,
        "notes": trace.notes(),
        "write_failed": int(trace.write_failed),
    }
