"""What the results have in common: they print as text, and convert to plain data."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from qnn_ep._util.text import printable, some

USELESS_DB = 10.0
USELESS = "This result is useless: its error is a third of the signal, or more."


class Result(ABC):
    def as_dict(self) -> dict[str, Any]:
        """The fields, as the command prints them with `--json`."""
        assert dataclasses.is_dataclass(self)
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return as_text(self, everything=False)

    @abstractmethod
    def _lines(self, everything: bool) -> Iterator[str]: ...


def as_text(result: Result, *, everything: bool) -> str:
    return "\n".join(map(printable, result._lines(everything)))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], numbers: int) -> Iterator[str]:
    """The first `numbers` columns are set to the right. Long names go last, where they can wrap."""
    cells = [[printable(str(cell)) for cell in row] for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.rjust(width) if index < numbers else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        yield f"  {'  '.join(padded)}".rstrip()


def percent(share: float) -> str:
    """Only none and all are shown as 0% and 100%."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def decibels(value: float | None, unit: str = "") -> str:
    if value is None:
        return "-"
    return "exact" if value == math.inf else f"{value:.1f}{unit}"


def quoted(names: Sequence[str]) -> str:
    """The first name, and the number of the others."""
    return some([f"'{name}'" for name in names], 1)
