"""Gives a graph's untried run its verdict: right, repaired, or beyond checking."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from qnn_ep._util import progress
from qnn_ep.backend.calls import NO_CHECKS
from qnn_ep.backend.program import Variant
from qnn_ep.compiler.fusions.masks import is_absorbed
from qnn_ep.compiler.partition.lowering import Lowered
from qnn_ep.compiler.partition.plan import Partition
from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.errors import InputError
from qnn_ep.ir.source import SourceGraph, SourceNode, Value
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.check.reference import Reference
from qnn_ep.provider.check.replanning import Replanning
from qnn_ep.provider.check.trials import Trial, Trials
from qnn_ep.provider.planning import Planning
from qnn_ep.provider.run.pieces import Pieces, RunVariant

_BAD_INDEX = re.compile(r"while running (Gather|Scatter)\w* node.* (indices|indice|index)\b", re.I)


class Unchecked(Exception):
    """The CPU provider cannot run the partition, as with an operator that it does not have."""


class Verdict(NamedTuple):
    trial: Trial | None  # A run that passed. None if the repair needs a CPU that is not allowed.
    repair: Repair | None
    is_conclusive: bool = True  # Not so if the inputs left nothing to compare.
    is_provisional: bool = False


@dataclass(eq=False)
class SelfCheck:
    """For one partition. `model` is the graph that it is part of."""

    planning: Planning
    model: SourceGraph
    partition: Partition

    def run(
        self,
        pieces: Pieces,
        repair: Repair | None,
        values: Mapping[str, Value],
        run_variant: RunVariant,
        known: Sequence[Repair],
    ) -> Verdict:
        """`pieces` has `repair` already. The `known` repairs have mended other shapes."""
        trials, start = self._trials(values), repair or Repair("")
        first = trials.judge(pieces, start, run_variant)
        if not first.problem:
            return Verdict(first, repair, not trials.reference.says_nothing)
        for earlier in known:
            if earlier is not repair and not (trial := trials.whole(earlier)).problem:
                return Verdict(trial, earlier, is_provisional=trial.is_provisional)

        from qnn_ep.provider.check.repair import Repairer

        search = Repairer(
            trials,
            partial(self._dump, trials),
            self.planning.options.repair_seconds,
            self.planning.allows_cpu,
        )
        problem = f"{self.partition.label} failed its check: {first.problem}"
        progress.learned("check", f"{problem}.")
        found, passed = search.run(first, start._replace(problem=problem, outcome=""))
        if passed and not found.outcome:
            sqnr_db = trials.reference.sqnr_db(passed.results)
            found = found._replace(outcome="exact" if sqnr_db == math.inf else f"{sqnr_db:.1f} dB")
        return Verdict(passed, found, is_provisional=search.is_provisional)

    def _trials(self, values: Mapping[str, Value]) -> Trials:
        graph = self.partition.subgraph(self.model, values)
        inner = {name for unit in self.partition.units for name in _only_read_within(graph, unit)}

        @cache
        def is_mask(name: str) -> bool:
            maker = self.model.producers.get(name)
            return maker is not None and is_absorbed(self.model, maker)

        try:
            reference = Reference(graph, values, graph.producers.keys() - inner, is_mask)
        except ORT_ERRORS as error:
            message = " ".join(str(error).split())
            if _BAD_INDEX.search(message):  # HTP would return numbers for it.
                raise InputError(f"{self.partition.label}: {message}") from None
            raise Unchecked(message) from None
        return Trials(reference, Replanning(self.planning, self.partition.name, graph), self._run)

    def _run(self, variant: Variant, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        execute = self.planning.connection.backend.run_untried
        return variant.run(arrays, NO_CHECKS, execute)

    def _dump(self, trials: Trials, repair: Repair, culprits: Sequence[Lowered]) -> None:
        if self.planning.options.fault_dir:
            from qnn_ep.provider.check.fault_dump import dump_wrong_result

            dump_wrong_result(trials, repair, culprits)


def _only_read_within(graph: SourceGraph, unit: Sequence[SourceNode]) -> list[str]:
    made = (name for node in unit for name in node.outputs if name not in graph.output_names)
    return [name for name in made if all(reader in unit for reader in graph.readers[name])]
