"""Mends what half precision cannot hold, going by the CPU provider's own tensors.

Nothing is compiled to find those. One run shows all that overflow, and runs that imitate half
precision show the ones that underflow or lose digits that matter.
"""

from __future__ import annotations

import math
import time
from bisect import bisect_left
from collections.abc import Collection, Sequence

from qnn_ep.compiler.fusions.powers import filter_bank
from qnn_ep.compiler.fusions.scaling import keeps_scale
from qnn_ep.compiler.partition.lowering import Lowered
from qnn_ep.compiler.partition.remedies import Change, Remedy, as_entry
from qnn_ep.compiler.unit import Unit
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.ir.source.kinds import PRODUCTS
from qnn_ep.ir.source.slicing import needed_for
from qnn_ep.provider.check.reference import Reference

_SCALED_TO = 512  # The magnitude of a tensor once it is scaled. It can then grow 128 times.
_FEW = 8


def fragile(
    reference: Reference, names: Sequence[str], least_db: float, deadline: float
) -> list[str]:
    """The tensors that each leave an output under `least_db` if they are in half precision."""
    found, pending, most = [], [names], max(len(names) // 2, _FEW)
    while pending and time.monotonic() < deadline:
        group = pending.pop()
        if not group or not reference.suffers_from(group, least_db):
            continue
        if len(group) > 1:
            pending += group[len(group) // 2 :], group[: len(group) // 2]
            continue
        found.append(group[0])
        if len(found) > most:  # Then any rounding tips a decision, and that is no fault.
            return []
    return found


def fragile_signals(reference: Reference, bank: Sequence[SourceNode], least_db: float) -> list[str]:
    """The operands of a filter bank's first filters, without which the rest keeps `least_db`."""
    filters = [node for node in bank if node.op in (*PRODUCTS, "DFT", "STFT")]

    def rest_is_right(count: int) -> bool:
        names = [x for node in filters[count:] for x in (node.inputs[0], *node.outputs)]
        return not reference.suffers_from(names, least_db, only_digits=True)  # It has a gain.

    count = bisect_left(range(len(filters)), True, key=rest_is_right)
    return [node.inputs[0] for node in filters[:count]]


def users_of(units: Sequence[Lowered], names: Collection[str]) -> list[Lowered]:
    """Those that make or read the tensors, or hold them inside at another scale."""
    edges = (
        (item, (x for n in item.unit.members for x in (*n.reads, *n.outputs))) for item in units
    )
    return [item for item, tensors in edges if any(name in names for name in tensors)]


def to_cpu(units: Sequence[Lowered], names: Collection[str]) -> list[Change]:
    groups = [_to_move(item.unit, names) for item in users_of(units, names)]
    return [Change.of(Remedy.CPU, groups)] if groups else []


def _to_move(unit: Unit, names: Collection[str]) -> Sequence[SourceNode]:
    """Of a spectrogram, the filters up to the last that needs the digits. Of others, all."""
    users = [x for x in unit.members if any(name in names for name in (*x.reads, *x.outputs))]
    if not set(bank := filter_bank(unit)).issuperset(users):
        return unit.members
    return needed_for((y for node in users for y in node.outputs), bank)


def scaling(
    reference: Reference,
    units: Sequence[Lowered],
    overflowing: Collection[str],
    moved: Collection[str],
) -> tuple[list[Change], set[str]]:
    """A change that scales those for which that is sound, and the others.

    `moved` are the tensors whose nodes go to the CPU anyway.
    """
    graph, largest = reference.graph, reference.survey.largest
    others = {name for name in overflowing if not _is_scalable(graph, units, name)}
    while True:  # A tensor that the CPU makes or reads crosses over at its true values.
        on_cpu = users_of(units, {*others, *moved})
        crossing = {name for name in overflowing if users_of(on_cpu, [name])}
        if others >= crossing:
            break
        others |= crossing
    exponents = {
        graph.producers[name]: math.ceil(math.log2(largest(name) / _SCALED_TO))
        for name in sorted(set(overflowing) - others, key=largest)
    }
    nodes = [(node.op, node.label) for node in exponents]
    entries = [f"{as_entry(node.label)}:{exponent}" for node, exponent in exponents.items()]
    return [Change(Remedy.SCALED, nodes, entries)] if entries else [], others


def _is_scalable(graph: SourceGraph, units: Sequence[Lowered], name: str) -> bool:
    dtype = graph.values[name].dtype
    if name not in graph.producers or name in graph.output_names or not dtype or dtype.kind != "f":
        return False
    steps = (step for item in users_of(units, [name]) for step in item.unit.steps)
    return all(keeps_scale(graph, x, name) for x in steps if name in (*x.inputs, *x.outputs))
