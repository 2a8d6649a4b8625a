"""Checking the files that users give us, and writing ours whole or not at all."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from qnn_ep._util.scratch import on_termination
from qnn_ep.errors import InputError

# The files whose content goes into another. None is data from memory, which counts as private.
Sources: TypeAlias = Iterable[Path | None]
PRIVATE: Sources = (None,)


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


def permitted_mode(path: Path, sources: Sources) -> int:
    """The most that `path` may permit, if none may read it who cannot read all the sources."""
    folder, mode = path.resolve().parent, 0o777
    home = next(each for each in (folder, *folder.parents) if os.path.exists(each)).stat()  # noqa: PTH110
    group = home.st_gid if home.st_mode & stat.S_ISGID else getattr(os, "getegid", int)()
    for source in sources:
        if source is None:
            return 0o700
        # A folder that holds both protects both.
        gates = [(f, 0o011) for f in source.resolve().parents if not folder.is_relative_to(f)]
        for gate, needed in ((source, 0o044), *gates):
            with suppress(OSError):
                status = gate.stat()
                granted = status.st_mode & needed
                if not granted & 0o007:
                    mode &= 0o770
                if not granted & (0o070 if status.st_gid == group else 0o007):
                    mode &= 0o707
    return mode


def put_in_place(written: Path, path: Path, sources: Sources = ()) -> None:
    """Move a finished file to `path`, as if `atomic_write` had written it."""
    with atomic_write(path, sources) as partial:
        _set_mode(written, _mode(partial))
        try:
            written.replace(partial)
        except OSError:  # It is on another file system.
            shutil.copyfile(written, partial)


@contextmanager
def atomic_write(path: Path, sources: Sources = ()) -> Iterator[Path]:
    """Yield an empty file, whose content goes to `path` if the block succeeds.

    It is at no time more readable than the sources. Apart from that, a file that is replaced keeps
    its mode. A link or a special file stays, and gets the content.
    """
    try:
        special, permitted = is_special(path), permitted_mode(path, sources)
        folder = Path(tempfile.gettempdir()) if special else path.resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{path.name}.{os.urandom(4).hex()}.partial"
        with on_termination(partial.unlink):
            try:
                partial.touch(0o600 if special else _mode(path) & permitted | 0o600, exist_ok=False)
                mode = _mode(path, _mode(partial)) & permitted
                yield partial
                if special:
                    with partial.open("rb") as source, path.open("wb") as sink:
                        shutil.copyfileobj(source, sink)
                else:
                    _set_mode(partial, mode)
                    partial.replace(path.resolve())
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror}") from None


def restrict(path: Path, sources: Sources) -> None:
    """For a file that another program has written from the sources."""
    _set_mode(path, _mode(path) & permitted_mode(path, sources))


def _mode(path: Path, default: int = 0o666) -> int:
    try:
        return path.stat().st_mode & 0o777
    except FileNotFoundError:
        return default


def _set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # Some file systems have no modes.
        path.chmod(mode)


def refuse_overwriting(outputs: Iterable[Path | None], read: Callable[[], Iterable[Path]]) -> None:
    """`read` lists the files that a command reads. It is asked only if an output exists."""
    if existing := [path for path in outputs if path and path.is_file()]:
        for source in filter(Path.is_file, read()):
            for path in filter(source.samefile, existing):
                raise InputError(
                    f"writing '{path}' would overwrite '{source}', which is being read"
                )
