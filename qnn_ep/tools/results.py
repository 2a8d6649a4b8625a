"""What the results have in common: they become text, plain data and HTML pages."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from qnn_ep import _native
from qnn_ep._util.resources import installed
from qnn_ep._util.text import printable, some
from qnn_ep.tools.model.files import output_file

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


def table_of_first(
    headers: Sequence[str], rows: Sequence[Sequence[object]], numbers: int, limit: int | None
) -> Iterator[str]:
    yield from table(headers, rows[:limit], numbers)
    if limit and len(rows) > limit:
        yield f"  and {len(rows) - limit:,} more; see --all"


def heading(model: str, backend: str, soc: str | None) -> str:
    return f"{model} on QNN {backend.upper()}" + (f" ({soc})" if soc else "")


def one_line(error: object) -> str:
    return " ".join(str(error).split())


def plain(value: Any, digits: int = 17) -> Any:
    """As JSON can hold it, which has no infinity or NaN. Floats keep this many digits."""
    if isinstance(value, Mapping):
        return {str(key): plain(item, digits) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, digits) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist(), digits)
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, int | str) else str(value)


def write_page(path: Path, template: str, **context: object) -> None:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(installed("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = environment.get_template(template).render(version=_native.VERSION, **context)
    with output_file(path) as partial:
        partial.write_text(page, "utf-8", "backslashreplace")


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
