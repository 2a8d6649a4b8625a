"""One run of a model on the provider, timed and compared with the CPU provider."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qnn_ep.api import provider_of, run
from qnn_ep.compiler.partition.plan import Refusal
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.run.placement import where_it_runs


@dataclass(frozen=True, slots=True)
class PlacementCounts:
    backend: str
    partitions: int
    backend_nodes: int
    refusals: tuple[Refusal, ...]
    repairs: tuple[str, ...]
    is_emulated: bool


@dataclass(frozen=True, slots=True)
class Deviation:
    name: str
    max_abs_error: float
    sqnr_db: float


def placement_of(session: Any) -> PlacementCounts:
    """For a session that `qnn_ep.session` opened."""
    provider = provider_of(session)
    partitions = [partition for node in provider.nodes for partition in where_it_runs(node)[0]]
    return PlacementCounts(
        provider.connection.backend.library.kind,
        len(partitions),
        sum(len(partition.nodes) for partition in partitions),
        tuple(provider.refusals()),
        tuple(map(str, provider.repairs())),
        provider.connection.backend.target.is_emulated,
    )


def timed_run(session: Any, feed: Mapping[str, Array]) -> tuple[dict[str, Array], float]:
    """The tensor outputs by name, and the seconds taken."""
    start = time.perf_counter()
    results = run(session, feed)
    seconds = time.perf_counter() - start
    named = zip(session.get_outputs(), results, strict=True)
    return {info.name: y for info, y in named if isinstance(y, np.ndarray)}, seconds


def deviations(expected: Mapping[str, Array], actual: Mapping[str, Array]) -> list[Deviation]:
    return [
        Deviation(name, _max_abs_error(want, actual[name]), sqnr(want, actual[name]))
        for name, want in expected.items()
        if want.dtype.kind in "biuf"
    ]


def _max_abs_error(want: Array, got: Array) -> float:
    if want.shape != got.shape:
        return np.inf
    differs = (want != got) & ~(np.isnan(want) & np.isnan(got))
    return float(np.abs(want[differs].astype(np.float64) - got[differs]).max(initial=0))
