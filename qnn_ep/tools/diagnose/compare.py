"""Accuracy against ONNX Runtime's CPU provider, layer by layer."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from qnn_ep._util import progress
from qnn_ep._util.text import count
from qnn_ep.ir.source.cpu import RUN_FAILURES
from qnn_ep.ir.tensor import HALF_MAX
from qnn_ep.tools.diagnose.culprits import GOOD, Blame, find_culprits
from qnn_ep.tools.diagnose.experiments import Experiments, IsolatedResult
from qnn_ep.tools.diagnose.layers import Piece
from qnn_ep.tools.diagnose.quantization_loss import QuantizationLoss, quantization_loss
from qnn_ep.tools.measure.accuracy import deviations
from qnn_ep.tools.measure.subject import ModelSource, Subject
from qnn_ep.tools.model.arithmetic import QUANTIZATION
from qnn_ep.tools.model.array_files import save_arrays
from qnn_ep.tools.model.editing import self_contained
from qnn_ep.tools.model.files import FilePath, files_read, output_file
from qnn_ep.tools.model.inputs import InputSource
from qnn_ep.tools.results import (
    USELESS,
    USELESS_DB,
    Result,
    decibels,
    heading,
    one_line,
    quoted,
    table,
    table_of_first,
)

_CULPRITS_SHOWN, _LAYERS_SHOWN, _OUTPUTS_SHOWN = 8, 5, 4
_LONGEST_FIX = 400


@dataclass(frozen=True, slots=True)
class ComparedOutput:
    name: str
    sqnr_db: float
    max_abs_error: float
    quantization_db: float | None  # The CPU provider against the float model.
    total_db: float | None  # The NPU against the float model.


@dataclass(frozen=True, slots=True)
class ComparedLayer:
    name: str
    op: str
    tensor: str
    nodes: tuple[str, ...]
    partition: str | None
    accumulated_db: float | None
    own_db: float | None
    own_steps: int | None
    effect_db: float | None
    quantization_db: float | None
    peak: float
    beyond_half: bool
    quantization_effect_db: float | None = None


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """Errors are signal-to-error ratios in dB: higher is better. See docs/diagnose.md."""

    model: str
    backend: str
    soc: str | None
    sqnr_db: float
    outputs: tuple[ComparedOutput, ...]
    culprits: tuple[ComparedLayer, ...]
    sqnr_without_culprits_db: float | None
    cpu_nodes: tuple[str, ...]
    suspects: tuple[ComparedLayer, ...]
    quantization_culprits: tuple[ComparedLayer, ...]
    exposed_sqnr_db: float | None
    layers: tuple[ComparedLayer, ...]
    files: tuple[str, ...]
    notes: tuple[str, ...]

    def _lines(self, everything: bool) -> Iterator[str]:
        title = heading(self.model, self.backend, self.soc)
        yield f"{title}: {decibels(self.sqnr_db, ' dB')} against the CPU provider"
        if self.sqnr_db < USELESS_DB:
            yield USELESS
        if self.culprits:
            yield from self._culprit_lines(everything)
        if self.suspects:
            yield ""
            yield "Wrong alone, but not confirmed as the cause of the loss:"
            yield from _layer_table(self.suspects, None if everything else _LAYERS_SHOWN)
        if not self.culprits and not self.suspects:
            yield "No layer is at fault." if self.sqnr_db >= GOOD else "No layer stands out."
        yield ""
        yield from self._output_lines(None if everything else _OUTPUTS_SHOWN)
        if self.quantization_culprits:
            yield ""
            yield "The outputs, if only this layer were quantized, whatever the backend:"
            rows = [
                (decibels(x.quantization_effect_db), x.op, x.name)
                for x in self.quantization_culprits
            ]
            yield from table(("Effect dB", "Op", "Layer"), rows, 1)
        named = (*self.culprits, *self.suspects)
        rest = [x for x in self.layers if x.effect_db not in (None, math.inf) and x not in named]
        if everything:
            yield ""
            yield from _layer_table(self.layers, None)
        elif rest:
            yield ""
            largest = "Largest other" if named else "Largest"
            yield f"{largest} effects, of {count(len(self.layers), 'layer')}:"
            yield from _layer_table(sorted(rest, key=lambda x: x.effect_db or 0)[:_LAYERS_SHOWN])
        if beyond := [layer for layer in self.layers if layer.beyond_half]:
            effects = [layer.effect_db for layer in beyond if layer.effect_db is not None]
            is_harmless = bool(effects) and min(effects) >= max(GOOD, self.sqnr_db)
            remark = " That barely affects the outputs, as with a mask." if is_harmless else ""
            yield (
                f"Warning: values of {quoted([layer.name for layer in beyond])} reach "
                f"{beyond[0].peak:.3g}, beyond half precision ({HALF_MAX:.0f}).{remark}"
            )
        yield from (f"Note: {note}" for note in self.notes)
        if models := [file for file in self.files if not file.endswith(".c")]:
            yield f"Wrote {' and '.join(models)}"
        yield from (
            f"Wrote {file}, which shows the fault" for file in self.files if file.endswith(".c")
        )

    def _culprit_lines(self, everything: bool) -> Iterator[str]:
        first, others = self.culprits[0], len(self.culprits) - 1
        yield ""
        yield f"Culprit: {first.op} {quoted([layer.name for layer in self.culprits])}"
        yield from _layer_table(self.culprits, None if everything else _CULPRITS_SHOWN)
        gained = self.sqnr_without_culprits_db
        result = "are exact" if gained == math.inf else f"have {decibels(gained, ' dB')}"
        yield f"With {'them' if others else 'it'} on the CPU, the real model's outputs {result}:"
        option = shlex.quote(f"cpu_nodes={','.join(self.cpu_nodes)}")
        fits = everything or len(option) <= _LONGEST_FIX
        yield f"  --option {option}" if fits else "  --all prints the cpu_nodes option for that."

    def _output_lines(self, limit: int | None) -> Iterator[str]:
        worst = sorted(self.outputs, key=lambda output: output.sqnr_db)[:limit]
        title = "Output" if len(worst) == len(self.outputs) else "Worst outputs"
        headers = ["Backend dB", "Max error", title]
        rows = [[decibels(y.sqnr_db), f"{y.max_abs_error:.3g}", y.name] for y in worst]
        if any(y.total_db is not None for y in self.outputs):
            headers[:0] = "Total dB", "Quantization dB"
            for row, y in zip(rows, worst, strict=True):
                row[:0] = decibels(y.total_db), decibels(y.quantization_db)
        yield from table(headers, rows, len(headers) - 1)


def _marked_name(layer: ComparedLayer) -> str:
    name = f"{layer.name} (beyond half precision)" if layer.beyond_half else layer.name
    return name if layer.partition else f"{name} (CPU)"


def _layer_table(layers: Sequence[ComparedLayer], limit: int | None = None) -> Iterator[str]:
    rows = [
        (*map(decibels, (x.own_db, x.effect_db, x.accumulated_db)), x.op, _marked_name(x))
        for x in layers
    ]
    return table_of_first(("Own dB", "Effect dB", "Accumulated dB", "Op", "Layer"), rows, 3, limit)


def compare(
    model: ModelSource,
    inputs: InputSource = None,
    *,
    dims: Mapping[str, int] | None = None,
    reference: ModelSource | None = None,
    out: FilePath | None = None,
    **options: object,
) -> Comparison:
    """Measure each layer against the CPU provider, and name the layers that cause the loss.

    `reference` is the float model that a quantized one was made from. The folder `out` gets the
    culprit as a small model, with its inputs. The other keywords are provider options.
    """
    return compare_subject(Subject(model, inputs, dims, options), reference, out)


def compare_subject(
    subject: Subject, reference: ModelSource | None = None, out: FilePath | None = None
) -> Comparison:
    folder = None if out is None else Path(out).expanduser()
    subject.protect(_culprit_files(folder) if folder else (), reference)
    bench = Experiments(subject)
    progress.learned("outputs", f"The outputs have {decibels(bench.sqnr_db, ' dB')}.")
    notes = list(subject.notes)
    if subject.given is None:
        notes.append("The inputs are random; real ones (--inputs) give figures that you can trust.")
    loss = QuantizationLoss()
    if reference is not None:
        with progress.step("Running the float model"):
            loss = quantization_loss(bench, Subject(reference))
        if not loss.layers:
            notes.append("No layer's tensor has the same name and shape in the float model.")
        if loss.worst:
            original = shlex.quote(Subject(reference).name)
            notes.append(
                "These layers need more bits, or scales by channel. Next: "
                f"qnn-ep quantize {original} --inputs SAMPLES --out OUT"
            )

    on_npu = [piece for piece in bench.pieces if piece.partition]
    with progress.step("Running it with every layer's result exposed"):
        accumulated, exposed_db = _exposed(bench, notes)
    with progress.step(f"Running {count(len(on_npu), 'layer')} alone"):
        alone = _each_alone(bench, on_npu, notes)
    with progress.step("Following each layer's error to the outputs"):
        effects = _effects(bench, alone, notes)
    with progress.step("Running the self-check"):
        repairs, dumps = bench.self_check(folder)
    notes += (f"The self-check finds this: {repair}" for repair in repairs)
    if bench.crash:
        notes.insert(0, f"There are no outputs to measure, because {bench.crash}.")
    with progress.step("Confirming on the real model"):
        repaired = bench.pieces_of(repairs)
        verdict = find_culprits(bench, alone, effects, exposed_db, repaired) if on_npu else Blame()
    if bench.misshapen:
        notes.insert(0, _shape_note(bench, accumulated))
    if not on_npu:
        notes.append("No layer runs on the NPU; `qnn-ep explain` says why.")

    layers = {
        piece: _describe(bench, piece, accumulated, alone.get(piece), effects, loss)
        for piece in bench.pieces
    }
    files = _write(bench, verdict, folder) if folder else ()
    files += tuple(str(dump / "saver_output.c") for dump in dumps)
    if out is not None and not files:
        notes.append(f"There is no culprit to write to '{out}'.")
    outputs = deviations(bench.expected, bench.outputs)
    return Comparison(
        subject.name,
        bench.placement.backend,
        bench.placement.soc,
        bench.sqnr_db,
        tuple(
            ComparedOutput(
                y.name, y.sqnr_db, y.max_abs_error, *loss.outputs.get(y.name, (None, None))
            )
            for y in outputs
        ),
        tuple(layers[piece] for piece in verdict.confirmed),
        verdict.sqnr_db,
        bench.cpu_nodes(verdict.confirmed) if verdict.confirmed else (),
        tuple(layers[piece] for piece in verdict.unconfirmed),
        tuple(layers[piece] for piece in loss.worst),
        exposed_db,
        tuple(layers.values()),
        files,
        (*verdict.notes, *notes),
    )


def _shape_note(bench: Experiments, accumulated: Mapping[Piece, float]) -> str:
    name = bench.misshapen[0]
    first = next((piece for piece, error in accumulated.items() if error == -math.inf), None)
    return (
        f"The output '{name}' has shape {list(bench.outputs[name].shape)}, but "
        f"{list(bench.exact[name].shape)} on the CPU: its size depends on values that differ"
    ) + (f", first seen at {first.op} '{first.main.label}'." if first else ".")


def _exposed(bench: Experiments, notes: list[str]) -> tuple[dict[Piece, float], float | None]:
    try:
        accumulated, exposed_db = bench.exposed()
    except RUN_FAILURES as error:
        notes.append(f"There are no accumulated errors: with every layer exposed, {error}")
        return {}, None
    if min(exposed_db, bench.sqnr_db) < GOOD and abs(exposed_db - bench.sqnr_db) > 3:
        notes.append(
            "Exposing every layer changes what the backend fuses: the accumulated errors are "
            f"from a run whose outputs have {decibels(exposed_db, ' dB')}."
        )
    return accumulated, exposed_db


def _each_alone(
    bench: Experiments, pieces: Sequence[Piece], notes: list[str]
) -> dict[Piece, IsolatedResult]:
    results, missing = {}, {}
    least = math.inf
    for number, piece in enumerate(pieces, 1):
        progress.advance(f"layer {number} of {len(pieces)}")
        try:
            if result := bench.alone([piece]):
                results[piece] = result
                if result.sqnr_db < least:
                    least = result.sqnr_db
                    worst = f"{piece.op} '{piece.main.label}', with {decibels(least, ' dB')}"
                    progress.learned("layer", f"The worst layer by itself is {worst}.")
            else:
                missing[piece.main.label] = "the NPU does not take it alone"
        except RUN_FAILURES as error:
            missing[piece.main.label] = one_line(error)
    if missing:
        notes.append(f"No own error for {quoted(list(missing))}: {next(iter(missing.values()))}")
    return results


def _effects(
    bench: Experiments, alone: Mapping[Piece, IsolatedResult], notes: list[str]
) -> dict[Piece, float]:
    inexact = [piece for piece in alone if alone[piece].sqnr_db < math.inf]
    inexact.sort(key=lambda piece: (alone[piece].steps == 1, alone[piece].sqnr_db))
    effects = bench.effects({piece: alone[piece].result for piece in inexact}) if inexact else {}
    if left := len(inexact) - len(effects):
        notes.append(f"To save time, the {left:,} layers of least own error have no effect given.")
    return effects


def _describe(
    bench: Experiments,
    piece: Piece,
    accumulated: Mapping[Piece, float],
    alone: IsolatedResult | None,
    effects: Mapping[Piece, float],
    loss: QuantizationLoss,
) -> ComparedLayer:
    nodes = (n for n in piece.nodes if n is piece.main or n.op not in ("Constant", *QUANTIZATION))
    return ComparedLayer(
        piece.main.label,
        piece.op,
        piece.aliases[0],
        tuple(node.label for node in nodes),
        piece.partition,
        accumulated.get(piece),
        alone.sqnr_db if alone else None,
        alone.steps if alone else None,
        math.inf if alone and alone.sqnr_db == math.inf else effects.get(piece),
        loss.layers.get(piece),
        bench.peak(piece),
        bench.is_beyond_half(piece),
        loss.effects.get(piece),
    )


def _culprit_files(folder: Path) -> tuple[Path, Path]:
    return folder / "culprit.onnx", folder / "culprit.npz"


def _write(bench: Experiments, verdict: Blame, folder: Path) -> tuple[str, ...]:
    blamed = [*verdict.confirmed, *verdict.unconfirmed]
    if not blamed:
        return ()
    model, feed = bench.extract(verdict.company or blamed[:1])
    paths, subject = _culprit_files(folder), bench.subject
    with output_file(paths[0], subject.files) as partial:
        partial.write_bytes(self_contained(model).SerializeToString())
    save_arrays(paths[1], feed, [*subject.files, *files_read(subject.inputs)])
    return tuple(map(str, paths))
