"""The line of metadata by which an app asks whether a compiled model suits its machine.

It has Qualcomm's format, with these fields between colons: `v2`, the backend, the SDK, the
backend's API, the architectures, the SoCs, their VTCM, and whether the driver's runtime was used.
"""

from __future__ import annotations

import re
from enum import IntEnum

from qnn_ep.backend.backend import Backend
from qnn_ep.backend.discovery import find_backend
from qnn_ep.backend.library import Library, load_library, loaded
from qnn_ep.errors import Error
from qnn_ep.ir import chips
from qnn_ep.ir.target import BACKEND_KINDS

METADATA_KEY = "ep_compatibility_info.{provider}"
_NUMBERS = r"(\d{1,9}(?:[.,]\d{1,9})*)"
_FORMAT = re.compile(rf"v2:(\d):[\d.]+:{_NUMBERS}:{_NUMBERS}:{_NUMBERS}:{_NUMBERS}:[01]")
_FIRST_OF_LATER_FAMILY = 73  # It and its successors run nothing that was compiled for v6x.
_DEFAULT_VTCM_MB = 4  # What a graph was compiled for, if its model does not say.


class Rating(IntEnum):
    """The values are those of ONNX Runtime's OrtCompiledModelCompatibility."""

    NOT_APPLICABLE = 0
    OPTIMAL = 1
    PREFER_RECOMPILATION = 2
    UNSUPPORTED = 3


def describe(backend: Backend) -> str:
    native, target = backend.library.native, backend.target
    sdk = ".".join(re.findall(r"\d+", native.build_id)[:3])
    api = ".".join(map(str, native.backend_version))
    architecture = target.arch or chips.chip(target.soc).architecture
    fields = "v2", native.backend_id, sdk, api, architecture, target.soc, target.known_vtcm_mb, 0
    return ":".join(map(str, fields))


def rate_chip(library: Library, soc: int, architecture: int = 0, vtcm_mb: int = 0) -> Rating:
    """The emulator plays any chip. 0 is for a figure that is not known."""
    own, wanted = library.chip, chips.chip(soc)
    architecture = architecture or wanted.architecture
    if own is None or not architecture:
        return Rating.OPTIMAL
    vtcm_mb = vtcm_mb or min(wanted.vtcm_mb, _DEFAULT_VTCM_MB)
    is_other_family = architecture < _FIRST_OF_LATER_FAMILY <= own.architecture
    if is_other_family or architecture > own.architecture or vtcm_mb > own.vtcm_mb:
        return Rating.UNSUPPORTED
    if wanted.has_half and not own.has_half:  # Only a graph without floats would run.
        return Rating.PREFER_RECOMPILATION
    return Rating.OPTIMAL if architecture == own.architecture else Rating.PREFER_RECOMPILATION


def rate_here(line: str) -> Rating:
    """native/plugin/factory.cpp calls this for ONNX Runtime."""
    found = _FORMAT.fullmatch(line)
    if not found or int(found[1]) not in BACKEND_KINDS:
        return Rating.NOT_APPLICABLE
    api, architectures, socs, sizes = (
        tuple(map(int, re.split("[.,]", x))) for x in found.groups()[1:]
    )
    kind = BACKEND_KINDS[int(found[1])]
    try:
        library = loaded(kind) or load_library(find_backend(kind))
    except Error:
        return Rating.NOT_APPLICABLE
    if api[:2] > library.native.backend_version[:2]:
        return Rating.UNSUPPORTED
    for_each_chip = (
        rate_chip(library, soc, architecture, vtcm_mb)
        for architecture, soc, vtcm_mb in zip(architectures, socs, sizes, strict=False)
    )
    is_older = api[:2] < library.native.backend_version[:2]
    return max(min(for_each_chip), Rating.PREFER_RECOMPILATION if is_older else Rating.OPTIMAL)
