"""The explanation, comparison and profile of a model, as one HTML file."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from qnn_ep import _native
from qnn_ep._util.files import atomic_write, check_writable
from qnn_ep.errors import BackendError
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.tools.diagnose.compare import Comparison, compare_subject
from qnn_ep.tools.diagnose.experiments import NotComparable
from qnn_ep.tools.diagnose.explain import Explanation, explain_subject
from qnn_ep.tools.diagnose.picture import draw
from qnn_ep.tools.diagnose.profile import Profile, profile_subject
from qnn_ep.tools.measure.subject import FilePath, InputSource, ModelSource, Subject
from qnn_ep.tools.results import Result
from qnn_ep.tools.templates import template

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Report(Result):
    """A part that could not be made is None, and `notes` says why."""

    explanation: Explanation
    comparison: Comparison | None
    profile: Profile | None
    files: tuple[str, ...]
    notes: tuple[str, ...]

    def _lines(self, everything: bool) -> Iterator[str]:
        for part in filter(None, (self.explanation, self.comparison)):
            yield next(part._lines(everything))
        yield from (f"Note: {note}" for note in self.notes)
        yield f"Wrote {' and '.join(self.files)}"


def report(
    model: ModelSource,
    inputs: InputSource = None,
    *,
    out: FilePath,
    dims: Mapping[str, int] | None = None,
    reference: ModelSource | None = None,
    **options: object,
) -> Report:
    """Write what `explain`, `compare` and `profile` find to the HTML file `out`.

    The file opens offline, and holds names and figures but no weights or inputs. The other
    keywords are provider options.
    """
    return report_subject(Subject(model, inputs, dims, options), out, reference)


def report_subject(subject: Subject, out: FilePath, reference: ModelSource | None = None) -> Report:
    path = Path(out).expanduser()
    subject.protect([path], reference)
    check_writable(path)
    notes: list[str] = []

    def attempt(what: str, make: Callable[[], T]) -> T | None:
        try:
            return make()
        except Exception as error:
            if not isinstance(error, BackendError | NotComparable) and not isinstance(
                error, ORT_ERRORS
            ):
                raise
            notes.append(f"There is no {what}: {' '.join(str(error).split())}")
            return None

    with atomic_write(path) as partial:
        explanation, placement = explain_subject(subject)
        comparison = attempt("comparison", lambda: compare_subject(subject, reference))
        profile = attempt("profile", lambda: profile_subject(subject))
        with subject.progress("Drawing the graph"):
            picture = draw(placement)
        if picture is None:
            notes.append("There is no picture of the graph, because pygraphviz is not installed.")
        result = Report(explanation, comparison, profile, (str(path),), tuple(notes))
        partial.write_text(_render(result, picture), "utf-8", "backslashreplace")
    return result


def _render(result: Report, picture: Mapping[str, Any] | None) -> str:
    data = _finite(result.as_dict() | {"picture": picture, "files": ()})
    page = template("report.html.jinja")
    return page.render(title=result.explanation.model, version=_native.VERSION, data=data)


def _finite(value: Any) -> Any:
    """JSON has no infinity, and a page needs few digits."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else str(value)
    return value
