"""Judges a model: all samples on the CPU provider, then the telling ones on the QNN backend."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qnn_ep._util import progress
from qnn_ep.errors import InputError
from qnn_ep.ir import chips
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.ir.tensor import Array
from qnn_ep.options import Options
from qnn_ep.tools.measure.cycles import Cost, cost_of
from qnn_ep.tools.measure.runners import Cpu, Npu
from qnn_ep.tools.measure.subject import Subject
from qnn_ep.tools.model.arithmetic import QUANTIZATION
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.inputs import Feed
from qnn_ep.tools.quantize.criterion import Criterion
from qnn_ep.tools.quantize.roles import Roles
from qnn_ep.tools.quantize.state import Step, state_links, with_own_state
from qnn_ep.tools.quantize.views import Agreement, Tally, agreements, tallied, views_of

# Of the float model's outputs and the NPU's, for one sample. Higher is better.
Score: TypeAlias = Callable[[Mapping[str, Array], Mapping[str, Array]], float]

_MOST_WORST = 3  # These go to the backend beside the held-out ones.
_TRIED_FIRST = 16  # Of many samples, those that were worst before may settle it.
_LEAST_NUMBERS = 512  # In all samples together. With fewer, a good figure may be luck.
_KEPT_BYTES = 1 << 28  # Of the float model's outputs. Those beyond are computed again.


class Mark(NamedTuple):
    """Of one sample on one engine."""

    score: float
    tallies: Sequence[Tally | None]


@dataclass(eq=False)
class Judgement:
    """The marks are by the sample's number."""

    score: float = 0
    on_cpu: dict[int, Mark] = field(default_factory=dict)
    on_backend: dict[int, Mark] = field(default_factory=dict)
    agreements: Sequence[Agreement] = ()


class Judge:
    """`original` is the float model, and `graph` shows how its outputs are made."""

    def __init__(
        self,
        chip: chips.Chip,
        options: Options,
        original: Path,
        graph: OnnxGraph,
        roles: Roles,
        score: Score | None,
    ) -> None:
        self.chip, self._options, self.roles, self.score = chip, options, roles, score
        self._float, self._kept, self._room = Cpu(original), dict[int, Feed](), _KEPT_BYTES
        self._worst_before: list[int] = []
        self._hardest: list[int] = []
        self.criterion = Criterion(graph, map(self._expected, roles.calibration))
        steps = (Step(feed, self._expected(n)) for n, feed in enumerate(roles.samples))
        self.state = state_links(steps)
        example = self._expected(roles.held_out[0])
        shown = {name: y for name, y in example.items() if name not in self.state.values()}
        self._views = list(views_of(graph, self.criterion, shown))
        self.numbers = round(fmean(self.criterion.numbers) * len(roles.samples))
        if score:  # A mistake in it shows now, and not after minutes.
            float(score(example, example))

    @property
    def has_few_numbers(self) -> bool:
        return self.numbers < _LEAST_NUMBERS

    def estimate(self, model: Path) -> Cost:
        soc = chips.with_estimates(self.chip).number
        return cost_of(self._open(model, soc_model=soc, profiling_level="basic"), QUANTIZATION)

    def accuracy(self, model: Path, floor: float, *, is_float: bool) -> Judgement:
        """A model that is under the `floor` on the CPU provider already goes no further."""
        found, held_out = Judgement(), self.roles.held_out
        if not is_float:
            found.on_cpu = self._screen(Cpu(model), floor)
        if is_float or self._overall(found) >= floor:
            ranked = dict.fromkeys([*self._hardest, *_worst_first(found.on_cpu)])
            worst = [number for number in ranked if number not in held_out]
            npu = self._open(model, soc_model=self.chip.number)
            with warnings.catch_warnings(action="ignore"):
                for number in (*held_out, *worst[: min(len(held_out) + 1, _MOST_WORST)]):
                    actual = npu.infer(self.roles.samples[number])
                    found.on_backend[number] = self._mark(self._expected(number), actual)
        found.score, marks = self._overall(found), found.on_cpu | found.on_backend
        found.agreements = agreements(self._views, [mark.tallies for mark in marks.values()])
        return found

    def find_hardest(self, in_8_bits: Path) -> None:
        """Coarse steps show the sample with the least room. HTP's own rounding will hit it too."""
        self._hardest = _worst_first(self._screen(Cpu(in_8_bits), -math.inf))[:1]

    def _overall(self, found: Judgement) -> float:
        """The worst SQNR; or the mean of the user's score, for all or for the held-out ones."""
        if not self.score:
            return min(mark.score for mark in (*found.on_cpu.values(), *found.on_backend.values()))
        unseen = [mark for n, mark in found.on_backend.items() if n in self.roles.held_out]
        groups = filter(None, (unseen, [*(found.on_cpu | found.on_backend).values()]))
        return min(fmean(mark.score for mark in marks) for marks in groups)

    def _screen(self, cpu: Cpu, floor: float) -> dict[int, Mark]:
        samples = self.roles.samples
        if not self.score and len(samples) > 4 * _TRIED_FIRST:
            marks = {
                n: self._mark(self._expected(n), cpu.infer(samples[n])) for n in self._worst_before
            }
            if any(mark.score < floor for mark in marks.values()):
                return marks
        marks, last = {}, None
        for number, feed in enumerate(samples):
            progress.advance(f"screening sample {number + 1} of {len(samples)}")
            fed = with_own_state(feed, self.state, *last) if last else feed
            last = self._expected(number), cpu.infer(fed)
            marks[number] = self._mark(*last)
        self._worst_before = _worst_first(marks)[:_TRIED_FIRST]
        return marks

    def _mark(self, expected: Feed, actual: Feed) -> Mark:
        score = (
            self.score(expected, actual) if self.score else self.criterion.against(expected)(actual)
        )
        return Mark(float(score), tallied(self._views, expected, actual))

    def _expected(self, number: int) -> Feed:
        if number in self._kept:
            return self._kept[number]
        label, load = self.roles.samples.each[number]
        try:
            outputs = self._float.infer(load())
        except ORT_ERRORS as error:
            raise InputError(f"the model does not run on {label}: {error}") from None
        for name in (x for x, y in outputs.items() if y.dtype.kind == "f" and np.isnan(y).any()):
            raise InputError(f"{label}: the float model's output '{name}' has NaN")
        self._room -= sum(y.nbytes for y in outputs.values())
        if self._room > 0:
            self._kept[number] = outputs
        return outputs

    def _open(self, model: Path, **options: Any) -> Npu:
        """With all on the NPU that can be, and no repair that could hide a wrong result."""
        feed = self.roles.samples[self.roles.held_out[0]]
        subject = Subject(model, feed, options=self._options.as_text())
        with warnings.catch_warnings(action="ignore"):
            return subject.experiment(offload_graph_io_quantization=False, **options)


def _worst_first(marks: Mapping[int, Mark]) -> list[int]:
    return sorted(marks, key=lambda number: marks[number].score)
