"""How far one engine's outputs are from another's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qnn_ep.ir.sqnr import sqnr
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.measure.runners import Runner
from qnn_ep.tools.model.inputs import Feed


@dataclass(frozen=True, slots=True)
class Deviation:
    name: str
    max_abs_error: float
    sqnr_db: float


@dataclass(frozen=True, slots=True)
class Accuracy:
    """The outputs of both engines, for each sample."""

    expected: Sequence[Feed]
    actual: Sequence[Feed]

    @property
    def worst_db(self) -> float:
        """Of any output, for any sample."""
        return min(map(worst_db, self.expected, self.actual))


def compare(reference: Runner, candidate: Runner, samples: Sequence[Feed]) -> Accuracy:
    return Accuracy(list(map(reference.infer, samples)), list(map(candidate.infer, samples)))


def numeric(outputs: Mapping[str, Array]) -> Feed:
    return {name: y for name, y in outputs.items() if y.dtype.kind in "biuf"}


def worst_db(expected: Mapping[str, Array], actual: Mapping[str, Array]) -> float:
    """The least SQNR among the outputs in `expected`."""
    return min((sqnr(y, actual[name]) for name, y in numeric(expected).items()), default=math.inf)


def worst_float_db(expected: Mapping[str, Array], actual: Mapping[str, Array]) -> float:
    """Any rounding may change an index or a flag, so they count only if there is nothing else."""
    return worst_db({n: y for n, y in expected.items() if y.dtype.kind == "f"} or expected, actual)


def noise_of(decibels: float) -> float:
    """The error's energy over the signal's. The noises of independent errors add up."""
    return float(10 ** (-decibels / 10))


def db_of(noises: Iterable[float]) -> float:
    """The SQNR that these noises leave together."""
    total = sum(noises)
    return -10 * math.log10(total) if total else math.inf


def deviations(expected: Mapping[str, Array], actual: Mapping[str, Array]) -> list[Deviation]:
    return [
        Deviation(name, _max_abs_error(want, actual[name]), sqnr(want, actual[name]))
        for name, want in numeric(expected).items()
    ]


def _max_abs_error(want: Array, got: Array) -> float:
    if want.shape != got.shape:
        return np.inf
    differs = (want != got) & ~(np.isnan(want) & np.isnan(got))
    return float(np.abs(want[differs].astype(np.float64) - got[differs]).max(initial=0))
