"""Shrink a dump to the fewest ops that still fail in the same way."""

from __future__ import annotations

import contextlib
import itertools
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from qnn_ep._util.search import Budget, minimize
from qnn_ep.errors import Error, InputError
from qnn_ep.saver import scrub as scrubbing
from qnn_ep.saver.engine import run_engine
from qnn_ep.saver.outcome import Finding
from qnn_ep.saver.piece import Piece, take_piece
from qnn_ep.saver.reader import read_trace
from qnn_ep.saver.replay import backends_for, without_op_packages
from qnn_ep.saver.trace import Blob, Call, Library, Op, TensorType, Trace
from qnn_ep.saver.trial import Bench, Result, first_failure, is_alike
from qnn_ep.saver.writer import check_destination, write_dump

# A candidate hangs if it takes this much longer than the whole dump did.
_TIMEOUT_FACTOR, _TIMEOUT_SECONDS = 5, 60

Progress = Callable[[str], AbstractContextManager[object]]


@dataclass(frozen=True, slots=True)
class Reduction:
    trace: Trace
    failure: Finding
    ops: tuple[Op, ...]  # With their own names, even if the dump is scrubbed.
    ops_before: int
    attempts: int
    complete: bool
    notes: list[str]


def origin(op: Op) -> str:
    """Our provider names an op "<ONNX node>#<n>". Qualcomm's starts with the node's name too."""
    return re.sub(r"#\d+$", "", op.name)


def _bench_for(trace: Trace, call: Call, backend: str | None, bench: Bench) -> Bench:
    libraries = replace(trace, libraries=(trace.libraries[call.library],))
    return replace(bench, backend=backends_for(libraries, backend)[0], in_float=False)


def _find_wrong_result(
    trace: Trace, backend: str | None, template: Bench
) -> tuple[Piece, Finding, Bench]:
    distinct = {(run.graph, run.inputs): run for run in trace.runs}
    problem = "every call succeeds, and the results agree with the CPU backend's within tolerance"
    for run in distinct.values():
        bench = _bench_for(trace, run, backend, template)
        try:
            piece = bench.with_expected(take_piece(trace, run))
        except InputError as error:
            problem = f"every call succeeds, and a result cannot be checked: {error}"
            continue
        if failure := bench.run(piece).failure:
            return piece, failure, bench
    raise InputError(f"nothing to reduce: {problem if distinct else 'every call succeeds'}")


def _as_recorded(result: Result, backend_id: int) -> Trace:
    """The trace of a failed trial, with the statuses and outputs that it had."""
    failure, recorded = result.failure, result.trace.libraries[0]
    assert failure
    *calls, last = (call for call in result.trace.calls if call.number <= failure.call)
    if failure.kind == "output":
        outputs = zip(last.outputs, result.outputs, strict=True)
        last = replace(last, outputs=tuple(replace(o, data=Blob.of(d or b"")) for o, d in outputs))
    else:
        last = replace(last, status=failure.status)
    library = replace(recorded, computes=True)
    if backend_id != recorded.backend_id:
        library = Library(backend_id, True)
        calls = [replace(call, configs=()) for call in calls]
    return replace(result.trace, libraries=(library,), calls=(*calls, last))


class _Reducer:
    def __init__(self, bench: Bench, failure: Finding, progress: Progress) -> None:
        self.bench, self.failure, self.progress = bench, failure, progress
        self.notes: list[str] = []
        self._numbers = itertools.count(1)

    def attempt(self, piece: Piece) -> Result | None:
        """The result, if the piece fails in the same way."""
        with self.progress(f"Attempt {next(self._numbers)}, with {len(piece.ops)} ops"):
            if self.failure.kind == "output":
                try:
                    piece = self.bench.with_expected(piece)
                except InputError:
                    return None
            result = self.bench.run(piece)
        return result if is_alike(result.failure, self.failure) else None

    def fails(self, piece: Piece) -> bool:
        return self.attempt(piece) is not None

    def shrink(self, piece: Piece, budget: Budget) -> tuple[Piece, bool]:
        if piece.unused and self.fails(lean := replace(piece, unused=())):
            piece = lean
        if piece.runs:
            try:
                piece = self.bench.with_inner_values(piece)
            except InputError as error:
                self.notes.append(f"tensors that became inputs hold zeros, because {error}")
        ops, step = list(piece.ops), 1
        if self.failure.output is not None:
            # Cut from the front first: what then spoils the wrong output is its cause, whereas an
            # early tensor may be off with no effect on it.
            step = -1
            causes = piece.ancestors(piece.of_type(TensorType.OUTPUT)[self.failure.output])
            if len(causes) < len(ops) and self.fails(piece.keeping(causes)):
                ops = causes
        found = minimize(
            ops[::step], lambda kept: self.fails(piece.keeping(kept[::step])), budget, origin
        )
        smallest = piece.keeping(found.items[::step])
        # `keeping` rebuilds the graph, so if no op was dropped, that form has not been tried yet.
        is_proven = len(found.items) < len(piece.ops) or (ops and self.fails(smallest))
        return smallest if is_proven else piece, found.complete


def reduce(
    folder: Path,
    out: Path,
    *,
    backend: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    scrub: bool = False,
    timeout: float | None = None,
    budget: Budget | None = None,
    progress: Progress = contextlib.nullcontext,
) -> Reduction:
    """The arguments are those of `qnn-ep reduce`."""
    trace = without_op_packages(read_trace(folder))
    check_destination(trace, out)
    backends, started = backends_for(trace, backend), time.monotonic()
    with progress("Looking for the failure"):
        outcome = run_engine(trace, backends, timeout=timeout)
        default_timeout = _TIMEOUT_SECONDS + _TIMEOUT_FACTOR * (time.monotonic() - started)
        bench = Bench(backends[0], timeout or default_timeout, rtol, atol)
        failure = first_failure(finding for finding in outcome.findings if finding.kind != "output")
        if failure is None:
            piece, failure, bench = _find_wrong_result(trace, backend, bench)
        elif call := next((call for call in trace.calls if call.number == failure.call), None):
            piece, bench = take_piece(trace, call), _bench_for(trace, call, backend, bench)
        else:
            raise InputError(failure.message)

    reducer = _Reducer(bench, failure, progress)
    if failure.kind != "output" and not reducer.fails(piece):
        raise Error(f"{failure.message}, but not when its graph is replayed alone")
    smallest, complete = reducer.shrink(piece, budget or Budget())
    shared, notes = smallest, reducer.notes
    if scrub:
        shared, kept = scrubbing.scrub(smallest, reducer.fails)
        notes += [f"not scrubbed, because the failure needs them: {what}" for what in kept]
    if bench.in_float and failure.kind == "output":
        notes.append("the CPU backend lacks this graph's types, so it computed in float32")
    result = reducer.attempt(shared)
    if result is None or result.failure is None:
        raise Error(f"{failure.message}, but not every time, so it cannot be reduced")
    backend_id = outcome.backend_id if backend else piece.source.libraries[0].backend_id
    written = write_dump(_as_recorded(result, backend_id), out)
    number = len(written.calls)
    message = result.failure.message.replace(f"call {result.failure.call},", f"call {number},", 1)
    failure = replace(result.failure, call=number, message=message)
    ops = smallest.ops[: sum(call.op is not None for call in written.calls)]  # Up to the failure.
    return Reduction(written, failure, ops, len(piece.ops), bench.attempts, complete, notes)
