"""Loading backend libraries. They stay loaded, as does one backend handle for each."""

from __future__ import annotations

import filecmp
import logging
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from qnn_ep import _native
from qnn_ep._util.resources import is_arm64, library_name
from qnn_ep.backend.driver import has_stubs
from qnn_ep.backend.status import CallError
from qnn_ep.errors import BackendError, OptionError
from qnn_ep.ir import chips
from qnn_ep.ir.target import BACKEND_KINDS
from qnn_ep.options import OpPackage

OLDEST_API = (2, 27)  # The last that native/abi/qnn_abi.h declares slots of.
# The emulator of SDK 2.47 hangs or miscomputes when two graphs run at once; that of 2.51 does not.
_PARALLEL_EMULATOR = (5, 51)
LOG = logging.getLogger("qnn_ep.backend")
# Refusals and failures carry the backend's words already, so the log is silent unless asked for.
LOG.addHandler(logging.NullHandler())
_LOG_LEVELS = {1: logging.ERROR, 2: logging.WARNING, 3: logging.INFO}


class Library:
    def __init__(self, path: Path, native: _native.Library) -> None:
        self.path, self.native = path, native
        self.kind = BACKEND_KINDS.get(native.backend_id, f"backend {native.backend_id}")
        self._packages: set[OpPackage] = set()

    def register(self, packages: Sequence[OpPackage]) -> None:
        for package in packages:
            library = replace(package, op="")  # One package may hold several ops.
            if library not in self._packages:
                try:
                    self.backend.register_op_package(package.path, package.symbol, package.target)
                except CallError as error:
                    raise OptionError(f"op_packages: '{package.path}': {error}") from None
                self._packages.add(library)

    @cached_property
    def is_on_device(self) -> bool:
        """Whether it drives a real NPU. There is no emulator for ARM64, with stubs or without.

        On a Snapdragon PC, a library for x86-64 Python that has stubs drives the NPU too.
        """
        is_for_arm = "ARM64" in sys.version if sys.platform == "win32" else is_arm64()
        return self.kind == "htp" and (is_for_arm or has_stubs(self.path))

    @cached_property
    def chip(self) -> chips.Chip | None:
        """The device's own, if it can tell."""
        info = self.native.chip_info() if self.is_on_device else None
        if not info or not info[1]:
            return None
        soc, architecture, vtcm_mb = info
        return chips.chip(soc)._replace(architecture=architecture, vtcm_mb=vtcm_mb)

    @cached_property
    def backend(self) -> _native.Backend:
        """Kept, because freeing the last handle and making another is slow and leaks."""
        backend = _native.Backend(self.native, log_level())
        is_emulator = self.kind == "htp" and not self.is_on_device
        backend.takes_turns = is_emulator and self.native.backend_version < _PARALLEL_EMULATOR
        return backend


_loaded: dict[Path, Library] = {}
_lock = threading.Lock()


def load_library(path: Path) -> Library:
    with _lock:
        key = path.resolve()
        if key not in _loaded:
            _loaded[key] = _loaded_htp(path) or _load(path)
        return _loaded[key]


def loaded(kind: str) -> Library | None:
    """The latest that a session has loaded."""
    with _lock:
        return next((each for each in reversed(_loaded.values()) if each.kind == kind), None)


def _is_htp(path: Path) -> bool:
    return path.name == library_name("QnnHtp")


def _loaded_htp(path: Path) -> Library | None:
    """The HTP library that is loaded already, if `path` is a copy of it."""
    other = next((lib for lib in _loaded.values() if _is_htp(lib.path)), None)
    if not other or not _is_htp(path):
        return None
    if not filecmp.cmp(path, other.path):
        raise BackendError(
            f"cannot load {path}: this process has loaded {other.path} ({other.native.build_id}), "
            "and a second HTP version would abort it; use another process"
        )
    return other


def _load(path: Path) -> Library:
    try:
        native = _native.Library(str(path))
    except RuntimeError as error:
        raise BackendError(f"cannot use the backend library: {error}") from None
    if native.api_version < OLDEST_API:
        has, needs = (".".join(map(str, v[:2])) for v in (native.api_version, OLDEST_API))
        raise BackendError(f"{path} is too old: it has QNN API {has}, and {needs} is needed")
    return Library(path, native)


def log_level() -> int:
    """QNN's level for that of the logger. Above errors it costs time, so only when it is set."""
    if LOG.level == logging.NOTSET:
        return 1
    return next((qnn for qnn, level in _LOG_LEVELS.items() if LOG.level >= level), 4)


def forward_log(from_worker: Sequence[tuple[int, str]] = ()) -> None:
    for level, text in (*_native.take_log(), *from_worker):
        LOG.log(_LOG_LEVELS.get(level, logging.DEBUG), "%s", text)
