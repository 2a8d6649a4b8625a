"""Long work tells the logger `qnn_ep.progress` how far it is. The commands show that."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

LOG = logging.getLogger("qnn_ep.progress")
# A command sets this, to show each step while it lasts.
SHOW_STEP: ContextVar[Callable[[str], AbstractContextManager[object]]] = ContextVar("show_step")


def step(text: str) -> AbstractContextManager[object]:
    """Around one part of long work. Steps do not nest."""
    return SHOW_STEP.get(nullcontext)(text)


def advance(position: str) -> None:
    LOG.info("%s", position)


def learned(topic: str, finding: str) -> None:
    """Worth telling if the work is interrupted. It takes the place of the topic's last finding."""
    LOG.info("%s", finding, extra={"topic": topic})
