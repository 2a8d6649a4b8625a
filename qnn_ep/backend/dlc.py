"""Qualcomm's DLC container: a graph written as one, and context binaries read from one."""

from __future__ import annotations

import ctypes
import io
import os
import struct
import zipfile
from pathlib import Path

from qnn_ep import _native
from qnn_ep._util.files import PRIVATE, atomic_write
from qnn_ep.backend.calls import Refused, build
from qnn_ep.backend.executable import Binary, graph_calls
from qnn_ep.backend.library import Library
from qnn_ep.errors import BackendError, InputError
from qnn_ep.ir.graph import Graph

_CUSTOM, _SERIALIZATION, _FLAT_BUFFER = 0, 1, 1
_ZIP = b"PK\x03\x04"
_ZIP_HEADER = struct.Struct("<26x2H")
_CONTEXT_RECORD = "htp.cache."


def write_dlc(library: Library, graph: Graph, name: str, folder: Path) -> None:
    """`library` is the IR backend, which writes a graph down when it is finalized."""
    with atomic_write(folder / f"{name}.dlc", PRIVATE) as partial:
        path = ctypes.create_string_buffer(os.fsencode(partial))
        config = struct.pack("<I4xI4xQ", _SERIALIZATION, _FLAT_BUFFER, ctypes.addressof(path))
        context = _native.Context(_native.Device(library.backend, []), [], None)
        try:
            build(_native.Graph(context, name, [(_CUSTOM, config)], 0, False), graph_calls(graph))
        except Refused as refusal:
            raise BackendError(f"cannot write '{name}' as a DLC: {refusal.args[0]}") from None


def is_container(binary: Binary) -> bool:
    """Qualcomm's provider writes one for several chips. The backend picks its own binary."""
    return binary[: len(_ZIP)] == _ZIP


def chips_in(container: Binary) -> list[str]:
    return [each.filename.split(".")[2].upper() for each in _records(container)]


def described_part(binary: Binary) -> Binary:
    """A context binary with the graphs' inputs and outputs, which are alike for all chips."""
    if not is_container(binary):
        return binary
    record = _records(binary)[0]
    # The container's checksums are not valid, so `zipfile` would refuse to read it.
    name_size, extra_size = _ZIP_HEADER.unpack_from(binary, record.header_offset)
    start = record.header_offset + _ZIP_HEADER.size + name_size + extra_size
    return memoryview(binary)[start : start + record.file_size]


def _records(container: Binary) -> list[zipfile.ZipInfo]:
    try:
        members = zipfile.ZipFile(io.BytesIO(container)).infolist()
    except zipfile.BadZipFile as error:
        raise InputError(
            f"the container of context binaries is truncated or damaged: {error}"
        ) from None
    if not (found := [each for each in members if each.filename.startswith(_CONTEXT_RECORD)]):
        raise InputError("the DLC has no context binary for HTP")
    return found
