"""Keeps bytes that are seldom needed out of memory."""

from __future__ import annotations

import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable
from typing import IO, Any

from qnn_ep.errors import InputError

_WORTH_A_FILE = 1 << 20  # In bytes. A process may have only so many files open.


def mapper(file: IO[bytes]) -> Callable[[], memoryview]:
    """A function that maps the file. It keeps the file open, so deleting that does no harm."""

    def read() -> memoryview:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    weakref.finalize(read, file.close)
    return read


def spill(chunks: Iterable[Any], size: int) -> Callable[[], memoryview]:
    """A function that gives the buffers back, joined. `size` is roughly their total."""
    if size < _WORTH_A_FILE:
        joined = b"".join(chunks)
        return lambda: memoryview(joined)
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the function.
        read = mapper(file)
        file.writelines(chunks)
        file.flush()
    except OSError as error:
        raise InputError(
            f"cannot write {size >> 20} MiB to a temporary file: {error.strerror}; "
            "set TMPDIR to a folder with room"
        ) from None
    return read
