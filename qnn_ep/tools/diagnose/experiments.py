"""The experiments that `compare` makes on a model. Each answers one question, in dB."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir

from qnn_ep._util import progress
from qnn_ep.backend.status import BackendDied, CallError
from qnn_ep.compiler.partition.plan import RefusedAt
from qnn_ep.compiler.partition.remedies import Repair, as_entry
from qnn_ep.errors import BackendError, InputError, QnnWarning
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.ir.tensor import HALF_MAX, Array
from qnn_ep.tools.diagnose.layers import Piece, cut_into_pieces
from qnn_ep.tools.diagnose.placement import NodeMap, PlacedNode
from qnn_ep.tools.measure.accuracy import numeric, worst_db
from qnn_ep.tools.measure.runners import Cpu
from qnn_ep.tools.measure.sensitivity import Disturbed
from qnn_ep.tools.measure.subject import Subject
from qnn_ep.tools.model.editing import cut, exposing, serialized
from qnn_ep.tools.model.inputs import Feed

_EFFECT_SECONDS, _LEAST_EFFECTS = 20.0, 16


class NotComparable(InputError):
    """The model or the options leave nothing to compare."""


@dataclass(frozen=True, slots=True)
class IsolatedResult:
    """A piece on the NPU, given exact inputs."""

    result: Array
    sqnr_db: float
    steps: int | None  # The largest difference, if the result is quantized.


class Experiments:
    """Runs the model as it is, and on the CPU provider with every layer's tensor kept."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        with progress.step(f"Running {subject.name}"):
            npu = subject.open(None, verify="off")
            self.graph = graph = subject.graph
            if not npu.provider.connection.computes:
                raise NotComparable("there is nothing to compare: a Saver computes no results")
            if not graph.nodes or any(node.op == "EPContext" for node in graph.nodes):
                raise NotComparable(
                    f"compare needs the ONNX model that '{subject.name}' was made from"
                )
            self.feed = subject.feed(npu.session)
            self._seeded = serialized(graph.model, graph) if graph.seed_random_nodes() else None
            if self._seeded:
                npu = subject.experiment(self._seeded)
            self.crash, names = "", [output.name for output in npu.session.get_outputs()]
            try:
                self.outputs = npu.infer(self.feed)
            except BackendError as error:
                if not isinstance(error.__cause__, BackendDied | CallError):
                    raise
                self.crash = str(error.__cause__)
            self.placement = NodeMap(npu.session, graph)
            del npu
        self.pieces = cut_into_pieces(graph, self.placement)
        with progress.step("Running it on the CPU provider"):
            sizes = (x for p in self.pieces for node in p.nodes for x in node.reads)
            kept = *(p.tensor for p in self.pieces), *filter(graph.from_shapes.__contains__, sizes)
            self.exact = self.feed | Cpu(exposing(graph, kept)).infer(self.feed)
        if self.crash:
            self.outputs = {n: np.zeros_like(self.exact[n]) for n in names if n in self.exact}
        self.outputs = numeric(self.outputs)
        if not self.outputs:
            raise NotComparable("the model has no numeric tensor among its outputs to compare")
        self.expected = {name: self.exact[name] for name in self.outputs}
        self.sqnr_db = -math.inf if self.crash else worst_db(self.expected, self.outputs)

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
        model = exposing(self.graph, (piece.tensor for piece in self.pieces))
        results = self.subject.experiment(model).infer(self.feed)
        return {p: self.error_of(p, results[p.tensor]) for p in self.pieces}, worst_db(
            self.expected, results
        )

    def extract(self, pieces: Sequence[Piece]) -> tuple[onnx_ir.Model, Feed]:
        """A model of these pieces, given in order, and its exact inputs."""
        nodes = list(dict.fromkeys(node for piece in pieces for node in piece.nodes))
        read = {name for node in nodes for name in node.reads}
        return cut(
            self.graph, nodes, [p.tensor for p in pieces if p.tensor not in read], self.exact
        )

    def alone(self, pieces: Sequence[Piece], inputs: Feed | None = None) -> IsolatedResult | None:
        """The last piece's result, given exact inputs but for `inputs`.

        None if the NPU does not take the pieces without their neighbours.
        """
        piece, (model, feed) = pieces[-1], self.extract(pieces)
        npu = self.subject.experiment(
            serialized(model, self.graph),
            keep_small_partitions=True,
            offload_graph_io_quantization=False,
        )
        result = npu.infer(feed | (inputs or {}))[piece.tensor]
        if not any(fused.variants for fused in npu.provider.nodes):
            return None
        exact, steps = self.exact[piece.tensor], None
        if piece.grid and result.shape == exact.shape:
            steps = int(np.abs(result.astype(np.int64) - exact).max(initial=0))
        return IsolatedResult(result, self.error_of(piece, result), steps)

    def effects(self, results: Mapping[Piece, Array]) -> dict[Piece, float]:
        """The outputs' error when the CPU provider goes on from one piece's result on the NPU.

        Takes the pieces in the order given, for as long as the time allows.
        """
        # Random nodes keep the numbers of the first run. A later run would draw others.
        drawn = {p.tensor: self.exact[p.tensor] for p in self.pieces if p.main.is_random}
        tensors = *(piece.tensor for piece in results), *drawn
        cpu = Disturbed(self.graph, (), {name: self.exact[name].dtype for name in tensors})
        effects: dict[Piece, float] = {}
        deadline = time.monotonic() + _EFFECT_SECONDS
        for piece, result in results.items():
            if len(effects) >= _LEAST_EFFECTS and time.monotonic() > deadline:
                break
            try:
                outputs = cpu.infer(self.feed, drawn | {piece.tensor: result})
                effects[piece] = worst_db(self.expected, outputs)
            except ORT_ERRORS:
                effects[piece] = -math.inf  # The result is a bad index or size for a later node.
        return effects

    def cpu_nodes(
        self, pieces: Iterable[Piece], others: Iterable[PlacedNode] = ()
    ) -> tuple[str, ...]:
        """The option `cpu_nodes` as the user gave it, with these added."""
        nodes = [*(p for piece in pieces for p in piece.placed if p.partition), *others]
        added = (as_entry(placed.node.label) for placed in nodes)
        return tuple(dict.fromkeys((*self.subject.options.cpu_nodes, *added)))

    def without(self, pieces: Collection[Piece]) -> float:
        """The outputs' error when the model runs as it is, but for these pieces on the CPU."""
        # All other nodes stay where they were, so that only these can change the result.
        small = (p for p in self.placement.nodes if p.refusal and p.refusal.stage is RefusedAt.COST)
        npu = self.subject.experiment(
            self._seeded, cpu_nodes=self.cpu_nodes(pieces, small), keep_small_partitions=True
        )
        try:
            return worst_db(self.expected, npu.infer(self.feed))
        except BackendError:
            return -math.inf

    def self_check(self, fault_dir: Path | None) -> tuple[list[Repair], list[Path]]:
        """What the self-check finds in the model as it is, and the dumps that it leaves."""
        folder = fault_dir or self.subject.options.fault_dir
        with warnings.catch_warnings(action="ignore", category=QnnWarning):
            npu = self.subject.experiment(self._seeded, verify="first", fault_dir=folder)
            npu.infer(self.feed)
        return npu.provider.repairs(), npu.provider.connection.fault_dumps

    def pieces_of(self, repairs: Iterable[Repair]) -> list[Piece]:
        labels = {label for r in repairs for change in r.changes for _, label in change.nodes}
        on_npu = (piece for piece in self.pieces if piece.partition)
        return [piece for piece in on_npu if any(p.node.label in labels for p in piece.placed)]
