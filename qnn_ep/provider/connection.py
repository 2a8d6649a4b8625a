"""Opens the backend that a session's options ask for, with a Saver in front if one is wanted."""

from __future__ import annotations

from collections.abc import Mapping

from qnn_ep.options import Options
from qnn_ep.runtime.backend import Backend
from qnn_ep.runtime.discovery import find_backend
from qnn_ep.runtime.library import load_library


class Connection:
    def __init__(self, options: Options, given: Mapping[str, str]) -> None:
        library = load_library(find_backend(options.backend_path or options.backend_type or "htp"))
        self.backend = Backend(options, library, library)

    def close(self) -> None:
        del self.backend
