"""A dump for each test. Inert without ORT_UNIT_TEST_ENABLE_QNN_SAVER or --qnn-saver-on-failure."""

from __future__ import annotations

import os

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("qnn-ep").addoption(
        "--qnn-saver-on-failure",
        action="store_true",
        help="record QNN calls live, and keep the dumps of failed tests in ./saver_output/",
    )


def pytest_configure(config: pytest.Config) -> None:
    on_failure = bool(config.getoption("qnn_saver_on_failure"))
    if on_failure or os.environ.get("ORT_UNIT_TEST_ENABLE_QNN_SAVER"):
        from qnn_ep.saver.pytest_dumps import activate

        activate(config, on_failure)
