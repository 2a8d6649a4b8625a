"""What a command prints: text for people, or one JSON object for programs."""

from __future__ import annotations

import ctypes
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from qnn_ep._util.text import printable
from qnn_ep.cli.steps import Steps
from qnn_ep.tools.results import plain

_UNWRAPPED = 10_000


class Output:
    """Text is never read as markup, and control characters are spelled out."""

    def __init__(self, stream: TextIO, as_json: bool) -> None:
        self.stream, self.as_json = stream, as_json
        self._console = Console(file=stream, width=None if stream.isatty() else _UNWRAPPED)
        self.steps = Steps(is_quiet=as_json)
        self.progress = self.steps.step

    def line(self, text: str = "") -> None:
        if not self.as_json:
            print(printable(text), file=self.stream, flush=True)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        if self.as_json:
            return
        table = Table(box=None, pad_edge=False)
        for header in headers:
            table.add_column(Text(printable(header)), overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(str(cell))) for cell in row))
        with self._console.capture() as captured:
            self._console.print(table)
        for line in captured.get().splitlines():
            print(line.rstrip(), file=self.stream, flush=True)

    def result(self, data: Mapping[str, Any]) -> None:
        if self.as_json:
            print(json.dumps(plain(data), indent=2), file=self.stream, flush=True)


@contextmanager
def private_stdout() -> Iterator[TextIO]:
    """Yield the real standard output, and discard what backends print to it meanwhile.

    A command that runs the user's own program passes `Output.stream` on to it.
    """
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace") as real:
        discard = os.open(os.devnull, os.O_WRONLY)
        os.dup2(discard, 1)
        os.close(discard)
        try:
            with redirect_stdout(real):
                yield real
        finally:
            ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
            os.dup2(real.fileno(), 1)
