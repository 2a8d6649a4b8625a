"""The libraries built from native/recorder and native/replay."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
from ctypes import POINTER, byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from qnn_ep._util import resources
from qnn_ep.errors import InputError
from qnn_ep.saver.trace import PARAMS_FILE, TRACE_FILE

_RECORDER_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "dump_open": (c_char_p, c_char_p, c_uint64, c_uint64, c_int, POINTER(c_void_p)),
    "dump_exported": (c_void_p,),
    "dump_folder": (c_char_p, c_void_p),
    "dump_failure": (c_char_p, c_void_p),
    "dump_limit_reached": (c_char_p, c_void_p),
    "dump_append": (None, c_void_p, c_char_p),
    "dump_store": (c_char_p, c_void_p, c_char_p, c_uint64),
    "dump_seal": (None, c_void_p),
    "dump_stop": (None, c_void_p),
    "dump_release": (c_char_p, c_void_p, c_int),
    "channel_open": (c_char_p, c_void_p, c_char_p, c_void_p, c_int, c_uint32, POINTER(c_void_p)),
    "channel_close": (None, c_void_p),
}


def recorder_path() -> Path:
    return resources.installed("saver") / resources.library_name("QnnEpRecorder")


def engine_path() -> Path:
    return resources.installed("saver") / resources.library_name("QnnEpReplay")


@functools.cache
def _recorder() -> ctypes.CDLL:
    library = ctypes.CDLL(str(recorder_path()))
    for name, (result, *arguments) in _RECORDER_FUNCTIONS.items():
        function = getattr(library, f"qnn_ep_{name}")
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def _engine() -> ctypes.CDLL:
    library = ctypes.CDLL(str(engine_path()))
    library.qnn_ep_checksum.restype = c_uint64
    library.qnn_ep_checksum.argtypes = c_char_p, c_uint64
    return library


def checksum(data: bytes) -> int:
    return int(_engine().qnn_ep_checksum(data, len(data)))


def close_channel(address: int) -> None:
    _recorder().qnn_ep_channel_close(address)


class Dump:
    """A dump that is being written. It holds its folder's lock until `release`."""

    def __init__(self, handle: int | None) -> None:
        self._handle = handle
        self.folder = Path(os.fsdecode(_recorder().qnn_ep_dump_folder(handle)))

    @staticmethod
    def open(
        folder: Path, *, max_runs: int = 0, max_bytes: int = 0, keep_existing: bool = False
    ) -> Dump:
        """Replace the dump in `folder`, or if that one must stay, take a subfolder."""
        handle = c_void_p()
        arguments = os.fsencode(folder), max_runs, max_bytes, keep_existing, byref(handle)
        with contextlib.suppress(OSError):  # The recorder says what is wrong with the path.
            folder.mkdir(0o700, parents=True)
        if error := _recorder().qnn_ep_dump_open(*arguments):
            raise InputError(f"cannot record to {folder}: {os.fsdecode(error)}")
        dump = Dump(handle.value)
        for name in (TRACE_FILE, PARAMS_FILE):  # They will hold weights and inputs of any model.
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                (dump.folder / name).chmod(0o600)
        return dump

    @staticmethod
    def exported() -> Dump | None:
        """The dump of clients in this process that have the recorder as their backend."""
        handle = _recorder().qnn_ep_dump_exported()
        return Dump(handle) if handle else None

    @property
    def is_open(self) -> bool:
        return self._handle is not None

    def _live(self) -> int:
        if self._handle is None:
            raise InputError(f"the recording in {self.folder} has ended")
        return self._handle

    def open_channel(
        self, library: Path | None, through: int, computes: bool, backend_id: int
    ) -> int:
        """The address of a QnnInterface_t that records, until `close_channel`.

        It forwards to the channel at `through`, or if that is 0, to `library`.
        """
        provider, path = c_void_p(), library and os.fsencode(library)
        if error := _recorder().qnn_ep_channel_open(
            self._live(), path, through, computes, backend_id, byref(provider)
        ):
            raise InputError(f"cannot record to {self.folder}: {os.fsdecode(error)}")
        return provider.value or 0

    def append(self, record: dict[str, Any]) -> None:
        line = json.dumps(record, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        _recorder().qnn_ep_dump_append(self._live(), line.encode("utf-8", "surrogateescape"))

    def store(self, data: bytes) -> object:
        """Keep `data` in params.bin, and return the reference that a record holds."""
        return json.loads(_recorder().qnn_ep_dump_store(self._live(), data, len(data)))

    def seal(self) -> None:
        """Mark the trace as whole. More calls may follow."""
        _recorder().qnn_ep_dump_seal(self._live())

    def stop(self) -> None:
        """Seal the trace. Its channels only forward from now on."""
        _recorder().qnn_ep_dump_stop(self._live())

    def limit_reached(self) -> str:
        return os.fsdecode(_recorder().qnn_ep_dump_limit_reached(self._live()))

    def raise_if_incomplete(self) -> None:
        if failure := _recorder().qnn_ep_dump_failure(self._live()):
            raise InputError(f"the dump in {self.folder} is incomplete: {os.fsdecode(failure)}")

    def release(self, *, discard: bool = False) -> None:
        """Give up the folder. `discard` removes the dump's files, and no others."""
        handle, self._handle = self._live(), None
        if error := _recorder().qnn_ep_dump_release(handle, discard):
            raise InputError(f"cannot remove the dump in {self.folder}: {os.fsdecode(error)}")


def clear_folder(folder: Path) -> Path:
    """Remove the dump in `folder`, and return it; or if that one is in use, a free subfolder."""
    dump = Dump.open(folder)
    dump.release(discard=True)
    return dump.folder
