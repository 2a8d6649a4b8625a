"""The compiler's estimate of a graph's cycles, and each op's share of it."""

from __future__ import annotations

import heapq
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from qnn_ep._util import progress
from qnn_ep.backend.backend import Backend
from qnn_ep.backend.executable import BuildError
from qnn_ep.backend.profile import ESTIMATED_CYCLES, UNCOSTED_OPS, Event, take_events
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.ops import Op
from qnn_ep.tools.measure.runners import Npu

_FINEST_SHARE = 0.02  # A cheaper stretch of ops is not cut further. The estimate is no finer.
_CUTS_TRIED = 3  # In one stretch. A part may fail to finalize by itself.
# QNN's numbers for events.
_LOWER, _UPPER, _TIME = 2007, 2008, 2019
_FILLS, _SPILLS = (2011, 2012, 2014), (2013, 2015, 2016)


@dataclass(frozen=True, slots=True)
class Estimate:
    """The compiler's model of the chip. It is no measurement."""

    cycles: int
    cycles_low: int
    cycles_high: int
    microseconds: int | None
    bytes_read: int
    bytes_written: int
    uncosted_ops: int


class Cost(NamedTuple):
    """Of a whole model: the estimated cycles, and the work that they leave out."""

    cycles: int
    uncosted_ops: int
    cpu_nodes: int


def total_of(events: Sequence[Event], *kinds: int) -> int | None:
    values = [event.value for event in events if event.type in kinds]
    return sum(values) if values else None


def estimate_of(events: Sequence[Event]) -> Estimate | None:
    cycles = total_of(events, ESTIMATED_CYCLES)
    if cycles is None:
        return None
    return Estimate(
        cycles,
        total_of(events, _LOWER) or cycles,
        total_of(events, _UPPER) or cycles,
        total_of(events, _TIME),
        total_of(events, *_FILLS) or 0,
        total_of(events, *_SPILLS) or 0,
        total_of(events, UNCOSTED_OPS) or 0,
    )


def cost_of(npu: Npu, free_ops: Container[str] = ()) -> Cost:
    """Of one just opened with `profiling_level`. Nodes of `free_ops` may stay on the CPU."""
    found = estimate_of(npu.provider.take_events())
    on_cpu = sum(refusal.node.op not in free_ops for refusal in npu.provider.refusals())
    return Cost(found.cycles, found.uncosted_ops, on_cpu) if found else Cost(0, 0, on_cpu)


class Attribution(NamedTuple):
    cycles: list[float]  # For each node. They add up to the total.
    cuts: int


def attribute(backend: Backend, graph: Graph, total: int, seconds: float) -> Attribution:
    """Shares the total, which is all that the compiler gives, among the ops.

    The graph is cut in two, and both parts are estimated. Each pays about the same for the tensors
    that cross the cut, so their difference tells how much of the total lies before it. The
    costliest stretch between two cuts is cut next. Within a stretch, ops share by their elements.
    """
    nodes, deadline = graph.nodes, time.monotonic() + seconds
    before, stretches = {0: 0.0, len(nodes): float(total)}, [(-float(total), 0, len(nodes))]
    while stretches and time.monotonic() < deadline:
        cost, start, stop = heapq.heappop(stretches)
        if -cost < _FINEST_SHARE * total:
            break
        for cut in _places_to_cut(nodes, start, stop)[:_CUTS_TRIED]:
            progress.advance(f"cut {len(before) - 1}, in a stretch of {-cost / total:.0%}")
            first, second = (_cycles(backend, _part(graph, x)) for x in (nodes[:cut], nodes[cut:]))
            if first is not None and second is not None:
                before[cut] = min(max((total + first - second) / 2, before[start]), before[stop])
                heapq.heappush(stretches, (before[start] - before[cut], start, cut))
                heapq.heappush(stretches, (before[cut] - before[stop], cut, stop))
                break
    cycles = []
    for start, stop in pairwise(sorted(before)):
        work = [_work(node) for node in nodes[start:stop]]
        cycles += [(before[stop] - before[start]) * each / sum(work) for each in work]
    return Attribution(cycles, len(before) - 2)


def _cycles(backend: Backend, graph: Graph) -> int | None:
    """None for a part that cannot be a graph by itself."""
    if not (graph.inputs and graph.outputs):
        return None
    try:
        with backend.selected():
            built = backend.compile(graph, "piece")
    except BuildError:
        return None
    return total_of(take_events(built), ESTIMATED_CYCLES) or 0


def _work(node: Node) -> int:
    return 1 if node.op is Op.Reshape else sum(x.size for x in (*node.inputs, *node.outputs))


def _places_to_cut(nodes: Sequence[Node], start: int, stop: int) -> list[int]:
    """From the middle outwards, and only between ONNX nodes."""
    places = (cut for cut in range(start + 1, stop) if nodes[cut].origin != nodes[cut - 1].origin)
    return sorted(places, key=lambda cut: abs(2 * cut - start - stop))


def _part(graph: Graph, nodes: Sequence[Node]) -> Graph:
    inside, made = set(nodes), dict.fromkeys(y for node in nodes for y in node.outputs)
    wanted = {x for node in graph.nodes if node not in inside for x in node.inputs}
    wanted.update(graph.outputs.values())
    read = dict.fromkeys(x for node in nodes for x in node.inputs)
    inputs = (x for x in read if x not in made and not x.is_constant)
    return Graph(
        {f"in{number}": x for number, x in enumerate(inputs)},
        {f"out{number}": y for number, y in enumerate(made) if y in wanted},
        nodes,
    )
