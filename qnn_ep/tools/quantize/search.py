"""Tries plans on the backend, from the one that is predicted to be just accurate enough."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from qnn_ep._util import progress
from qnn_ep.ir.source.cpu import RUN_FAILURES
from qnn_ep.tools.measure.cycles import Cost
from qnn_ep.tools.quantize.choice import Chooser, Precisions, predicted_db
from qnn_ep.tools.quantize.judge import Judge, Judgement
from qnn_ep.tools.quantize.noises import Noises
from qnn_ep.tools.results import one_line

# A few samples say little about the worst input, so a candidate with this much to spare goes first.
MARGIN_DB, CAUTIOUS_MARGIN_DB = 2.0, 6.0
# Losing this share of a detector's scores over 0.5 counts as this SQNR. It falls with the noise.
_LOST_SHARE, _LOST_DB, _LEAST_SCORES = 0.04, 25.0, 50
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
    judgement: Judgement | None = None
    failure: str = ""

    @property
    def score(self) -> float | None:
        return self.judgement.score if self.judgement else None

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
        margin = CAUTIOUS_MARGIN_DB if self.judge.has_few_numbers else MARGIN_DB
        return self.floor + (0 if self.judge.score else margin)

    def _worth(self, candidate: Candidate) -> float:
        """Its score, or less if it loses more detections than that SQNR should."""
        if not (found := candidate.judgement) or self.judge.score:
            return found.score if found else -math.inf
        counts = (
            (x.total * (1 - x.value), x.total)
            for x in found.agreements
            if x.measure == "scores_kept"
        )
        # One may be a near tie.
        lost = max(((n - 1) / max(total, _LEAST_SCORES) for n, total in counts), default=0)
        by_loss = _LOST_DB + 20 * math.log10(_LOST_SHARE / lost) if lost > 1e-9 else math.inf
        return min(found.score, by_loss)

    def add(self, candidate: Candidate) -> Candidate:
        self.candidates.append(candidate)
        progress.advance(f"estimating {candidate.name}")
        self._attempt(candidate, "estimate", self.judge.estimate)
        return candidate

    def propose(self, name: str, plan: Precisions) -> Candidate:
        known = (each for each in self.candidates if each.plan == plan)
        return next(known, None) or self.add(Candidate(name, self.write(plan), plan))

    def try_out(self, candidate: Candidate) -> float:
        if candidate.score is None and not candidate.failure:
            progress.advance(f"running {candidate.name}")
            accuracy = partial(
                self.judge.accuracy, floor=self.floor, is_float=candidate.plan is None
            )
            self._attempt(candidate, "judgement", accuracy)
        return self._worth(candidate)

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
            kinds = [("a16", (16,)), ("mixed", (8, 16))][: 1 if self.judge.has_few_numbers else 2]
            proposals = [
                self.propose(f"{name} {number}", chooser.plan(level, widths))
                for name, widths in kinds
            ]
            cheaper = min(proposals, key=lambda each: each.cost)
            assert cheaper.plan is not None
            best = self.best()
            if best and self.try_out(best) >= self._goal and not cheaper.beats(best):
                high, level = level, (low + level) / 2  # It gains too little. Try less accuracy.
                if number > 1:
                    return
                continue
            score, predicted = self.try_out(cheaper), predicted_db(cheaper.plan, noises)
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
        if ample := [each for each in scored if self._worth(each) >= self._goal]:
            return min(ample, key=lambda each: each.cost)
        enough = [each for each, score in scored.items() if score >= self.floor]
        return max(enough, key=self._worth, default=None)
