"""The working part of the pytest plugin, imported only when it is asked for."""

from __future__ import annotations

import contextlib
import hashlib
import re
import shlex
from collections.abc import Generator
from pathlib import Path

import pytest

from qnn_ep.errors import InputError
from qnn_ep.saver import recording
from qnn_ep.saver.destination import Destination, lock

_NAME_LENGTH = 80
_PROPERTY = "qnn_saver_dump"


def folder_name(node_id: str) -> str:
    """Readable, safe on any file system, and different for each test."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", node_id.rpartition("::")[2]).strip("-")
    digest = hashlib.sha256(node_id.encode("utf-8", "replace")).hexdigest()[:8]
    return f"{readable[:_NAME_LENGTH]}-{digest}"


class _Dumps:
    def __init__(self, root: Path, *, on_failure: bool, computes: bool) -> None:
        self._root, self._on_failure, self._computes = root, on_failure, computes
        self._current: Destination | None = None
        self._block = contextlib.ExitStack()
        self._failed = False
        self._kept: dict[str, str] = {}

    def _folder(self, item: pytest.Item) -> Path:
        # Every xdist worker collects all the selected tests, so all choose the same folder.
        alone = len(item.session.items) == 1 and not self._on_failure
        return self._root if alone else self._root / folder_name(item.nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._current = Destination(self._folder(item), computes=self._computes)
        self._failed = False
        self._block.enter_context(recording.block(self._current))
        yield

    def _finish(self) -> Path | None:
        """The folder of the current test's dump, if it has one that is kept."""
        destination, self._current = self._current, None
        self._block.close()
        if destination is None:
            return None
        discard = self._on_failure and not self._failed
        with lock:
            destination.finish(discard=discard)
        if discard and destination.dump:
            with contextlib.suppress(OSError):  # It holds files of the user's.
                destination.folder.rmdir()
        return destination.folder if destination.dump and not discard else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._failed |= report.failed
        if report.when == "teardown":
            try:
                if folder := self._finish():  # In the report, it also reaches xdist's main process.
                    report.user_properties.append((_PROPERTY, str(folder)))
            except InputError as error:
                report.outcome, report.longrepr = "failed", str(error)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for name, value in report.user_properties:
            if name == _PROPERTY:
                self._kept[report.nodeid] = str(value)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._kept:
            terminalreporter.section("QNN dumps")
        for node_id, folder in sorted(self._kept.items()):
            shown = Path(folder)
            if shown.is_relative_to(self._root.parent):
                shown = shown.relative_to(self._root.parent)
            terminalreporter.line(f"{node_id}\n    qnn-ep replay {shlex.quote(str(shown))}")


def activate(config: pytest.Config, on_failure: bool) -> None:
    try:
        mode = recording.variable_mode()
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    if on_failure or mode != "off":
        root = config.invocation_params.dir.resolve() / recording.DEFAULT_FOLDER
        dumps = _Dumps(root, on_failure=on_failure, computes=on_failure or mode == "live")
        config.pluginmanager.register(dumps, "qnn_ep_dumps")
