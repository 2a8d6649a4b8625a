"""What quantization loses, on any backend: the model on the CPU against its float original."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir

from qnn_ep._util import progress
from qnn_ep._util.files import check_readable
from qnn_ep.errors import InputError
from qnn_ep.ir.source.cpu import KNOWN_ERRORS
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.ir.tensor import FLOAT32, Array
from qnn_ep.tools.diagnose.experiments import Experiments
from qnn_ep.tools.diagnose.layers import Piece, QuantizationSteps, steps_of
from qnn_ep.tools.measure.accuracy import db_of
from qnn_ep.tools.measure.runners import Cpu
from qnn_ep.tools.measure.sensitivity import Rounding, Sensitivity
from qnn_ep.tools.measure.subject import Subject
from qnn_ep.tools.model.editing import exposing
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


def quantization_loss(bench: Experiments, original: Subject) -> QuantizationLoss:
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


def _run(original: Subject, tensors: list[str], bench: Experiments) -> dict[str, Array]:
    try:
        cpu = Cpu(exposing(original.graph, tensors))
        feed = fit_inputs(input_specs(cpu.session), bench.feed)
        return feed | cpu.infer(feed)
    except KNOWN_ERRORS as error:
        raise InputError(f"cannot run the reference '{original.name}': {error}") from None


def _effects(
    bench: Experiments, original: OnnxGraph, twins: Mapping[Piece, str], floats: Mapping[str, Array]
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
    names = (str(x.name) for x in original.model.graph.inputs)
    inputs = {name: floats[name] for name in names if name in floats}
    changed = (name for each in weights.values() for name in each)
    noise_from, effects = Sensitivity(original, rounded.values(), changed).on([inputs]), {}
    for number, (piece, name) in enumerate(rounded.items(), 1):
        progress.advance(f"layer {number} of {len(rounded)}")
        assert piece.grid
        limits, zero = np.iinfo(bench.exact[piece.tensor].dtype), piece.grid.zero_point.item()
        rounding = Rounding(piece.grid.scale.item(), limits.min - zero, limits.max - zero)
        constants = {x: read() for x, read in weights[piece].items()}
        effects[piece] = db_of([noise_from({name: rounding, **constants})])
    return effects


def _rounded_weights(
    graph: OnnxGraph, piece: Piece, original: OnnxGraph
) -> Iterator[tuple[str, Callable[[], Array]]]:
    """Those that ONNX Runtime's quantizer has named after a constant of the float model."""
    for node in piece.nodes:
        if (grid := steps_of(graph, node)) and (stored := node.reads[0]) in graph.initializers:
            twin = original.initializers.get(name := stored.removesuffix("_quantized"))
            is_float = twin is not None and twin.dtype == onnx_ir.DataType.FLOAT
            if is_float and original.initializers[name].shape == graph.initializers[stored].shape:
                yield name, partial(_real_values, graph, stored, grid)


def _real_values(graph: OnnxGraph, name: str, grid: QuantizationSteps) -> Array:
    return grid.real(np.asarray(graph.constant(name)))
