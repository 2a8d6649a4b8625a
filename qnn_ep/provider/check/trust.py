"""The ranges of input values for which a graph has been checked. native/run/guard.h tests them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntFlag
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qnn_ep import _native
from qnn_ep.compiler.padding.caches import buffers, cache_inputs
from qnn_ep.compiler.partition.plan import Partition
from qnn_ep.ir.source import ELEMENT_TYPES, SourceGraph, SourceNode, Value
from qnn_ep.ir.source.kinds import READS_ONLY_SHAPES

_MOST_REGIONS = 32  # Each is tried in every run.
_UNEVEN = 2  # A table is probed if its largest row is this many times a typical one.


class Flag(IntFlag):
    VARIES = 1
    POSITIVE = 2
    NEGATIVE = 4
    MINUS_INFINITY = 8
    NO_NUMBER = 16  # NaN, or plus infinity.


class Reading(NamedTuple):
    flags: int
    magnitude: float  # The largest of the finite elements.
    fingerprint: float


class Probe(NamedTuple):
    """An input that is read in every run."""

    name: str
    is_mask: bool = False  # Then minus infinity is one of its ordinary values.
    # For indices into a table whose rows differ in magnitude: a byte for each, as hexadecimal text.
    rows: str = ""

    def read(self, values: Mapping[str, Value]) -> Reading:
        x, rows = values[self.name].tensor, bytes.fromhex(self.rows)
        flags, least, most, fingerprint = _native.take_reading((ELEMENT_TYPES[x.dtype], x), rows)
        return Reading(flags, max(most, -least), fingerprint)

    def is_finite(self, reading: Reading) -> bool:
        return not reading.flags & (Flag.NO_NUMBER | Flag.MINUS_INFINITY * (not self.is_mask))


class Range(NamedTuple):
    flags: int  # Those that a reading may have.
    least: float
    most: float

    def has(self, reading: Reading) -> bool:
        return not reading.flags & ~self.flags and self.least <= reading.magnitude <= self.most

    @property
    def kind(self) -> tuple[bool, bool]:
        """Zeros, another constant, or real data. Trust that one has earned is none for the next."""
        return self.most > 0, bool(self.flags & Flag.VARIES)


Region: TypeAlias = Sequence[Range]  # A range for each probe.


class Trust(NamedTuple):
    """What the guard goes by."""

    regions: Sequence[Region] = ()
    # The least and the most that a tensor may hold: inputs of the graph, and outputs.
    input_limits: Mapping[str, Sequence[float]] = {}
    watches: Mapping[str, Sequence[float]] = {}
    # The next spot check comes after so many runs and seconds, on inputs with another fingerprint.
    runs: int = 1
    seconds: float = 0
    fingerprint: float = 0

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Trust:
        regions = [[Range(*each) for each in region] for region in record["regions"]]
        return cls(**record)._replace(regions=regions)


def covers(regions: Sequence[Region], readings: Sequence[Reading]) -> bool:
    return any(all(map(Range.has, region, readings)) for region in regions)


def widened(regions: Sequence[Region], new: Region) -> list[Region]:
    """It grows together with the region whose ranges are of the same kinds."""
    others = []
    for region in regions:
        if [x.kind for x in region] != [x.kind for x in new]:
            others.append(region)
            continue
        pairs = zip(region, new, strict=True)
        new = [
            Range(a.flags | b.flags, min(a.least, b.least), max(a.most, b.most)) for a, b in pairs
        ]
    return [new, *others][:_MOST_REGIONS]


def probes_for(
    model: SourceGraph, partition: Partition, values: Mapping[str, Value]
) -> list[Probe]:
    """Caches are left out: they are large, and hold what the graph itself has made."""
    from qnn_ep.compiler.fusions.masks import is_absorbed
    from qnn_ep.provider.check.indices import lookups

    graph = partition.subgraph(model, values)
    skipped = {*partition.keyed, *buffers(graph, graph.nodes)}
    for name in cache_inputs(graph):
        if model.values[name].static_shape is None or _by_value(graph, name)[0].op != "Concat":
            skipped.update([name] if len(_by_value(graph, name)) == 1 else ())
    names = [name for name in partition.inputs if name not in skipped and _by_value(graph, name)]
    probes = [Probe(name, is_absorbed(model, SourceNode("", (), (name,)))) for name in names]
    for origin, data, axis in lookups(graph):
        table = graph.values[data]
        if origin in names and axis == 0 and table.is_constant and (rows := _row_sizes(table)):
            probes.append(Probe(origin, rows=rows))
    return list(dict.fromkeys(probes))


def _by_value(graph: SourceGraph, name: str) -> list[SourceNode]:
    return [node for node in graph.readers[name] if node.op not in READS_ONLY_SHAPES]


def _row_sizes(table: Value) -> str:
    """Nothing, if no row stands out."""
    if table.dtype is None or table.dtype.kind != "f" or not table.tensor.size:
        return ""
    rows = table.tensor.reshape(len(table.tensor), -1)
    sizes = np.nan_to_num(np.maximum(rows.max(1), -rows.min(1)).astype(np.float64))
    if sizes.max() <= _UNEVEN * np.median(sizes):
        return ""
    steps = 128 + 4 * np.log2(np.maximum(sizes, 2.0**-32))
    return bytes(steps.round().clip(0, 255).astype(np.uint8)).hex()
