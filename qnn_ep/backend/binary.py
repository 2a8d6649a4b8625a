"""Context binaries that users have stored, and what can be wrong with one."""

from __future__ import annotations

import mmap
import re
from collections.abc import Callable
from pathlib import Path

from qnn_ep import _native
from qnn_ep._util.files import check_readable
from qnn_ep.backend import dlc
from qnn_ep.backend.backend import Backend
from qnn_ep.backend.discovery import find_system_library
from qnn_ep.backend.executable import Binary, Executable
from qnn_ep.backend.status import CallError, OutsideFailure
from qnn_ep.errors import InputError
from qnn_ep.ir.target import BACKEND_KINDS

_NOT_SUPPORTED = 1000


def file_reader(path: Path, what: str) -> Callable[[], memoryview]:
    """Maps the file at each call, as long as it is the file that it was at the first."""
    check_readable(path, what)
    first = path.stat()

    def read() -> memoryview:
        check_readable(path, what)
        now = path.stat()
        if (now.st_size, now.st_mtime_ns) != (first.st_size, first.st_mtime_ns):
            raise InputError(f"the {what} '{path}' has changed since the session loaded it")
        with path.open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    return read


def load(
    backend: Backend,
    binary: Binary,
    read_again: Callable[[], Binary],
    what: str,
    sdk: str = "",
    spill_fill_bytes: int = 0,
) -> dict[str, Executable]:
    """The graphs of a binary, by name. `what` names it in errors; `sdk` is its maker, if known."""
    library = backend.library
    try:
        system = str(find_system_library(library.path))
        backend_id, sdk, *_ = _native.describe_binary(system, dlc.described_part(binary))
        if (kind := BACKEND_KINDS.get(backend_id)) != backend.target.backend:
            raise InputError(f"{what} was compiled for the {kind} backend; set backend_type={kind}")
        return backend.load(binary, read_again, spill_fill_bytes)
    except CallError as error:
        if error.is_outside_failure:
            raise OutsideFailure(f"cannot load {what}: {error}") from None
        ours = library.native.build_id
        if _version(sdk) > _version(ours) > ():
            cause = f"was compiled by SDK {sdk}, which is newer than this one, {ours}"
        elif error.call.startswith("system"):
            cause = "is truncated or damaged"
        elif dlc.is_container(binary):
            here = "the emulator loads no such file" if backend.target.is_emulated else "none suits"
            cause = f"has binaries for {', '.join(dlc.chips_in(binary))}, and {here}"
        elif error.status == _NOT_SUPPORTED:
            cause = "needs a feature that this platform lacks"
        else:
            cause = "is damaged, or was compiled for another chip"
        raise InputError(f"{what} {cause}: {error}") from None


def _version(build_id: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", build_id)[:2]))
