"""The folder that `fault_dir` names, which gets a dump for each fault of the backend."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager

from qnn_ep.backend.backend import Backend
from qnn_ep.errors import InputError
from qnn_ep.ir.graph import Graph
from qnn_ep.provider.connection import Connection
from qnn_ep.saver import recording
from qnn_ep.saver.destination import Destination, lock

_LONGEST_NAME = 60


def dump_failed_build(connection: Connection, graph: Graph, label: str) -> None:
    with new_dump(connection, label) as (backend, _):
        backend.compile(graph, "fault")


@contextmanager
def new_dump(connection: Connection, label: str) -> Iterator[tuple[Backend, Destination]]:
    """A backend that only records, and so cannot crash. No earlier dump is replaced."""
    folder = connection.backend.options.fault_dir
    assert folder
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", label).strip("_")[-_LONGEST_NAME:]
    path = next(p for n in itertools.count(1) if not (p := folder / f"{n}_{stem}").exists())
    destination = Destination(path.absolute(), computes=False)
    try:
        with lock:
            recorder = recording.Recording(destination, connection.backend.library.path, {})
    except InputError as error:
        raise InputError(f"fault_dir: {error}") from None
    try:
        backend = connection.dry_backend(recorder)
        with backend.selected():
            yield backend, destination
    finally:
        with lock:
            destination.finish()
    connection.fault_dumps.append(path)
