"""Extra outputs of a graph, by which the guard sees a tensor leave its range in a later run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from qnn_ep.compiler.partition.plan import Partition
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.ir.source.kinds import MOVES

_PREFIX = "qnn_ep/watch"
_NEVER_GROW = MOVES | {"Abs", "Cast", "Concat", "MaxPool", "Neg", "ReduceMax", "Relu", "Where"}
_EXPONENTIALS = ("Cosh", "Exp", "Sinh")
# A tensor is watched if it has less room than this. Between inputs, those of five trained models
# grow at most 3.2 times.
_LEAST_ROOM = 16
_MOST_WATCHES = 4  # Each costs up to 2% of the cycles.


def readouts(graph: SourceGraph, name: str) -> tuple[str, ...]:
    """What the guard reads in order to watch a tensor. One at the graph's edge it reads itself."""
    if name in graph.output_names or name not in graph.producers:
        return (name,)
    dtype = graph.values[name].dtype
    ends = ["largest"] if dtype is not None and dtype.kind == "f" else ["least", "most"]
    return tuple(f"{_PREFIX} {end} {name}" for end in ends)


def inside(graph: SourceGraph, names: Iterable[str]) -> frozenset[str]:
    """Those for which the graph needs more nodes."""
    return frozenset(x for x in names if x in graph.producers and x not in graph.output_names)


def with_watches(graph: SourceGraph, names: Iterable[str]) -> SourceGraph:
    nodes, values, outputs = [*graph.nodes], {**graph.values}, [*graph.outputs]

    def add(op: str, x: str, y: str, **attributes: int) -> str:
        nodes.append(SourceNode(op, (x,), (y,), attributes, name=y))
        values[y] = replace(values[x], name=y, shape=None)
        return y

    for name in sorted(inside(graph, names)):
        *least, most = readouts(graph, name)
        outputs += (add("ReduceMin", name, y, keepdims=0) for y in least)
        x = name if least else add("Abs", name, f"{_PREFIX} magnitude {name}")
        outputs.append(add("ReduceMax", x, most, keepdims=0))
    return replace(graph, nodes=nodes, values=values, outputs=tuple(outputs))


def is_watch(node: SourceNode) -> bool:
    return node.name.startswith(_PREFIX)


def without_watches(partition: Partition) -> Partition:
    units = tuple(unit for unit in partition.units if not is_watch(unit[0]))
    outputs = tuple(name for name in partition.outputs if not name.startswith(_PREFIX))
    return replace(partition, units=units, outputs=outputs)


def short_of_room(
    graph: SourceGraph, rooms: Mapping[str, float], watched: Collection[str]
) -> list[str]:
    """The tensors to watch besides. `rooms` says how many times each could grow."""

    def room(name: str) -> float:
        """Twice the argument squares an exponential, which at 256 leaves no room."""
        is_steep = graph.producers[name].op in _EXPONENTIALS
        return rooms[name] / 256 if is_steep else rooms[name]

    tight = {name for name in rooms if name in graph.producers and room(name) < _LEAST_ROOM}
    makers = ((name, graph.producers[name]) for name in sorted(tight.difference(watched)))
    new = [name for name, node in makers if node.op not in _NEVER_GROW]
    return sorted(new, key=room)[: max(_MOST_WATCHES - len(watched), 0)]
