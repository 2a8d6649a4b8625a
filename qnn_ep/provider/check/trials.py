"""Runs a partition in other forms, or with only some nodes on the NPU, and judges each run."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from qnn_ep.backend.status import BackendDied, CallError
from qnn_ep.compiler.fusions.scaling import held_exponents
from qnn_ep.compiler.partition.plan import RefusedAt
from qnn_ep.compiler.partition.remedies import Repair, scaled_tensors
from qnn_ep.ir.source import SourceNode
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.check.reference import Reference
from qnn_ep.provider.check.replanning import Replanning
from qnn_ep.provider.check.survey import limit_of
from qnn_ep.provider.check.ties import Ties
from qnn_ep.provider.run.pieces import Pieces, RunVariant

NEAR_THE_FLOOR_DB = 45.0  # A result this good has lost nothing that matters to an overflow.
HARMLESS_DB = 55.0  # An overflow that leaves this much does no more than rounding.
_LEAST_MASK = 1000.0


class Trial(NamedTuple):
    pieces: Pieces
    results: Mapping[str, Array]  # Empty if the run failed.
    problem: str | None
    # A hang, or a search that was cut short, may be the machine's doing. It is not kept.
    is_provisional: bool = False


@dataclass(eq=False)
class Trials:
    reference: Reference
    replanning: Replanning
    run_variant: RunVariant

    @cached_property
    def _ties(self) -> Ties:
        return Ties(self.reference)

    def judge(self, pieces: Pieces, repair: Repair, run_variant: RunVariant) -> Trial:
        """One run of `pieces`, which is the whole partition with `repair`."""
        trial = self._run(pieces, run_variant, self.reference.problem)
        if trial.problem and trial.results and self._ties and self._are_ties(trial, repair):
            return trial._replace(problem=None)
        return (
            trial if trial.problem else trial._replace(problem=self._hidden_overflow(trial, repair))
        )

    def rooms(self, pieces: Pieces, repair: Repair) -> dict[str, float]:
        """How many times each tensor on the NPU could grow. Under 1, it overflows."""
        reference, options = self.reference, self.replanning.planning.options
        if not self.replanning.planning.connection.backend.target.is_htp:
            return {}
        graph, edges = reference.graph, pieces.edges
        exponents = held_exponents(
            graph, scaled_tensors(graph, repair.applied_to(options).scaled_nodes)
        )
        on_npu = {y for each in pieces.partitions for node in each.nodes for y in node.outputs}
        found = {}
        for name, (least, most) in reference.survey.ranges.items():
            if name not in edges and not (name in exponents and name in on_npu):
                continue
            if limit := limit_of(graph.values[name]):
                # Only a mask's large negative values are there on purpose.
                least = 0 if -least > max(most, _LEAST_MASK) and reference.is_mask(name) else least
                scale = 1 if name in edges else 2.0 ** exponents[name]
                found[name] = limit * scale / max(most, -least) if most or least else math.inf
        return found

    def overflowing(self, pieces: Pieces, repair: Repair) -> list[str]:
        return [name for name, room in self.rooms(pieces, repair).items() if room < 1]

    def _hidden_overflow(self, trial: Trial, repair: Repair) -> str | None:
        """Flattened peaks can leave a result that would pass for one with rounding errors."""
        if (sqnr_db := self.reference.sqnr_db(trial.results)) >= NEAR_THE_FLOOR_DB:
            return None
        names = self.overflowing(trial.pieces, repair)
        if not names or not self.reference.suffers_from(names, HARMLESS_DB):
            return None
        return f"it has {sqnr_db:.1f} dB against the CPU provider, and an overflow shows in it"

    def whole(self, repair: Repair, watched: Collection[str] = ()) -> Trial:
        plan = self.replanning.plan(repair, watched)
        trial = self.judge(Pieces(plan), repair, self.run_variant)
        return trial._replace(is_provisional=trial.is_provisional or plan.is_provisional)

    def without(self, on_cpu: Collection[SourceNode], repair: Repair) -> Trial:
        """An experiment. Its graphs also hand out what near ties are judged by."""
        plan = self.replanning.experiment(repair, on_cpu, self._ties.exposed)
        if failed := [r for r in plan.refusals if r.stage is RefusedAt.FINALIZE]:
            return Trial(Pieces(plan), {}, str(failed[0]), plan.is_provisional)
        return self._run(Pieces(plan), self.run_variant, self._problem_beyond_ties)

    def _problem_beyond_ties(self, results: Mapping[str, Array]) -> str | None:
        problem = self.reference.problem(results)
        return self._ties.problem(results) if problem and self._ties else problem

    def _are_ties(self, trial: Trial, repair: Repair) -> bool:
        if not self._ties.exposed:
            return self._ties.problem(trial.results) is None
        # More outputs can change what the backend fuses, so the first results are the ones judged.
        exposed = self.without((), repair).results
        return bool(exposed) and self._ties.problem({**exposed, **trial.results}) is None

    def _run(
        self,
        pieces: Pieces,
        run_variant: RunVariant,
        problem_of: Callable[[Mapping[str, Array]], str | None],
    ) -> Trial:
        try:
            results = pieces.run(self.reference.values, run_variant)
        except (BackendDied, CallError) as error:
            return Trial(pieces, {}, str(error), isinstance(error, BackendDied) and error.hung)
        except ORT_ERRORS as error:
            return Trial(pieces, {}, f"a CPU node fails on the NPU's results: {error}")
        return Trial(pieces, results, problem_of(results))
