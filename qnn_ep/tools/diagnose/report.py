"""The explanation, comparison and profile of a model, as one HTML file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from qnn_ep._util import progress
from qnn_ep._util.files import check_writable
from qnn_ep.ir.source.cpu import RUN_FAILURES
from qnn_ep.tools.diagnose.compare import Comparison, compare_subject
from qnn_ep.tools.diagnose.experiments import NotComparable
from qnn_ep.tools.diagnose.explain import Explanation, explain_subject
from qnn_ep.tools.diagnose.picture import draw
from qnn_ep.tools.diagnose.profile import Profile, profile_subject
from qnn_ep.tools.measure.subject import ModelSource, Subject
from qnn_ep.tools.model.files import FilePath
from qnn_ep.tools.model.inputs import InputSource
from qnn_ep.tools.results import Result, one_line, plain, write_page

T = TypeVar("T")
_NO_RESULT: tuple[type[Exception], ...] = (NotComparable, *RUN_FAILURES)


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
        except _NO_RESULT as error:
            notes.append(f"There is no {what}: {one_line(error)}")
            return None

    explanation, placement = explain_subject(subject)
    comparison = attempt("comparison", lambda: compare_subject(subject, reference))
    profile = attempt("profile", lambda: profile_subject(subject))
    with progress.step("Drawing the graph"):
        picture = draw(placement)
    if picture is None:
        notes.append("There is no picture of the graph, because pygraphviz is not installed.")
    result = Report(explanation, comparison, profile, (str(path),), tuple(notes))
    data = plain(result.as_dict() | {"picture": picture, "files": ()}, digits=7)
    write_page(path, "report.html.jinja", title=explanation.model, data=data)
    return result
