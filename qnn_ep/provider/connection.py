"""Opens the backend that a session's options ask for, with a Saver in front if one is wanted."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from qnn_ep import _native
from qnn_ep._util.resources import python_executable
from qnn_ep.backend.backend import Backend, warn_of_no_worker
from qnn_ep.backend.discovery import find_backend
from qnn_ep.backend.library import Library, load_library
from qnn_ep.backend.program import Variant
from qnn_ep.errors import Error, QnnWarning
from qnn_ep.options import Options
from qnn_ep.saver import recording


class _Lease:
    """Ends a recording when the last QNN object that was made through it has been freed."""

    def __init__(self, recorder: recording.Recording) -> None:
        weakref.finalize(self, recorder.close).atexit = False  # The Saver has its own exit hook.


class Connection:
    def __init__(self, options: Options, given: Mapping[str, str]) -> None:
        self._options, self._given = options, given
        self._validator, self._executor = _choose_libraries(options)
        self._path = self._executor.path if self._executor else None
        self._recording = recording.recorded_provider(
            self._path, saver_dir=options.saver_dir, options=given
        )
        self.backend = self._open(self._recording)
        self._late_recording: recording.Recording | None = None
        # Where runs go while `qnn_ep.record` is recording a session that was already open.
        self.late_backend: Backend | None = None
        self.fault_dumps: list[Path] = []

    @property
    def computes(self) -> bool:
        """False behind a Saver that only records."""
        if self._recording and not self._recording.computes:
            return False
        return self._executor is not None and self._executor.kind != "saver"

    @property
    def is_recorded(self) -> bool:
        return self._recording is not None or not self.computes

    def route(self, variant: Variant) -> Variant:
        """The variant itself, or while a late recording is on, a twin that runs through it."""
        own, late = variant.executable, self.late_backend
        if not own or not late:
            return variant
        twin = late.load(own.read_binary(), own.read_binary)[own.name]
        # Tensors keep their ids in a binary, so the descriptors serve for both.
        return replace(variant, executable=replace(twin, inputs=own.inputs, outputs=own.outputs))

    def follow_recording(self) -> bool:
        """Bring `late_backend` up to date, and say whether it changed."""
        late = self._late_recording
        if not self.computes:
            return False
        new = recording.late_provider(
            self._path, options=self._given, own=self._recording, late=late
        )
        if new is not late:
            self._late_recording, self.late_backend = new, self._open(new) if new else None
        return new is not late

    @property
    def _quiet_options(self) -> Options:
        no_dumps = replace(self._options, dump_json_qnn_graph=False, dump_qnn_ir_dlc=False)
        return replace(no_dumps, profiling_level="off")

    @cached_property
    def quiet_backend(self) -> Backend:
        """For the self-check's experiments, which no recording, profile or JSON dump shows."""
        assert self._executor
        return Backend(self._quiet_options, self._validator, self._executor, self._worker)

    def dry_backend(self, recorder: recording.Recording) -> Backend:
        return Backend(self._quiet_options, self._validator, self._through(recorder))

    @cached_property
    def _worker(self) -> Library | None:
        """The library for the worker process. Not our recorder, which would record there too."""
        if not self.computes or recording.is_recorder(self._path):
            return None
        if self._options.worker_process and not python_executable():
            warn_of_no_worker("this application has no Python to start as the worker process")
            return None
        return self._executor if self._options.worker_process else None

    def _through(self, recorder: recording.Recording) -> Library:
        native = _native.Library.from_provider(recorder.address, _Lease(recorder))
        return Library(self._path or Path(), native)

    def _open(self, recorder: recording.Recording | None) -> Backend:
        executor = self._through(recorder) if recorder else self._executor
        assert executor
        return Backend(self._options, self._validator, executor, self._worker)

    def close(self) -> None:
        self.late_backend = None
        del self.backend
        vars(self).pop("quiet_backend", None)


def _choose_libraries(options: Options) -> tuple[Library | None, Library | None]:
    """The library that validates, and the one that builds and runs."""
    wanted = options.backend_path or options.backend_type or "htp"
    if options.qnn_saver_path:
        validator, executor = _optional(wanted), load_library(find_backend(options.qnn_saver_path))
    elif recording.computes():
        validator = executor = load_library(find_backend(wanted))
    else:
        validator = _optional(wanted)
        return validator, validator
    if executor.kind == "saver":
        message = "Qualcomm's Saver records the calls and computes nothing: outputs are not results"
        warnings.warn(message, QnnWarning, stacklevel=2)
    # Qualcomm's Saver accepts every op, and its dump should be one that HTP can replay.
    return _optional("htp") if validator and validator.kind == "saver" else validator, executor


def _optional(wanted: str | Path) -> Library | None:
    try:
        return load_library(find_backend(wanted))
    except Error as error:
        warnings.warn(f"recording without validation: {error}", QnnWarning, stacklevel=2)
        return None
