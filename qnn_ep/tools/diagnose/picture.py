"""Lays a graph out for the report, as blocks small enough to read and an overview of them.

Graphviz only places boxes, and sees no name from the model. The page draws them.
"""

from __future__ import annotations

import importlib.util
import itertools
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import networkx

from qnn_ep.compiler.partition.plan import RefusedAt
from qnn_ep.tools.diagnose.placement import NodeMap, PlacedNode
from qnn_ep.tools.model.arithmetic import QUANTIZATION

_LARGEST_BLOCK = 36
_MOST_NEIGHBOURS = 6  # Other blocks drawn at each end of a block.
_NODE, _BLOCK, _NEIGHBOUR = (168, 40), (196, 50), (110, 24)  # In pixels.
_PER_INCH = 72

Edge = tuple[str, str]


def draw(placement: NodeMap) -> dict[str, Any] | None:
    """Boxes are `nN` for the Nth node, and `bN`, `iN` or `oN` for the Nth block."""
    if not importlib.util.find_spec("pygraphviz"):
        return None
    sources = _sources(placement)
    blocks = _split(placement.nodes, sources)
    block_of = {index: number for number, block in enumerate(blocks) for index in block}
    edges = [(source, index) for index in sources for source in sources[index]]
    links = sorted({(block_of[a], block_of[b]) for a, b in edges if block_of[a] < block_of[b]})
    # A link is left out where a longer path joins the same blocks, as for a shared mask.
    direct = networkx.transitive_reduction(networkx.DiGraph(links)).edges
    overview = _lay_out(
        {f"b{number}": _BLOCK for number in range(len(blocks))},
        [(f"b{a}", f"b{b}") for a, b in sorted(direct, key=lambda link: (link[0], -link[1]))],
    )
    drawn = [
        {
            "scope": _common_scope(placement.nodes[index].name for index in block),
            "nodes": block,
            **_draw_block(number, block, edges, block_of),
        }
        for number, block in enumerate(blocks)
    ]
    return {"overview": overview, "blocks": drawn}


def _is_drawn(placed: PlacedNode) -> bool:
    """Q and DQ nodes outnumber the rest, and matter only when they are refused themselves."""
    if placed.node.op not in QUANTIZATION:
        return True
    return placed.refusal is not None and placed.refusal.stage is not RefusedAt.FOLLOWS


def _sources(placement: NodeMap) -> dict[int, list[int]]:
    """For each node that is drawn, the drawn nodes that it reads."""
    show_all = not any(map(_is_drawn, placement.nodes))
    sources: dict[int, list[int]] = {}
    makers: dict[str, list[int]] = {}
    for index, placed in enumerate(placement.nodes):
        behind = sorted({maker for name in placed.node.reads for maker in makers.get(name, ())})
        if show_all or _is_drawn(placed):
            sources[index], behind = behind, [index]
        makers |= dict.fromkeys(placed.node.outputs, behind)
    return sources


def _scope(name: str) -> list[str]:
    return re.findall(r"[^/.]+[/.]", name)


def _common_scope(names: Iterable[str]) -> str:
    """The scope that most of the names are in."""
    scopes, common = [_scope(name) for name in names], list[str]()
    while True:
        depth = len(common)
        inside = [scope[depth] for scope in scopes if scope[:depth] == common and scope[depth:]]
        best = max(dict.fromkeys(inside), key=inside.count, default=None)
        if best is None or inside.count(best) < 0.7 * len(scopes):
            return "".join(common).rstrip("/.")
        common.append(best)


def _split(nodes: Sequence[PlacedNode], sources: Mapping[int, list[int]]) -> list[list[int]]:
    """Runs of nodes, parted where few tensors cross and where the scope or placement changes."""
    order = list(sources)
    position = {index: place for place, index in enumerate(order)}
    last_read = {position[a]: position[b] for b in order for a in sources[b]}
    changes = [0] * (len(order) + 1)
    for made, read in last_read.items():
        changes[made + 1] += 1
        changes[read + 1] -= 1
    crossing = list(itertools.accumulate(changes))

    def cost(place: int) -> float:
        before, after = nodes[order[place - 1]], nodes[order[place]]
        alike = map(operator.eq, _scope(before.name), _scope(after.name))
        shared = sum(itertools.takewhile(bool, alike))
        same_node = before.name == after.name
        return crossing[place] + shared + 4 * same_node - (before.partition != after.partition)

    blocks, start = [], 0
    while len(order) - start > _LARGEST_BLOCK:
        places = range(start + _LARGEST_BLOCK, start + _LARGEST_BLOCK // 3, -1)
        end = min(places, key=cost)
        blocks.append(order[start:end])
        start = end
    return [*blocks, order[start:]] if order else []


def _draw_block(
    number: int, block: list[int], edges: Sequence[tuple[int, int]], block_of: Mapping[int, int]
) -> dict[str, Any]:
    own = [(a, b) for a, b in edges if number in (block_of[a], block_of[b])]
    before = sorted({block_of[a] for a, _ in own} - {number})[-_MOST_NEIGHBOURS:]
    after = sorted({block_of[b] for _, b in own} - {number})[:_MOST_NEIGHBOURS]
    sizes = {f"n{index}": _NODE for index in block}
    sizes |= {f"i{other}": _NEIGHBOUR for other in before}
    sizes |= {f"o{other}": _NEIGHBOUR for other in after}

    def box(index: int, side: str) -> str:
        return f"n{index}" if block_of[index] == number else f"{side}{block_of[index]}"

    pairs = dict.fromkeys((box(a, "i"), box(b, "o")) for a, b in own)
    return _lay_out(sizes, [(a, b) for a, b in pairs if a in sizes and b in sizes])


def _lay_out(sizes: Mapping[str, tuple[int, int]], edges: Sequence[Edge]) -> dict[str, Any]:
    import pygraphviz

    graph = pygraphviz.AGraph(directed=True, ranksep=0.26, nodesep=0.2)
    graph.node_attr.update(label="", shape="box", fixedsize="true")
    graph.edge_attr.update(arrowsize=0.6)
    for name, (width, height) in sizes.items():
        graph.add_node(name, width=width / _PER_INCH, height=height / _PER_INCH)
    graph.add_edges_from(edges)
    graph.layout("dot")
    _, _, right, top = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str) -> tuple[int, int]:
        x, y = map(float, text.split(","))
        return round(x), round(top - y)

    def path(edge: Edge) -> str:
        # "e,TIP START CONTROL CONTROL END ...": a spline that stops short of its arrow's tip.
        tip, start, *rest = map(point, graph.get_edge(*edge).attr["pos"][2:].split())
        curve = " ".join(f"{x} {y}" for x, y in rest)
        return f"M{start[0]} {start[1]}C{curve}L{tip[0]} {tip[1]}"

    return {
        "size": (round(right), round(top)),
        "boxes": [(name, *point(graph.get_node(name).attr["pos"]), *sizes[name]) for name in sizes],
        "edges": [(*edge, path(edge)) for edge in edges],
    }
