"""What quantization loses, on any backend: the model on the CPU against its float original."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from onnx import TensorProto

from qnn_ep._util import progress
from qnn_ep._util.files import check_readable
from qnn_ep.errors import InputError
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.ir.tensor import FLOAT32, Array
from qnn_ep.tools.diagnose.experiments import Bench
from qnn_ep.tools.diagnose.layers import Piece, QuantizationSteps, steps_of
from qnn_ep.tools.measure.sensitivity import Rounding, Sensitivity
from qnn_ep.tools.measure.subject import Subject
from qnn_ep.tools.measure.trial import timed_run
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.inputs import fit_inputs, input_specs

_WORST = 5
_HARMLESS_DB = 45.0  # A hundred such layers together leave 25 dB.


@dataclass(frozen=True, slots=True)
class QuantizationLoss:
    # Against the float model: the CPU provider's result, and the NPU's.
    outputs: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    layers: Mapping[Piece, float] = field(default_factory=dict)
    effects: Mapping[Piece, float] = field(default_factory=dict)

    @property
    def worst(self) -> list[Piece]:
        harmful = (piece for piece, effect in self.effects.items() if effect < _HARMLESS_DB)
        return sorted(harmful, key=self.effects.__getitem__)[:_WORST]


def quantization_loss(bench: Bench, original: Subject) -> QuantizationLoss:
    if not isinstance(original.source, bytes):
        check_readable(original.source, "reference model")
    graph = original.graph
    if not graph.nodes:
        raise InputError(f"the reference '{original.name}' is not an ONNX model")
    known = {*graph.producers, *bench.feed}
    twins = {p: name for p in bench.pieces for name in reversed(p.aliases) if name in known}
    graph.seed_random_nodes()
    floats = _run(original, [name for name in twins.values() if name in graph.producers], bench)

    names = dict(zip(bench.graph.outputs, graph.outputs, strict=False))
    names |= {name: name for name in bench.outputs if name in graph.outputs}
    outputs = {}
    for name, result in bench.outputs.items():
        want = floats.get(names.get(name, ""))
        if want is None or want.shape != result.shape:
            shape = list(result.shape)
            raise InputError(f"the reference model has no output like '{name}', of shape {shape}")
        piece = next((p for p in bench.pieces if p.tensor == name and p.grid), None)
        on_cpu, on_npu = (piece.real(y) if piece else y for y in (bench.exact[name], result))
        outputs[name] = sqnr(want, on_cpu), sqnr(want, on_npu)
    layers = {
        piece: sqnr(floats[name], piece.real(bench.exact[piece.tensor]))
        for piece, name in twins.items()
        if name in floats and floats[name].shape == bench.exact[piece.tensor].shape
    }
    return QuantizationLoss(outputs, layers, _effects(bench, graph, twins, floats))


def _run(original: Subject, tensors: list[str], bench: Bench) -> dict[str, Array]:
    try:
        session = original.on_cpu(original.graph.exposing(tensors))
        feed = fit_inputs(input_specs(session), bench.feed)
        return feed | timed_run(session, feed)[0]
    except Exception as error:
        if not isinstance(error, InputError) and not isinstance(error, ORT_ERRORS):
            raise
        raise InputError(f"cannot run the reference '{original.name}': {error}") from None


def _effects(
    bench: Bench, original: OnnxGraph, twins: Mapping[Piece, str], floats: Mapping[str, Array]
) -> dict[Piece, float]:
    """The float model's outputs, in dB, if just one layer's result and weights are rounded."""
    rounded = {
        piece: name
        for piece, name in twins.items()
        if piece.grid
        and piece.grid.scale.size == 1
        and name in floats
        and floats[name].dtype == FLOAT32
        if bench.exact[piece.tensor].dtype.kind in "iu"
    }
    weights = {piece: dict(_rounded_weights(bench.graph, piece, original)) for piece in rounded}
    inputs = {x.name: floats[x.name] for x in original.model.graph.input if x.name in floats}
    changed = (name for each in weights.values() for name in each)
    sensitivity, effects = Sensitivity(original, rounded.values(), changed, [inputs]), {}
    for number, (piece, name) in enumerate(rounded.items(), 1):
        progress.advance(f"layer {number} of {len(rounded)}")
        assert piece.grid
        limits, zero = np.iinfo(bench.exact[piece.tensor].dtype), piece.grid.zero_point.item()
        rounding = Rounding(piece.grid.scale.item(), limits.min - zero, limits.max - zero)
        noise = sensitivity.noise(
            {name: rounding}, {x: read() for x, read in weights[piece].items()}
        )
        effects[piece] = -10 * math.log10(noise) if noise else math.inf
    return effects


def _rounded_weights(
    graph: OnnxGraph, piece: Piece, original: OnnxGraph
) -> Iterator[tuple[str, Callable[[], Array]]]:
    """Those that ONNX Runtime's quantizer has named after a constant of the float model."""
    for node in piece.nodes:
        stored, grid = (
            graph.initializers.get(node.reads[0] if node.reads else ""),
            steps_of(graph, node),
        )
        twin = stored and original.initializers.get(stored.name.removesuffix("_quantized"))
        if (
            stored
            and twin
            and grid
            and twin.dims == stored.dims
            and twin.data_type == TensorProto.FLOAT
        ):
            yield twin.name, partial(_real_values, graph, stored.name, grid)


def _real_values(graph: OnnxGraph, name: str, grid: QuantizationSteps) -> Array:
    return grid.real(np.asarray(graph.constant(name)))
