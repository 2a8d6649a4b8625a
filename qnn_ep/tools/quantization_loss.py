"""What quantization loses, on any backend: the model on the CPU against its float original."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from qnn_ep._util.files import check_readable
from qnn_ep._util.reference import is_from_onnxruntime
from qnn_ep.errors import InputError
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.bench import Bench
from qnn_ep.tools.culprits import GOOD, bounded
from qnn_ep.tools.inputs import fit_inputs, input_specs
from qnn_ep.tools.layers import Piece
from qnn_ep.tools.subject import Subject
from qnn_ep.tools.trial import timed_run

_WORST = 5


@dataclass(frozen=True, slots=True)
class QuantizationLoss:
    # Against the float model: the CPU provider's result, and the NPU's.
    outputs: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    layers: Mapping[Piece, float] = field(default_factory=dict)
    worst: Sequence[Piece] = ()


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
    return QuantizationLoss(outputs, layers, _largest_rises(bench.pieces, layers))


def _run(original: Subject, tensors: list[str], bench: Bench) -> dict[str, Array]:
    try:
        session = original.on_cpu(original.graph.exposing(tensors))
        feed = fit_inputs(input_specs(session), bench.feed)
        return feed | timed_run(session, feed)[0]
    except Exception as error:
        if not isinstance(error, InputError) and not is_from_onnxruntime(error):
            raise
        raise InputError(f"cannot run the reference '{original.name}': {error}") from None


def _largest_rises(pieces: Sequence[Piece], errors: Mapping[Piece, float]) -> list[Piece]:
    """The layers whose relative error most exceeds the worst that came before them."""
    noise: dict[str, float] = {}
    rises = {}
    for piece in pieces:
        before = max((noise.get(x, 0.0) for node in piece.nodes for x in node.reads), default=0.0)
        after = 10 ** (-bounded(errors[piece]) / 10) if piece in errors else before
        noise[piece.tensor] = max(before, after)
        if after > before and errors[piece] < GOOD:
            rises[piece] = after - before
    return sorted(rises, key=lambda piece: -rises[piece])[:_WORST]
