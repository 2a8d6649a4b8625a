"""Where QNN's libraries are: an installed SDK, Qualcomm's wheel, or our cache."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

from qnn_ep._util.resources import library_name, sdk_library_folders
from qnn_ep.errors import InputError

LIBRARIES = {
    "htp": "QnnHtp", "cpu": "QnnCpu", "saver": "QnnSaver", "system": "QnnSystem", "ir": "QnnIr",
}  # fmt: skip
SDK_VARIABLES = ("QAIRT_SDK_ROOT", "QNN_SDK_ROOT")
WHEEL_PACKAGE = "onnxruntime_qnn"


def cache_folder() -> Path:
    """Where `qnn-ep backends --install` puts libraries."""
    from platformdirs import user_cache_path

    chosen = os.environ.get("QNN_EP_CACHE")
    return (Path(chosen).expanduser() if chosen else user_cache_path("qnn-ep", False)) / "backends"


def search_folders() -> Iterator[tuple[str, Path]]:
    """Each place to look, best first, with a word for it."""
    for variable in SDK_VARIABLES:
        if root := os.environ.get(variable, "").strip():
            for platform in sdk_library_folders():
                yield variable, Path(root).expanduser() / "lib" / platform
    if importlib.util.find_spec(WHEEL_PACKAGE):
        # The package knows which of its folders suits this machine. Importing it loads no library.
        yield "wheel", Path(importlib.import_module(WHEEL_PACKAGE).get_qnn_htp_path()).parent
    for folder in sorted(cache_folder().glob(f"*/{WHEEL_PACKAGE}"), reverse=True):
        yield "cache", folder


def locate(file_name: str) -> tuple[str, Path] | None:
    places = ((source, folder / file_name) for source, folder in search_folders())
    return next(((source, path) for source, path in places if path.is_file()), None)


def find_backend(kind_or_path: str | Path) -> Path:
    """The library for a key of `LIBRARIES`, or for a path or a bare file name."""
    kind = str(kind_or_path).strip().lower()
    path = Path(library_name(LIBRARIES[kind]) if kind in LIBRARIES else kind_or_path).expanduser()
    if kind not in LIBRARIES and path.is_file():
        return path.absolute()
    if len(path.parts) != 1:
        problem = "is a folder, not a library" if path.is_dir() else "does not exist"
        raise InputError(f"the backend library '{path}' {problem}")
    if found := locate(path.name):
        return found[1]
    if path.name == library_name(LIBRARIES["cpu"]):
        advice = "run `qnn-ep backends --install cpu`"
    else:
        advice = "`qnn-ep backends` lists what is there"
    raise InputError(f"{path} was not found in an SDK, onnxruntime-qnn or the cache; {advice}")


def find_system_library(backend: Path) -> Path:
    """The System library reads context binaries. The backend's own one knows its format."""
    sibling = backend.with_name(library_name(LIBRARIES["system"]))
    return sibling if sibling.is_file() else find_backend("system")
