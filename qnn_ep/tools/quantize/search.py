"""Tries plans on the backend, from the one that is predicted to be just accurate enough."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from qnn_ep._util import progress
from qnn_ep.ir.source.cpu import RUN_FAILURES
from qnn_ep.tools.measure.cycles import Cost
from qnn_ep.tools.quantize.choice import Chooser, Precisions, predicted_db
from qnn_ep.tools.quantize.judge import Judge
from qnn_ep.tools.quantize.noises import Noises
from qnn_ep.tools.results import one_line

# A few samples say little about the worst input, so a candidate with this much to spare goes first.
MARGIN_DB = 2.0
_ROUNDS = 5
_LEVELS_DB = 5.0, 70.0  # The predictions that are searched between.
_CLOSE_DB = 1.0
_LEAST_GAIN = 0.01  # Of the cycles.


@dataclass(eq=False)
class Candidate:
    name: str
    files: Sequence[Path]
    plan: Precisions | None = None  # None for the float model.
    estimate: Cost | None = None
    score: float | None = None
    failure: str = ""

    @property
    def cost(self) -> tuple[float, float]:
        """Nodes on the CPU count first, because the cycles leave their work out."""
        return (self.estimate.cpu_nodes, self.estimate.cycles) if self.estimate else (math.inf, 0)

    def beats(self, other: Candidate) -> bool:
        on_cpu, cycles = other.cost
        return self.cost < (on_cpu, cycles * (1 - _LEAST_GAIN))


@dataclass(eq=False)
class RecipeSearch:
    """`write` makes the files of a plan."""

    judge: Judge
    floor: float
    write: Callable[[Precisions], Sequence[Path]]
    candidates: list[Candidate] = field(default_factory=list)

    @property
    def _goal(self) -> float:
        return self.floor + (0 if self.judge.score else MARGIN_DB)

    def add(self, candidate: Candidate) -> Candidate:
        self.candidates.append(candidate)
        progress.advance(f"estimating {candidate.name}")
        self._attempt(candidate, "estimate", self.judge.estimate)
        return candidate

    def propose(self, name: str, plan: Precisions) -> Candidate:
        known = (each for each in self.candidates if each.plan == plan)
        return next(known, None) or self.add(Candidate(name, self.write(plan), plan))

    def run_on_backend(self, candidate: Candidate) -> float:
        if candidate.score is None and not candidate.failure:
            progress.advance(f"running {candidate.name}")
            self._attempt(candidate, "score", self.judge.accuracy)
        return -math.inf if candidate.score is None else candidate.score

    def _attempt(self, candidate: Candidate, what: str, measure: Callable[[Path], object]) -> None:
        try:
            setattr(candidate, what, measure(candidate.files[0]))
        except RUN_FAILURES as error:
            candidate.failure = one_line(error)

    def refine(self, chooser: Chooser, noises: Noises) -> None:
        """Looks for the lowest prediction at which the backend reaches the goal."""
        low, high = _LEVELS_DB
        level = (low + high) / 2 if self.judge.score else min(max(self._goal + 1, low), high)
        for number in range(1, _ROUNDS + 1):
            # Conversions can keep the backend from fusing, so 16 bits throughout may be faster.
            proposals = [
                self.propose(f"{name} {number}", chooser.plan(level, widths))
                for name, widths in (("a16", (16,)), ("mixed", (8, 16)))
            ]
            cheaper = min(proposals, key=lambda each: each.cost)
            assert cheaper.plan is not None
            best = self.best()
            if best and self.run_on_backend(best) >= self._goal and not cheaper.beats(best):
                high, level = level, (low + level) / 2  # It gains too little. Try less accuracy.
                if number > 1:
                    return
                continue
            score, predicted = self.run_on_backend(cheaper), predicted_db(cheaper.plan, noises)
            if best := self.best():
                progress.learned("best", f"{best.name} reaches {best.score:.4g}.")
            if score >= self._goal:
                high = level
            else:
                low = max(level, predicted)
            is_close = not self.judge.score and 0 <= score - self._goal < _CLOSE_DB
            if is_close or high - low < _CLOSE_DB or (score < self._goal and predicted < level):
                return
            guess = predicted + self._goal + _CLOSE_DB / 2 - score
            level = guess if not self.judge.score and low < guess < high else (low + high) / 2

    def best(self, faster_than: Candidate | None = None) -> Candidate | None:
        """The fastest with a margin; or else the most accurate, if that reaches the floor."""
        scored = {x: x.score for x in self.candidates if x.plan is not None and x.score is not None}
        if faster_than:
            scored = {x: score for x, score in scored.items() if x.cost < faster_than.cost}
        if ample := [each for each, score in scored.items() if score >= self._goal]:
            return min(ample, key=lambda each: each.cost)
        enough = [each for each, score in scored.items() if score >= self.floor]
        return max(enough, key=scored.__getitem__, default=None)
