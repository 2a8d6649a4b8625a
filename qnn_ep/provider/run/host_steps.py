"""Makes native steps of the ONNX graphs that come before and after a padded one.

What follows from sizes alone is one step, which keeps its results for each size. Nodes that move
data become steps that copy it once. The few others run on the CPU provider.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from qnn_ep import _native
from qnn_ep.compiler.padding.padding import Padding
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.ir.source.cpu import serialized
from qnn_ep.ir.source.kinds import READS_ONLY_SHAPES
from qnn_ep.ir.source.slicing import computed_from, needed_for, part_of
from qnn_ep.provider.run.slots import Slots


@dataclass(eq=False)
class _Move(SourceNode):
    """One native step, in the place of a node and some before it."""

    # Takes the slots of the inputs, and of the output.
    make: Callable[[list[int], int], _native.Step] | None = None


def host_steps(
    padding: Padding, keyed: Collection[str], slots: Slots
) -> tuple[list[_native.Step], list[_native.Step]]:
    """Those before the padded graph, and those after. The `keyed` inputs count as sizes."""
    feeds = (padding.host_names[name] for name in padding.graph.inputs)
    wanted = (*feeds, *padding.outputs.values(), *padding.checks)
    nodes = [*padding.before.nodes, *padding.after.nodes]
    graph = replace(padding.before, nodes=nodes, outputs=wanted)
    sized = _from_sizes_alone(graph, keyed)
    moved = (node if node in sized else _as_move(graph, node) or node for node in nodes)
    graph = replace(graph, nodes=needed_for(wanted, moved))

    first = []
    if (sizes := part_of(graph, sized)).nodes:
        fed, model = serialized(sizes)
        by_value = [slots.of(name) for name in fed if name in keyed]
        first.append(_native.Step.sizes(model, *_edges(sizes, fed, slots), by_value))
    # An input that is also an output is copied before any step can write to a bound buffer.
    passed = (name for name in padding.outputs.items() if name[1] in padding.shapes)
    first += (_native.Step.gather(slots.of(x), {}, slots.of(y)) for y, x in passed)
    results = (padding.host_names[name] for name in padding.graph.outputs)
    late = computed_from(results, graph.nodes)
    done = {*sized, *late}
    early = [node for node in graph.nodes if node not in done]
    return first + _steps(graph, early, slots), _steps(graph, late, slots)


def _from_sizes_alone(graph: SourceGraph, keyed: Collection[str]) -> set[SourceNode]:
    known = {*keyed, *(name for name, value in graph.values.items() if value.is_constant)}
    found = set()
    for node in graph.nodes:
        if node.op in READS_ONLY_SHAPES or known.issuperset(node.reads):
            known.update(node.outputs)
            found.add(node)
    return found


def _steps(graph: SourceGraph, nodes: Sequence[SourceNode], slots: Slots) -> list[_native.Step]:
    """By turns, the moves that can run and then all other nodes that can, in one session."""
    steps = []
    while nodes:
        others = (y for node in nodes if not isinstance(node, _Move) for y in node.outputs)
        waiting = set(computed_from(others, nodes))
        for move in (node for node in nodes if isinstance(node, _Move) and node not in waiting):
            assert move.make
            inputs = [slots.holding(graph.values[name]) for name in move.inputs]
            steps.append(move.make(inputs, slots.of(move.outputs[0])))
        nodes = [node for node in nodes if node in waiting or not isinstance(node, _Move)]
        moves = [node for node in nodes if isinstance(node, _Move)]
        later = {*moves, *computed_from((move.outputs[0] for move in moves), nodes)}
        if (part := part_of(graph, set(nodes) - later)).nodes:
            fed, model = serialized(part)
            steps.append(_native.Step.cpu(model, *_edges(part, fed, slots), 1))
        nodes = [node for node in nodes if node in later]
    return steps


def _edges(
    graph: SourceGraph, fed: Sequence[str], slots: Slots
) -> tuple[list[tuple[str, int]], list[tuple[str, int]]]:
    inputs = [(name, slots.holding(graph.values[name])) for name in fed]
    return inputs, [(name, slots.of(name)) for name in graph.outputs]


def _as_move(graph: SourceGraph, node: SourceNode) -> _Move | None:
    """For a node that depends on data. compiler/padding writes these forms."""

    def maker(name: str, op: str) -> SourceNode | None:
        found = graph.producers.get(name)
        return found if found and found.op == op else None

    def move(inputs: Sequence[str], make: Callable[[list[int], int], _native.Step]) -> _Move:
        return _Move(node.op, tuple(inputs), node.outputs, make=make)

    if node.op == "Concat":
        return move(node.inputs, lambda x, y: _native.Step.concat(x, node.attributes["axis"], y))
    if node.op == "Gather" and "axis" in node.attributes:
        data, indices = node.outputs[0], dict[int, str]()
        while (each := maker(data, "Gather")) and each.attributes["axis"] not in indices:
            data, indices[each.attributes["axis"]] = each.inputs
        return move(
            [data, *indices.values()],
            lambda x, y: _native.Step.gather(x[0], dict(zip(indices, x[1:], strict=True)), y),
        )
    if node.op != "ScatterND":
        return None
    data, places, updates = node.inputs
    updates = reshape.inputs[0] if (reshape := maker(updates, "Reshape")) else updates
    if not (zeroing := maker(data, "Where")):
        return move(
            [data, places, updates], lambda x, y: _native.Step.scatter(x[0], x[1], x[2], None, y)
        )
    is_kept, longer, _ = zeroing.inputs
    cache = graph.producers[longer].inputs[0]
    return move(
        [cache, places, updates, is_kept],
        lambda x, y: _native.Step.scatter(x[0], x[1], x[2], x[3], y),
    )
