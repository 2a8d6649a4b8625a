"""Finds the options that give a model the fewest estimated cycles, at the same accuracy."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from qnn_ep._util import progress
from qnn_ep.compiler.optimize.effort import longer_finalize
from qnn_ep.compiler.pipeline import OPTIMIZATIONS
from qnn_ep.errors import BackendError, Error
from qnn_ep.ir import chips
from qnn_ep.ir.source.cpu import RUN_FAILURES
from qnn_ep.options import Options, Trait, parse_options
from qnn_ep.tools.measure.accuracy import compare
from qnn_ep.tools.measure.cycles import Cost, cost_of
from qnn_ep.tools.measure.isolation import child_process
from qnn_ep.tools.measure.runners import Cpu, Npu, Runnable
from qnn_ep.tools.model.inputs import Feed, settings_for

_MODE = "htp_graph_finalization_optimization_mode"
_TOLERATED_DB = 1.0
_ENOUGH_DB = 70.0  # Half precision's own rounding.


@dataclass(frozen=True, slots=True)
class Alternative:
    change: str  # As `key=value`.
    cycles: int | None
    sqnr_db: float | None  # Of the worst output. Measured only if the cycles are fewer.
    verdict: str


@dataclass(frozen=True, slots=True)
class Tuning:
    options: Mapping[str, str]  # To be laid over the given ones.
    estimated_for: int  # A SoC.
    cycles_before: int
    cycles_after: int
    sqnr_db_before: float
    alternatives: tuple[Alternative, ...]


class _Measured(NamedTuple):
    cost: Cost
    sqnr_db: float | None
    fired: frozenset[str]  # The rules that changed the graph.


def tuned(model: Runnable, options: Options, feed: Feed, dims: Mapping[str, int]) -> Tuning:
    """Tries one change at a time, and keeps each that wins. What `options` sets is left alone.

    A child process does that, since the estimate may be for another chip, and a change may crash.
    """
    soc = chips.with_estimates(chips.chip(options.soc_model or chips.DEFAULT_ON_EMULATOR)).number
    fixed = options.without(Trait.OBSERVES | Trait.WRITES_FOLDER | Trait.NAMES_CHIP)
    fixed = replace(
        fixed, soc_model=soc, profiling_level="basic", verify="off", worker_process=False
    )
    won: dict[str, str] = {}
    tried = []
    with child_process() as child:
        with progress.step("Estimating the default graph"):
            first = best = child.call(_measure, model, dims, feed, fixed, inf)
        if not first.cost.cycles or first.sqnr_db is None:
            raise BackendError("tuning needs HTP's estimate, and there is none for this model")
        least_db = min(first.sqnr_db, _ENOUGH_DB) - _TOLERATED_DB
        for key, value in _changes(options, first.fired):
            earlier = won.get(key, ",".join(options.rewrites)) if key == "rewrites" else ""
            candidate, change = won | {key: f"{earlier},{value}".lstrip(",")}, f"{key}={value}"
            changed = parse_options(fixed.as_text() | candidate)
            try:
                with progress.step(f"Trying {change}"):
                    found = child.call(_measure, model, dims, feed, changed, best.cost.cycles)
            except Error as error:
                tried.append(Alternative(change, None, None, f"failed: {error}"))
                continue
            verdict = _verdict(found, best, least_db)
            tried.append(Alternative(change, found.cost.cycles, found.sqnr_db, verdict))
            if verdict == "kept":
                won, best = candidate, found
    return Tuning(won, soc, first.cost.cycles, best.cost.cycles, first.sqnr_db, tuple(tried))


def _changes(options: Options, fired: frozenset[str]) -> Iterator[tuple[str, str]]:
    if not getattr(options, _MODE) and longer_finalize.name not in fired:
        yield _MODE, "3"
    named = {name.lower().removeprefix("-") for name in options.rewrites}
    for step in reversed(OPTIMIZATIONS):
        if step.tuned and step.name in fired and named.isdisjoint((step.name, "all")):
            yield "rewrites", f"-{step.name}"


def _verdict(found: _Measured, best: _Measured, least_db: float) -> str:
    if (
        found.cost.uncosted_ops > best.cost.uncosted_ops
        or found.cost.cpu_nodes > best.cost.cpu_nodes
    ):
        return "leaves more out of the estimate"
    if found.sqnr_db is None:
        return "no faster"
    return "kept" if found.sqnr_db >= least_db else "less accurate"


def _measure(
    model: Runnable, dims: Mapping[str, int], feed: Feed, options: Options, cycles_to_beat: float
) -> _Measured:
    with warnings.catch_warnings(action="ignore"):
        npu = Npu(model, options, settings_for(dims))
    provider = npu.provider
    fired = {each.rule for node in provider.nodes for v in node.variants for each in v.trace}
    cost, sqnr_db = cost_of(npu), None
    if cost.cycles < cycles_to_beat:
        try:
            sqnr_db = compare(Cpu(model), npu, [feed]).worst_db
        except RUN_FAILURES as error:
            raise BackendError(f"the model does not run on the inputs: {error}") from None
    return _Measured(cost, sqnr_db, frozenset(fired))
