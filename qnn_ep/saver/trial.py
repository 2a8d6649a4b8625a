"""Try pieces on a backend, each in a child process, and say how they fail."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from qnn_ep._util.scratch import scratch_folder
from qnn_ep.backend.discovery import find_backend
from qnn_ep.errors import InputError
from qnn_ep.saver import values
from qnn_ep.saver.engine import run_engine
from qnn_ep.saver.outcome import Finding
from qnn_ep.saver.piece import Piece
from qnn_ep.saver.replay import saved_output
from qnn_ep.saver.trace import Blob, TensorType, Trace
from qnn_ep.saver.widen import widen


def first_failure(findings: Iterable[Finding]) -> Finding | None:
    """Leaves out calls that merely did better than recorded, and the validator's refusals."""
    for finding in findings:
        is_refusal = finding.status and finding.function == "backendValidateOpConfig"
        if finding.status != 0 and not is_refusal:
            return finding
    return None


def is_alike(one: Finding | None, other: Finding) -> bool:
    def way(finding: Finding) -> tuple[object, ...]:
        return (
            finding.function,
            finding.status,
            finding.signal,
            finding.kind == "timeout",
            finding.kind == "output",
        )

    return one is not None and way(one) == way(other)


@dataclass(frozen=True, slots=True)
class Result:
    trace: Trace
    failure: Finding | None
    outputs: list[bytes | None]  # Of its run, if that was made.


@dataclass(slots=True)
class Bench:
    backend: Path
    timeout: float | None
    rtol: float | None = None
    atol: float | None = None
    in_float: bool = False  # Set once the CPU backend has refused a graph's own types.
    attempts: int = 0

    def run(self, piece: Piece, backend: Path | None = None) -> Result:
        trace = piece.to_trace(
            -1 if self.rtol is None else self.rtol, -1 if self.atol is None else self.atol
        )
        last = trace.calls[-1]
        self.attempts += 1
        with scratch_folder() as scratch:
            outcome = run_engine(
                trace, [backend or self.backend, "--out", scratch], timeout=self.timeout
            )
            outputs = [saved_output(scratch, last.number, i) for i in range(len(last.outputs))]
        return Result(trace, first_failure(outcome.findings), outputs)

    def reference(self, piece: Piece) -> dict[int, NDArray[Any]]:
        """The real values of the piece's outputs on the CPU backend. Raises InputError."""
        piece = replace(piece, expected={})
        chosen = widen(piece) if self.in_float else piece
        result = self.run(chosen, find_backend("cpu"))
        if result.failure and not self.in_float:
            self.in_float = True
            return self.reference(piece)
        if result.failure:
            raise InputError(f"the CPU backend cannot run the graph: {result.failure.message}")
        arrays = {}
        for tensor, data in zip(chosen.of_type(TensorType.OUTPUT), result.outputs, strict=True):
            stored = values.to_array(tensor, data or b"")
            arrays[tensor.of] = (
                values.to_real(tensor, stored) if values.is_fixed_point(tensor) else stored
            )
        return arrays

    def with_expected(self, piece: Piece) -> Piece:
        arrays = self.reference(piece)
        return replace(
            piece, expected={of: Blob.of(a.astype("<f8").tobytes()) for of, a in arrays.items()}
        )

    def with_inner_values(self, piece: Piece) -> Piece:
        """Know what every tensor holds, so that any of them can become an input."""
        arrays, tensors = self.reference(piece.keeping(piece.ops, expose_all=True)), piece.tensors()
        inner = {
            of: Blob.of(values.from_real(tensors[of], a).tobytes()) for of, a in arrays.items()
        }
        return replace(piece, contents={**piece.contents, **inner})
