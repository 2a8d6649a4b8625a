"""Keeps the folder that `cache_dir` names within its limit. Other files in it are left alone."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from pathlib import Path

_ENTRY = re.compile(r"[0-9a-f]{64}\.(qnn|outline)")
_PARTIAL = re.compile(rf"\.{_ENTRY.pattern}\.[0-9a-f]+\.partial")
# A partial file that has not grown for this long was left by a process that died.
_ABANDONED_SECONDS = 3600


def mark_used(entry: Path) -> None:
    """A read-only cache stays usable."""
    with suppress(OSError):
        os.utime(entry)


def tidy(newest: Path, limit_bytes: int) -> None:
    """Delete abandoned partial files, and the least recently used entries but for `newest`.

    Other processes may do the same at once, so any file can be gone.
    """
    entries, abandoned = [], time.time() - _ABANDONED_SECONDS
    for path in newest.parent.iterdir():
        with suppress(OSError):
            status = path.stat()
            if _ENTRY.fullmatch(path.name):
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif _PARTIAL.fullmatch(path.name) and status.st_mtime < abandoned:
                path.unlink()
    excess = sum(size for _, size, _ in entries) - limit_bytes
    for _, size, path in sorted(entries):
        if excess > 0 and path != newest:
            with suppress(OSError):  # Windows keeps a file that a session has open.
                path.unlink(missing_ok=True)
                excess -= size
