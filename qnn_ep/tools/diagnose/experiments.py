"""The experiments that `compare` makes on a model. Each answers one question, in dB."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from qnn_ep.api import provider_of
from qnn_ep.backend.status import BackendDied, CallError
from qnn_ep.compiler.partition.plan import RefusedAt
from qnn_ep.compiler.partition.remedies import Repair, as_entry
from qnn_ep.errors import BackendError, InputError, QnnWarning
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.ir.tensor import HALF_MAX, Array
from qnn_ep.options import parse_options
from qnn_ep.tools.diagnose.layers import Piece, cut_into_pieces
from qnn_ep.tools.diagnose.placement import Placed, Placement
from qnn_ep.tools.measure.subject import Feed, Subject
from qnn_ep.tools.measure.trial import timed_run
from qnn_ep.tools.model.graph import switch_names

_KEEP_ON_NPU = {"keep_small_partitions": True, "offload_graph_io_quantization": False}
_EFFECT_SECONDS, _LEAST_EFFECTS = 20.0, 16


class NotComparable(InputError):
    """The model or the options leave nothing to compare."""


@dataclass(frozen=True, slots=True)
class Alone:
    """A piece on the NPU, given exact inputs."""

    result: Array
    sqnr_db: float
    steps: int | None  # The largest difference, if the result is quantized.


class Bench:
    """Runs the model as it is, and on the CPU provider with every layer's tensor kept."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        with subject.progress(f"Running {subject.name}"):
            session = subject.open(None, verify="off")
            self.graph = graph = subject.graph
            if not provider_of(session).connection.computes:
                raise NotComparable("there is nothing to compare: a Saver computes no results")
            if not graph.nodes or any(node.op == "EPContext" for node in graph.nodes):
                raise NotComparable(
                    f"compare needs the ONNX model that '{subject.name}' was made from"
                )
            self.feed = subject.feed(session)
            self._seeded = graph.exposing(()) if graph.seed_random_nodes() else None
            if self._seeded:
                session = subject.experiment(self._seeded)
            self.crash, names = "", [output.name for output in session.get_outputs()]
            try:
                self.outputs = timed_run(session, self.feed)[0]
            except BackendError as error:
                if not isinstance(error.__cause__, BackendDied | CallError):
                    raise
                self.crash = str(error.__cause__)
            self.placement = Placement(session, graph)
            del session
        self.pieces = cut_into_pieces(graph, self.placement)
        with subject.progress("Running it on the CPU provider"):
            sizes = (x for p in self.pieces for node in p.nodes for x in node.reads)
            kept = [
                *(p.tensor for p in self.pieces),
                *filter(graph.from_shapes.__contains__, sizes),
            ]
            self.exact = self.feed | timed_run(subject.on_cpu(graph.exposing(kept)), self.feed)[0]
        if self.crash:
            self.outputs = {n: np.zeros_like(self.exact[n]) for n in names if n in self.exact}
        self.outputs = {name: y for name, y in self.outputs.items() if y.dtype.kind in "biuf"}
        if not self.outputs:
            raise NotComparable("the model has no numeric tensor among its outputs to compare")
        self.sqnr_db = -math.inf if self.crash else self.worst(self.outputs)

    def worst(self, results: Mapping[str, Array]) -> float:
        return min(sqnr(self.exact[name], results[name]) for name in self.outputs)

    @property
    def misshapen(self) -> list[str]:
        """The outputs whose shapes differ from the CPU provider's."""
        return [name for name, y in self.outputs.items() if y.shape != self.exact[name].shape]

    def error_of(self, piece: Piece, result: Array) -> float:
        exact = self.exact[piece.tensor]
        if result.shape != exact.shape:
            return -math.inf
        return sqnr(piece.real(exact), piece.real(result))

    def peak(self, piece: Piece) -> float:
        real = piece.real(self.exact[piece.tensor])
        return max(abs(float(real.min(initial=0))), abs(float(real.max(initial=0))))

    def is_beyond_half(self, piece: Piece) -> bool:
        is_float = self.exact[piece.tensor].dtype.kind == "f"
        is_half = is_float and self.placement.backend == "htp" and piece.partition is not None
        return is_half and not self.peak(piece) <= HALF_MAX

    def exposed(self) -> tuple[dict[Piece, float], float]:
        """The error of each piece and of the outputs, when every piece's tensor is an output."""
        model = self.graph.exposing(piece.tensor for piece in self.pieces)
        results = timed_run(self.subject.experiment(model), self.feed)[0]
        return {p: self.error_of(p, results[p.tensor]) for p in self.pieces}, self.worst(results)

    def extract(self, pieces: Sequence[Piece]) -> tuple[onnx.ModelProto, Feed]:
        """A model of these pieces, given in order, and its exact inputs."""
        nodes = list(dict.fromkeys(node for piece in pieces for node in piece.nodes))
        read = {name for node in nodes for name in node.reads}
        return self.graph.cut(nodes, [p.tensor for p in pieces if p.tensor not in read], self.exact)

    def alone(self, pieces: Sequence[Piece], inputs: Feed | None = None) -> Alone | None:
        """The last piece's result, given exact inputs but for `inputs`.

        None if the NPU does not take the pieces without their neighbours.
        """
        piece, (model, feed) = pieces[-1], self.extract(pieces)
        session = self.subject.experiment(model.SerializeToString(), **_KEEP_ON_NPU)
        (result,) = session.run([piece.tensor], feed | (inputs or {}))
        if not any(fused.variants for fused in provider_of(session).nodes):
            return None
        exact, steps = self.exact[piece.tensor], None
        if piece.grid and result.shape == exact.shape:
            steps = int(np.abs(result.astype(np.int64) - exact).max(initial=0))
        return Alone(result, self.error_of(piece, result), steps)

    def effects(self, results: Mapping[Piece, Array]) -> dict[Piece, float]:
        """The outputs' error when the CPU provider goes on from one piece's result on the NPU.

        Takes the pieces in the order given, for as long as the time allows.
        """
        # A later run would draw other numbers.
        drawn = [piece.tensor for piece in self.pieces if piece.main.is_random]
        likes = {name: self.exact[name] for name in (*(p.tensor for p in results), *drawn)}
        session = self.subject.on_cpu(self.graph.with_switches(likes))
        feed = dict(self.feed)
        for name, exact in likes.items():
            feed |= zip(switch_names(name), (np.array(name in drawn), exact), strict=True)
        effects: dict[Piece, float] = {}
        deadline = time.monotonic() + _EFFECT_SECONDS
        for piece, result in results.items():
            if len(effects) >= _LEAST_EFFECTS and time.monotonic() > deadline:
                break
            switch = dict(zip(switch_names(piece.tensor), (np.array(True), result), strict=True))
            try:
                effects[piece] = self.worst(timed_run(session, feed | switch)[0])
            except ORT_ERRORS:
                effects[piece] = -math.inf  # The result is a bad index or size for a later node.
        return effects

    def cpu_nodes(self, pieces: Iterable[Piece], others: Iterable[Placed] = ()) -> tuple[str, ...]:
        """The value of that option which moves these to the CPU as well."""
        given = self.subject.options.get("cpu_nodes", "")
        text = ",".join(map(str, given)) if isinstance(given, list | tuple) else given
        nodes = [*(p for piece in pieces for p in piece.placed if p.partition), *others]
        added = (as_entry(placed.node.label) for placed in nodes)
        return tuple(dict.fromkeys((*parse_options({"cpu_nodes": text}).cpu_nodes, *added)))

    def without(self, pieces: Collection[Piece]) -> float:
        """The outputs' error when the model runs as it is, but for these pieces on the CPU."""
        # Nothing else may change sides: it would share the credit, or the blame.
        small = (p for p in self.placement.nodes if p.refusal and p.refusal.stage is RefusedAt.COST)
        session = self.subject.experiment(
            self._seeded, cpu_nodes=self.cpu_nodes(pieces, small), keep_small_partitions=True
        )
        try:
            return self.worst(timed_run(session, self.feed)[0])
        except BackendError:
            return -math.inf

    def self_check(self, fault_dir: Path | None) -> tuple[list[Repair], list[Path]]:
        """What the self-check finds in the model as it is, and the dumps that it leaves."""
        folder = fault_dir or self.subject.options.get("fault_dir")
        with warnings.catch_warnings(action="ignore", category=QnnWarning):
            session = self.subject.experiment(self._seeded, verify="first", fault_dir=folder)
            timed_run(session, self.feed)
        provider = provider_of(session)
        return provider.repairs(), provider.connection.fault_dumps

    def pieces_of(self, repairs: Iterable[Repair]) -> list[Piece]:
        labels = {label for r in repairs for change in r.changes for _, label in change.nodes}
        on_npu = (piece for piece in self.pieces if piece.partition)
        return [piece for piece in on_npu if any(p.node.label in labels for p in piece.placed)]
