"""Checking the files that users give us, and writing ours whole or not at all."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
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


def check_writable(path: Path) -> None:
    """So that long work does not end in this error."""
    if path.is_dir():
        raise InputError(f"'{path}' is a folder; give the name of a file")
    if not is_special(path):
        try:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            raise InputError(f"cannot write '{path}': {error.strerror}") from None


def is_special(path: Path) -> bool:
    """Whether it is a FIFO, a device or a socket, or a link to one."""
    return path.exists() and not path.is_file() and not path.is_dir()


def put_in_place(written: Path, path: Path) -> None:
    """Move a finished file to `path`. A link or a special file stays, and gets the content."""
    if is_special(path):
        with written.open("rb") as source, path.open("wb") as sink:
            shutil.copyfileobj(source, sink)
    elif path.is_symlink() and written.parent != path.resolve().parent:
        with atomic_write(path) as partial:  # The link may lead to another file system.
            shutil.copyfile(written, partial)
    else:
        written.replace(path.resolve())


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a path to write, whose content goes to `path` if the block succeeds."""
    try:
        folder = Path(tempfile.gettempdir()) if is_special(path) else path.resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{path.name}.{os.urandom(4).hex()}.partial"
        try:
            yield partial
            put_in_place(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror}") from None


def refuse_overwriting(outputs: Iterable[Path | None], read: Callable[[], Iterable[Path]]) -> None:
    """`read` lists the files that a command reads. It is asked only if an output exists."""
    if existing := [path for path in outputs if path and path.is_file()]:
        for source in filter(Path.is_file, read()):
            for path in filter(source.samefile, existing):
                raise InputError(
                    f"writing '{path}' would overwrite '{source}', which is being read"
                )
