"""Finds the options that give a model the fewest estimated cycles, at the same accuracy."""

from __future__ import annotations

import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import onnxruntime as ort

from qnn_ep.api import provider_of, session
from qnn_ep.backend.profile import ESTIMATED_CYCLES, UNCOSTED_OPS
from qnn_ep.compiler.optimize.effort import longer_finalize
from qnn_ep.compiler.pipeline import OPTIMIZATIONS
from qnn_ep.errors import BackendError, Error
from qnn_ep.ir import chips
from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.ir.tensor import Array
from qnn_ep.options import parse_options
from qnn_ep.tools.measure.trial import deviations, timed_run

_MODE = "htp_graph_finalization_optimization_mode"
_TOLERATED_DB = 1.0
_ENOUGH_DB = 70.0  # Half precision's own rounding.
# These record or reuse a compilation, or name a chip; a trial must do neither.
_NOT_FOR_TRIALS = (
    "cache_dir", "dump_json_qnn_graph", "htp_arch", "profiling_file_path", "qnn_saver_path",
    "saver_dir", "dump_qnn_ir_dlc",
)  # fmt: skip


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


class _Job(NamedTuple):
    model: str | os.PathLike[str]
    feed: Mapping[str, Array]
    session_options: Callable[[], ort.SessionOptions]


class _Outcome(NamedTuple):
    cycles: int
    uncounted: tuple[int, int]  # Ops that the estimate leaves out, and nodes on the CPU.
    sqnr_db: float | None
    fired: frozenset[str]


def tune(
    model: str | os.PathLike[str],
    options: Mapping[str, object],
    feed: Mapping[str, Array],
    *,
    session_options: Callable[[], ort.SessionOptions] = ort.SessionOptions,
    progress: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> Tuning:
    """Tries one change at a time, and keeps each that wins. What `options` sets is left alone.

    The trials run in a child process, since the SoC is process-wide state in the backend and a
    trial may crash it. So `session_options` must be picklable.
    """
    with warnings.catch_warnings(action="ignore"):
        given = parse_options(options)
    soc = chips.with_estimates(chips.chip(given.soc_model or chips.DEFAULT_ON_EMULATOR)).number
    fixed = {key: value for key, value in options.items() if key not in _NOT_FOR_TRIALS}
    fixed |= {"soc_model": soc, "profiling_level": "basic", "verify": "off", "worker_process": 0}
    won: dict[str, str] = {}
    tried = []
    with _Child(_Job(model, feed, session_options)) as child:
        with progress("Estimating the default graph"):
            first = best = child.measure(fixed, inf)
        if not first.cycles or first.sqnr_db is None:
            raise BackendError("tuning needs HTP's estimate, and there is none for this model")
        least_db = min(first.sqnr_db, _ENOUGH_DB) - _TOLERATED_DB
        for key, value in _changes(given.rewrites, _MODE in options, first.fired):
            earlier = won.get(key, ",".join(given.rewrites)) if key == "rewrites" else ""
            candidate, change = won | {key: f"{earlier},{value}".lstrip(",")}, f"{key}={value}"
            try:
                with progress(f"Trying {change}"):
                    outcome = child.measure(fixed | candidate, best.cycles)
            except Error as error:
                tried.append(Alternative(change, None, None, f"failed: {error}"))
                continue
            verdict = _verdict(outcome, best, least_db)
            tried.append(Alternative(change, outcome.cycles, outcome.sqnr_db, verdict))
            if verdict == "kept":
                won, best = candidate, outcome
    return Tuning(won, soc, first.cycles, best.cycles, first.sqnr_db, tuple(tried))


def _changes(
    forced: tuple[str, ...], mode_is_set: bool, fired: frozenset[str]
) -> Iterator[tuple[str, str]]:
    if not mode_is_set and longer_finalize.name not in fired:
        yield _MODE, "3"
    named = {name.lower().removeprefix("-") for name in forced}
    for step in reversed(OPTIMIZATIONS):
        if step.tuned and step.name in fired and named.isdisjoint((step.name, "all")):
            yield "rewrites", f"-{step.name}"


def _verdict(outcome: _Outcome, best: _Outcome, least_db: float) -> str:
    if any(new > old for new, old in zip(outcome.uncounted, best.uncounted, strict=True)):
        return "leaves more out of the estimate"
    if outcome.sqnr_db is None:
        return "no faster"
    return "kept" if outcome.sqnr_db >= least_db else "less accurate"


class _Child(AbstractContextManager["_Child"]):
    """One process serves the trials, until one kills it."""

    def __init__(self, job: _Job) -> None:
        self._job = job
        self._pool: ProcessPoolExecutor | None = None

    def measure(self, options: Mapping[str, object], to_beat: float) -> _Outcome:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(_measure, self._job, options, to_beat).result()
        except BrokenProcessPool:
            self.__exit__()
            raise BackendError("the backend crashed") from None

    def __exit__(self, *error: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None


def _measure(job: _Job, options: Mapping[str, object], to_beat: float) -> _Outcome:
    with warnings.catch_warnings(action="ignore"):
        opened = session(job.model, job.session_options(), **options)
    provider = provider_of(opened)
    fired = {each.rule for node in provider.nodes for v in node.variants for each in v.trace}
    events = provider.take_events()
    cycles, uncosted = (
        sum(e.value for e in events if e.type == t) for t in (ESTIMATED_CYCLES, UNCOSTED_OPS)
    )
    sqnr_db = None
    if cycles < to_beat:
        try:
            expected, actual = (timed_run(s, job.feed)[0] for s in (cpu_session(job.model), opened))
        except Exception as error:  # ONNX Runtime's own kinds do not cross to the parent.
            raise BackendError(f"the model does not run on the inputs: {error}") from None
        sqnr_db = min((each.sqnr_db for each in deviations(expected, actual)), default=inf)
    return _Outcome(cycles, (uncosted, len(list(provider.refusals()))), sqnr_db, frozenset(fired))
