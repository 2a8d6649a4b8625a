"""Checking the files that users give us, and writing ours whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qnn_ep.errors import InputError


def not_a_model_reason(head: bytes) -> str | None:
    """What a failed download has left in place of a binary file, going by its first bytes."""
    text = head[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        return "is empty"
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself; run `git lfs pull`"
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<?xml")):
        return "is an HTML or XML page, not the file itself; download the raw file"
    return None


def check_readable(path: Path, what: str) -> None:
    try:
        with path.open("rb") as file:
            problem = not_a_model_reason(file.read(256))
    except OSError as error:
        raise InputError(f"cannot read the {what} '{path}': {error.strerror}") from None
    if problem:
        raise InputError(f"the {what} '{path}' {problem}")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a path to write, which replaces `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror}") from None
