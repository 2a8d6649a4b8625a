"""Long work tells the logger `qnn_ep.progress` how far it is. The commands show that."""

from __future__ import annotations

import logging

LOG = logging.getLogger("qnn_ep.progress")


def advance(position: str) -> None:
    LOG.info("%s", position)


def learned(topic: str, finding: str) -> None:
    """Worth telling if the work is interrupted. It takes the place of the topic's last finding."""
    LOG.info("%s", finding, extra={"topic": topic})
