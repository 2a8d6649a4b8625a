"""What `quantize` found, as text, as plain data and as an HTML page."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from qnn_ep._util.text import count
from qnn_ep.ir import chips
from qnn_ep.tools.measure.accuracy import db_of
from qnn_ep.tools.model.samples import MOST_STREAMED
from qnn_ep.tools.quantize.branches import Hoisted, with_inner_layers
from qnn_ep.tools.quantize.choice import Precisions
from qnn_ep.tools.quantize.judge import Judge, Judgement
from qnn_ep.tools.quantize.network import Layer
from qnn_ep.tools.quantize.noises import Noises
from qnn_ep.tools.quantize.roles import Roles
from qnn_ep.tools.quantize.search import Candidate, RecipeSearch
from qnn_ep.tools.quantize.views import Agreement
from qnn_ep.tools.results import Result, quoted, table, write_page

_BASELINES = ("float", "a8w8", "a16w8")


@dataclass(frozen=True, slots=True)
class Recipe:
    name: str
    score: float | None  # None if it was not run, as a faster one was at hand.
    cycles: int | None
    uncosted_ops: int | None
    cpu_nodes: int | None
    size_bytes: int
    failure: str


@dataclass(frozen=True, slots=True)
class QuantizedLayer:
    name: str
    op: str
    activation_bits: int | None  # None for float.
    weight_bits: int | None
    # The SQNR of the model's outputs, if only its result, or only its weights, had 8 bits.
    result_db: float | None
    weights_db: float | None

    @property
    def precision(self) -> str:
        if self.activation_bits is None:
            return "float"
        return f"a{self.activation_bits}" + (f"w{self.weight_bits}" if self.weight_bits else "")


@dataclass(frozen=True, slots=True)
class SampleScore:
    name: str
    role: str  # calibration, held out or screened.
    on_cpu: float | None
    on_backend: float | None


@dataclass(frozen=True, repr=False)
class Quantization(Result):
    """A score is an SQNR in dB, unless a function was given. See docs/quantization.md."""

    ok: bool
    verdict: str
    model: str
    soc: str
    estimated_for: str
    measure: str
    floor: float
    calibration_samples: int
    held_out_samples: int
    chosen: Recipe | None
    recipes: tuple[Recipe, ...]
    layers: tuple[QuantizedLayer, ...]  # Of the chosen recipe, or else of the most accurate.
    files: tuple[str, ...]
    # These two are of the same recipe as `layers`.
    samples: tuple[SampleScore, ...]
    agreements: tuple[Agreement, ...]
    notes: tuple[str, ...]

    @property
    def usage(self) -> str:
        """How many samples were used for what."""
        screened = sum(each.on_cpu is not None for each in self.samples)
        judged = sum(each.on_backend is not None for each in self.samples)
        worst = f"{self.held_out_samples} held out and the {judged - self.held_out_samples} worst"
        return (
            f"Of {count(len(self.samples), 'sample')}, {self.calibration_samples:,} calibrated it, "
            f"{screened:,} were screened on the CPU, and {worst if judged else 'none'} ran on the "
            "backend."
        )

    @property
    def worst_sample(self) -> tuple[str, float] | None:
        pairs = (
            (x.name, y) for x in self.samples for y in (x.on_cpu, x.on_backend) if y is not None
        )
        return min(pairs, key=lambda pair: pair[1], default=None)

    def _lines(self, everything: bool) -> Iterator[str]:
        yield f"{self.model} on {self.soc}"
        yield self.usage
        shown = [each for each in self.recipes if each.score is not None or each.failure]
        headers = self.measure, "Cycles", "Of float", "MB", "Recipe"
        yield from table(headers, map(self.cells, shown), 4)
        if self.estimated_for != self.soc:
            yield f"Cycles are the compiler's estimate for {self.estimated_for}, the nearest chip."
        if self.ok:
            kinds = Counter(layer.precision for layer in self.layers).most_common()
            yield f"Layers: {', '.join(f'{number} {kind}' for kind, number in kinds)}"
        if worst := self.worst_sample:
            yield f"The worst is {worst[0]}, at {worst[1]:.3g}."
        yield from (f"'{each.output}': {each.text}" for each in self.agreements)
        yield from self.notes
        yield self.verdict
        yield from (f"Wrote {file}" for file in self.files)

    def cells(self, recipe: Recipe) -> tuple[str, ...]:
        in_float = self.recipes[0].cycles
        remarks = [
            "chosen" if recipe == self.chosen else "",
            f"{count(recipe.cpu_nodes, 'node')} on the CPU" if recipe.cpu_nodes else "",
            f"{count(recipe.uncosted_ops, 'op')} uncosted" if recipe.uncosted_ops else "",
            recipe.failure,
        ]
        return (
            "-" if recipe.score is None else f"{recipe.score:.3g}",
            f"{recipe.cycles:,}" if recipe.cycles else "-",
            f"{recipe.cycles / in_float:.2f}" if recipe.cycles and in_float else "-",
            f"{recipe.size_bytes / 1e6:.1f}",
            recipe.name + (f" ({'; '.join(filter(None, remarks))})" if any(remarks) else ""),
        )


def describe(
    model: str, search: RecipeSearch, noises: Noises, found: Hoisted, out: Path, page: Path | None
) -> Quantization:
    judge, best, original = search.judge, search.best(), search.candidates[0]
    unit = "" if judge.score else " dB"
    quantized = search.candidates[1:]
    closest = max(quantized, key=lambda each: -math.inf if each.score is None else each.score)
    float_will_do = judge.chip.has_half and (original.score or -math.inf) >= search.floor
    if best is None:
        reached = closest.failure or f"the best has {closest.score:.3g}{unit}"
        verdict = f"No quantized form reaches {search.floor:g}{unit}: {reached}."
        verdict += " Use the float model." if float_will_do else ""
    elif (best := search.best(original if float_will_do else None)) is None:
        verdict = f"Float is faster than any form tried that reaches {search.floor:g}{unit}."
    else:
        verdict = f"{best.name} has {best.score:.3g}{unit}; the floor is {search.floor:g}."
    judgement = (best or closest).judgement or Judgement()
    files = [out.with_name(file.name) for file in best.files] if best else []
    return Quantization(
        best is not None,
        verdict,
        model,
        judge.chip.name,
        chips.with_estimates(judge.chip).name,
        "Score" if judge.score else "SQNR dB",
        search.floor,
        len(found.samples),
        len(judge.roles.held_out),
        _recipe(best) if best else None,
        tuple(map(_recipe, search.candidates)),
        tuple(_layers((best or closest).plan or {}, noises)),
        tuple(map(str, (*files, *filter(None, [page])))),
        tuple(_samples(judge.roles, found, judgement)),
        tuple(judgement.agreements),
        tuple(_notes(judge, found)),
    )


def _samples(roles: Roles, found: Hoisted, judgement: Judgement) -> Iterator[SampleScore]:
    calibrated = {sample.label for sample in found.samples.each}
    for number, (label, _) in enumerate(roles.samples.each):
        role = "calibration" if label in calibrated else "screened"
        marks = judgement.on_cpu.get(number), judgement.on_backend.get(number)
        scores = (mark.score if mark else None for mark in marks)
        yield SampleScore(label, "held out" if number in roles.held_out else role, *scores)


def _notes(judge: Judge, found: Hoisted) -> Iterator[str]:
    if judge.roles.samples.is_cut:
        yield f"Only the iterator's first {MOST_STREAMED:,} samples were read; a list has no limit."
    if judge.has_few_numbers:
        yield (
            f"The outputs are only {count(judge.numbers, 'number')} in all, too few to justify "
            "8-bit activations or 4-bit weights. So only safer forms were tried; more samples may "
            "find a faster one."
        )
    if judge.state:
        yield f"Screening fed the model its own state, in {quoted(list(judge.state))}."
    for node in with_inner_layers(found.graph):
        if node.label in found.branches:
            yield f"Of If '{node.label}', the branch that fewer samples take stays in float."
        else:
            yield f"The layers inside {node.op} '{node.label}' stay in float."


def _recipe(candidate: Candidate) -> Recipe:
    cycles, uncosted, on_cpu = candidate.estimate or (None, None, None)
    size = sum(file.stat().st_size for file in candidate.files)
    return Recipe(
        candidate.name, candidate.score, cycles, uncosted, on_cpu, size, candidate.failure
    )


def _layers(plan: Precisions, noises: Noises) -> Iterator[QuantizedLayer]:
    def decibels(by_bits: dict[int, float] | None) -> float | None:
        return db_of([by_bits[8]]) if by_bits else None

    of_result: dict[Layer | None, dict[int, float]]
    of_result = {each.source: by_bits for each, by_bits in noises.activations.items()}
    for layer, precision in plan.items():
        figures = map(decibels, (of_result.get(layer), noises.weights.get(layer)))
        yield QuantizedLayer(layer.node.label, layer.node.op, *precision, *figures)


def write_report(result: Quantization, path: Path) -> None:
    points = [x for x in result.recipes if x.cycles and x.score is not None]
    scores = [x.score for x in points if x.score is not None and math.isfinite(x.score)]
    marks = (y for x in result.samples for y in (x.on_cpu, x.on_backend))
    scores += (mark for mark in marks if mark is not None and math.isfinite(mark))
    low, high = min(result.floor, *scores, 0), max(result.floor, *scores, 0)
    write_page(
        path,
        "quantize.html.jinja",
        result=result,
        points=points,
        baselines=_BASELINES,
        low=low,
        high=high if high > low else low + 1,
        most_cycles=max((x.cycles or 0 for x in points), default=1),
    )
