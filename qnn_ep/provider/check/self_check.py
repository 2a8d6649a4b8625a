"""Compares one run of a graph with the CPU provider, and finds a repair if they differ."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from qnn_ep._util import progress
from qnn_ep.backend.backend import Backend
from qnn_ep.backend.calls import NO_CHECKS
from qnn_ep.backend.program import Variant
from qnn_ep.compiler.partition.lowering import Lowered
from qnn_ep.compiler.partition.plan import Partition
from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.errors import InputError
from qnn_ep.ir.source import SourceGraph, Value
from qnn_ep.ir.source.cpu import ORT_ERRORS, RunFailed
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.check.criterion import GOOD_DB
from qnn_ep.provider.check.reference import Reference, between_units
from qnn_ep.provider.check.replanning import Replanning
from qnn_ep.provider.check.trials import Trial, Trials
from qnn_ep.provider.planning import Planning
from qnn_ep.provider.run.pieces import Pieces, RunVariant

_BAD_INDEX = re.compile(
    r"while running (Gather|Scatter|RotaryEmbedding)\w* node.* "
    r"(indices|indice|index|position_ids)\b",
    re.I,
)


class Unchecked(Exception):
    """The CPU provider cannot run the partition: on these inputs, or on any."""

    def __init__(self, error: Exception) -> None:
        super().__init__(f"the CPU provider fails on it: {' '.join(str(error).split())}")
        self.is_for_good = not isinstance(error, RunFailed)


class Verdict(NamedTuple):
    trial: Trial | None  # A run that passed. None if the repair needs a CPU that is not allowed.
    repair: Repair | None
    is_provisional: bool = False


class SelfCheck:
    """Of `partition`, which is part of `model`, on `values`. Raises `Unchecked`."""

    def __init__(
        self,
        planning: Planning,
        model: SourceGraph,
        partition: Partition,
        values: Mapping[str, Value],
    ) -> None:
        self._planning, self._label, self.values = planning, partition.label, values
        graph = partition.subgraph(model, values)
        try:
            self.reference = Reference(graph, values, between_units(graph, partition.units))
        except ORT_ERRORS as error:
            if _BAD_INDEX.search(message := " ".join(str(error).split())):
                # HTP would return numbers for it.
                raise InputError(f"{self._label}: {message}") from None
            raise Unchecked(error) from None
        # No bound method: in a cycle, the check would keep its closed session's graphs alive.
        run_untried = partial(_run_untried, planning.connection.backend)
        replanning = Replanning(planning, partition.name, graph)
        self.trials = Trials(self.reference, replanning, run_untried)

    def run(self, pieces: Pieces, repair: Repair | None, run_variant: RunVariant) -> Verdict:
        """`pieces` have `repair` already."""
        trials, start = self.trials, repair or Repair("")
        first = trials.judge(pieces, start, run_variant)
        if not (problem := first.problem or self._lost_digits(first)):
            return Verdict(first, repair)

        from qnn_ep.provider.check.repair import Repairer

        options, allows_cpu = self._planning.options, self._planning.allows_cpu
        repairer = Repairer(trials, self._dump, options.repair_seconds, allows_cpu)
        problem = f"{self._label} failed its check: {problem}"
        progress.learned("check", f"{problem}.")
        found, passed = repairer.run(first, start._replace(problem=problem, outcome=""))
        if passed is first:
            return Verdict(first, repair)
        found = found.with_short_entries(self.reference.graph.whole)
        if passed and not found.outcome:
            sqnr_db = self.reference.sqnr_db(passed.results)
            found = found._replace(outcome="exact" if sqnr_db == math.inf else f"{sqnr_db:.1f} dB")
        return Verdict(passed, found, repairer.is_provisional)

    def _lost_digits(self, passed: Trial) -> str | None:
        """Rounding excuses such a result. It is still repaired if a few tensors are to blame."""
        if not self._planning.allows_cpu or self.reference.is_quantized:
            return None
        sqnr_db = self.reference.sqnr_db(passed.results)
        return f"half precision leaves it only {sqnr_db:.1f} dB" if sqnr_db < GOOD_DB else None

    def _dump(self, repair: Repair, culprits: Sequence[Lowered]) -> None:
        if self._planning.options.fault_dir:
            from qnn_ep.provider.check.fault_dump import dump_wrong_result

            dump_wrong_result(self.trials, repair, culprits)


def _run_untried(
    backend: Backend, variant: Variant, arrays: Mapping[str, Array]
) -> Mapping[str, Array]:
    return variant.run(arrays, NO_CHECKS, backend.run_untried)
