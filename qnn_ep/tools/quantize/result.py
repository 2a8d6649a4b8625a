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
from qnn_ep.tools.model.samples import Samples
from qnn_ep.tools.quantize.choice import Precisions
from qnn_ep.tools.quantize.network import Layer
from qnn_ep.tools.quantize.noises import Noises
from qnn_ep.tools.quantize.search import Candidate, RecipeSearch
from qnn_ep.tools.results import Result, table, write_page

_BASELINES = ("float", "a8w8", "a16w8")


@dataclass(frozen=True, slots=True)
class Recipe:
    name: str
    score: float | None  # On the backend. None if it was not run, as a faster one was at hand.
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

    def _lines(self, everything: bool) -> Iterator[str]:
        yield (
            f"{self.model} on {self.soc}: calibrated on {count(self.calibration_samples, 'sample')}"
            f", judged on {count(self.held_out_samples, 'other')}"
        )
        shown = [each for each in self.recipes if each.score is not None or each.failure]
        headers = self.measure, "Cycles", "Of float", "MB", "Recipe"
        yield from table(headers, map(self.cells, shown), 4)
        if self.estimated_for != self.soc:
            yield f"Cycles are the compiler's estimate for {self.estimated_for}, the nearest chip."
        if self.ok:
            kinds = Counter(layer.precision for layer in self.layers).most_common()
            yield f"Layers: {', '.join(f'{number} {kind}' for kind, number in kinds)}"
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
    model: str, search: RecipeSearch, noises: Noises, samples: Samples, out: Path, page: Path | None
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
    files = [out.with_name(file.name) for file in best.files] if best else []
    return Quantization(
        best is not None,
        verdict,
        model,
        judge.chip.name,
        chips.with_estimates(judge.chip).name,
        "Score" if judge.score else "SQNR dB",
        search.floor,
        len(samples.calibration),
        len(samples.held_out),
        _recipe(best) if best else None,
        tuple(map(_recipe, search.candidates)),
        tuple(_layers((best or closest).plan or {}, noises)),
        tuple(map(str, (*files, *filter(None, [page])))),
    )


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
