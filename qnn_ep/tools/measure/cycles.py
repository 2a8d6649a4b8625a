"""Shares a graph's estimated cycles among its ops. The compiler gives only a total.

A graph is cut in two, and both parts are estimated. Each pays about the same for the tensors that
cross the cut, so the difference of the two tells how much of the total lies before it.
"""

from __future__ import annotations

import heapq
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from qnn_ep._util import progress
from qnn_ep.backend.backend import Backend
from qnn_ep.backend.executable import BuildError
from qnn_ep.backend.profile import ESTIMATED_CYCLES, take_events
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.ops import Op

_FINEST_SHARE = 0.02  # A cheaper stretch of ops is not cut further. The estimate is no finer.
_CUTS_TRIED = 3  # In one stretch. A part may fail to finalize by itself.


class Attribution(NamedTuple):
    cycles: list[float]  # For each node. They add up to the total.
    cuts: int


def attribute(backend: Backend, graph: Graph, total: int, seconds: float) -> Attribution:
    """The costliest stretch is cut first. Within a stretch, ops share by their elements."""
    nodes, deadline = graph.nodes, time.monotonic() + seconds
    before, stretches = {0: 0.0, len(nodes): float(total)}, [(-float(total), 0, len(nodes))]
    while stretches and time.monotonic() < deadline:
        cost, start, stop = heapq.heappop(stretches)
        if -cost < _FINEST_SHARE * total:
            break
        for cut in _places_to_cut(nodes, start, stop)[:_CUTS_TRIED]:
            progress.advance(f"cut {len(before) - 1}, in a stretch of {-cost / total:.0%}")
            first, second = (_estimate(backend, part) for part in _parts(graph, cut))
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


def _estimate(backend: Backend, graph: Graph) -> int | None:
    """None for a part that cannot be a graph by itself."""
    if not (graph.inputs and graph.outputs):
        return None
    try:
        with backend.selected():
            built = backend.compile(graph, "piece")
    except BuildError:
        return None
    return sum(event.value for event in take_events(built) if event.type == ESTIMATED_CYCLES)


def _work(node: Node) -> int:
    return 1 if node.op is Op.Reshape else sum(x.size for x in (*node.inputs, *node.outputs))


def _places_to_cut(nodes: Sequence[Node], start: int, stop: int) -> list[int]:
    """From the middle outwards, and only between ONNX nodes."""
    places = (cut for cut in range(start + 1, stop) if nodes[cut].origin != nodes[cut - 1].origin)
    return sorted(places, key=lambda cut: abs(2 * cut - start - stop))


def _parts(graph: Graph, cut: int) -> tuple[Graph, Graph]:
    return _piece(graph, graph.nodes[:cut]), _piece(graph, graph.nodes[cut:])


def _piece(graph: Graph, nodes: Sequence[Node]) -> Graph:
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
