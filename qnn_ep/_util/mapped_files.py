"""Gives back the memory of a model's mapped weights while this process has no use for them."""

from __future__ import annotations

import ctypes
import mmap
import re
from collections.abc import Iterable
from pathlib import Path

_MAPPINGS = Path("/proc/self/smaps")
# The addresses, the file, and how much of it has been written to.
_MAPPING = re.compile(r"^(\w+)-(\w+) \S+ \S+ \S+ \d+ +(/.*)\n(?:.*\n)*?Anonymous: +(\d+)", re.M)


def drop_pages(files: Iterable[Path]) -> None:
    """Only on Linux. Whoever reads them again gets them from the file."""
    if not (names := {str(file.resolve()) for file in files}) or not _MAPPINGS.exists():
        return
    for start, stop, name, written in _MAPPING.findall(_MAPPINGS.read_text(errors="replace")):
        if name in names and written == "0":
            span = ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(stop, 16) - int(start, 16))
            ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)
