"""Shows on standard error what a command is doing, for how long, and what it has found."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from qnn_ep._util import progress
from qnn_ep._util.text import printable

_SECONDS_BETWEEN_LINES = 10  # Off a terminal, where a line cannot be redrawn.


class Steps(logging.Handler):
    def __init__(self, *, is_quiet: bool) -> None:
        """`is_quiet` leaves out the lines that stand in for a terminal's spinner."""
        super().__init__()
        self.findings: dict[str, str] = {}
        self._console, self._is_quiet = Console(stderr=True), is_quiet
        self._show_position: Callable[[str], None] = lambda position: None

    def emit(self, record: logging.LogRecord) -> None:
        if topic := getattr(record, "topic", None):
            self.findings[topic] = record.getMessage()
        else:
            self._show_position(printable(record.getMessage()))

    @contextmanager
    def step(self, text: str) -> Iterator[None]:
        level, propagates = progress.LOG.level, progress.LOG.propagate
        shown = self._spinner if self._console.is_terminal else self._lines
        progress.LOG.setLevel(logging.INFO)
        progress.LOG.propagate = False  # ONNX Runtime's quantizer gives the root logger a handler.
        progress.LOG.addHandler(self)
        try:
            with shown(printable(text)) as self._show_position:
                yield
        finally:
            progress.LOG.removeHandler(self)
            progress.LOG.setLevel(level)
            progress.LOG.propagate = propagates

    @contextmanager
    def _spinner(self, text: str) -> Iterator[Callable[[str], None]]:
        columns = (
            SpinnerColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        with Progress(*columns, console=self._console, transient=True) as line:
            task = line.add_task(text, total=None)
            yield lambda position: line.update(task, description=f"{text}: {position}")

    @contextmanager
    def _lines(self, text: str) -> Iterator[Callable[[str], None]]:
        start = last = time.monotonic()

        def show(position: str) -> None:
            nonlocal last
            if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                self._say(f"  {last - start:.0f} s: {position}")

        self._say(f"{text}...")
        yield show
        last = start
        show("done")

    def _say(self, line: str) -> None:
        if not self._is_quiet:
            print(line, file=sys.stderr, flush=True)
