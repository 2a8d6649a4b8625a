"""One session's use of a backend."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qnn_ep import _native
from qnn_ep._util.resources import is_arm64
from qnn_ep.backend import configs, profile
from qnn_ep.backend.executable import Executable, finalize
from qnn_ep.backend.library import Library, forward_log, log_level
from qnn_ep.backend.status import CallError
from qnn_ep.backend.validator import Validator
from qnn_ep.errors import OptionError
from qnn_ep.ir import chips
from qnn_ep.ir.graph import Graph
from qnn_ep.ir.target import Target
from qnn_ep.options import Options

# HTP keeps one SoC for the whole process: that of the last device created.
_soc_lock = threading.RLock()
_open: weakref.WeakSet[Backend] = weakref.WeakSet()


def target_of(library: Library | None, options: Options) -> Target:
    """Qualcomm's Saver, and a backend that is missing, get the graphs that HTP would."""
    kind = library.kind if library and library.kind != "saver" else "htp"
    version = library.native.api_version if library else (2, 0, 0)
    if kind != "htp":
        return Target(kind, api_version=version)
    soc = options.soc_model
    if soc is None:
        soc = 0 if is_arm64() else chips.EMULATED_BY_ARCHITECTURE[options.htp_arch]
    return Target(kind, soc, options.htp_arch, version)


class Backend:
    """Validates on the library `validator`, and builds and runs on `executor`.

    The two differ when a Saver stands in for the backend, or in front of it.
    """

    def __init__(self, options: Options, validator: Library | None, executor: Library) -> None:
        self.options, self.library = options, validator or executor
        self.target = target_of(validator, options)
        self._validator = validator
        self._device_configs = configs.device_configs(options, self.target)
        self._validating_device: _native.Device | None = None
        with _soc_lock:
            if self.target.is_htp and not is_arm64():
                _refuse_other_memory_size(self)
            for library in filter(None, (validator, executor)):
                library.register(options.op_packages)
            self.device = self._create_device(executor)
            _open.add(self)

    @property
    def vtcm_mb(self) -> int:
        return self.options.vtcm_mb or chips.chip(self.target.soc).vtcm_mb

    @property
    def chip(self) -> str:
        return f"soc_model={self.target.soc} with {self.vtcm_mb} MB of VTCM"

    def _create_device(self, library: Library) -> _native.Device:
        try:
            return _native.Device(library.backend, self._device_configs)
        except CallError as error:
            if not self._device_configs:
                raise
            chip = f"soc_model={self.target.soc} with htp_arch={self.target.arch}"
            raise OptionError(f"the backend does not accept {chip}: {error}") from None

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Make this session's SoC the process's, for validating and compiling."""
        with _soc_lock:
            try:
                if self._validator:
                    self._validator.backend.set_log_level(log_level())
                    self._validating_device = self._create_device(self._validator)
                yield
            finally:
                forward_log()

    def validator(self) -> Validator:
        return Validator(self._validator.backend if self._validator else None)

    def new_context(self, *, shares_weights: bool = False) -> _native.Context:
        settings = configs.context_configs(self.options, self.target, shares_weights)
        return _native.Context(self.device, settings, None)

    def compile(
        self, graph: Graph, name: str, context: _native.Context | None = None
    ) -> Executable:
        """By default a graph has a context of its own, so that a failed one can be thrown away."""
        options = self.options
        if options.dump_json_qnn_graph:
            from qnn_ep.backend.json_graph import write_json

            write_json(graph, name, options.json_qnn_graph_dir or Path())
        context = context or self.new_context()
        level = profile.LEVELS[options.profiling_level]
        native = _native.Graph(
            context, name, configs.graph_configs(options, self.target), level, False
        )
        return finalize(graph, name, context, native)


def _refuse_other_memory_size(new: Backend) -> None:
    """The emulator has one block of on-chip memory. Resizing it breaks the graphs that are open."""

    def conflicts() -> list[str]:
        others = (other for other in _open if other.target.is_htp)
        return [other.chip for other in others if other.vtcm_mb != new.vtcm_mb]

    if conflicts():
        gc.collect()  # A session that is only waiting to be collected is not in the way.
    if found := conflicts():
        raise OptionError(
            f"a session on {new.chip} would break the open one on {found[0]}, because the "
            "emulator has one size of VTCM for a process; close it, or use another process"
        )
