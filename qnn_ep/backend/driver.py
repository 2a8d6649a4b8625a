"""What a device needs beyond the backend library, and which of it is missing."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from qnn_ep import _native
from qnn_ep._util.resources import library_name

_NPU_FILES = "fastrpc-cdsp*", "adsprpc-smd"


def has_stubs(backend: Path) -> bool:
    """A stub is the host's end of the link to the NPU. The emulator comes with none."""
    return any(backend.parent.glob(library_name("QnnHtpV*Stub")))


def missing_parts(backend: Path, architecture: int) -> Iterator[str]:
    """Each with its remedy. An `architecture` of 0 is not known."""
    if sys.platform != "win32":
        yield from _driver_problems()
    # Without any stubs, Windows runs the graph on the driver's own runtime.
    if not architecture or (sys.platform == "win32" and not has_stubs(backend)):
        return
    stub = library_name(f"QnnHtpV{architecture}Stub")
    skeleton = f"libQnnHtpV{architecture}Skel.so"
    folders = [
        backend.parent,
        backend.parent.with_name(f"hexagon-v{architecture}") / "unsigned",
        *map(Path, filter(None, os.environ.get("ADSP_LIBRARY_PATH", "").split(";"))),
    ]
    if not backend.with_name(stub).is_file():
        yield f"'{backend.parent}' has no {stub}; install a release of QNN that has it"
    if not any((folder / skeleton).is_file() for folder in folders):
        yield f"{skeleton} is neither beside the backend nor in ADSP_LIBRARY_PATH; add its folder"


def _driver_problems() -> Iterator[str]:
    if not _native.has_shared_memory():
        yield "libcdsprpc.so cannot be loaded; install the board's FastRPC package"
    files = [file for name in _NPU_FILES for file in Path("/dev").glob(name)]
    if not _native.has_npu_file():
        yield "there is no /dev/fastrpc-cdsp; load the FastRPC driver and the NPU's firmware"
    elif files and not any(os.access(file, os.R_OK) for file in files):
        yield f"this user may not read {files[0]}; join the group that owns it"


def why_unreachable(backend: Path, architecture: int) -> str:
    """For a device that cannot be opened."""
    guess = "update the NPU's driver, and see that ADSP_LIBRARY_PATH names no other release of QNN"
    return "; ".join(missing_parts(backend, architecture)) or guess
