"""The walk that passes over a QNN graph share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from qnn_ep.lowering import Emitter, Op
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.target import Target
from qnn_ep.qnn.tensor import Tensor

# Given a node, emits its replacement and returns the new outputs; or returns None to keep it.
Step: TypeAlias = Callable[[Emitter, Node], Tensor | Sequence[Tensor] | None]


def with_inputs(node: Node, inputs: Sequence[Tensor]) -> Node:
    return Node(node.op, tuple(inputs), node.outputs, node.params, node.origin)


def substituted(node: Node, replacements: Mapping[Tensor, Tensor]) -> Node:
    if any(x in replacements for x in node.inputs):
        return with_inputs(node, [replacements.get(x, x) for x in node.inputs])
    return node


def rewrite(graph: Graph, target: Target, step: Step) -> Graph:
    """Offer each node to `step`, in order, with its inputs already replaced."""
    b = Emitter(target)
    replacements: dict[Tensor, Tensor] = {}
    for original in graph.nodes:
        node = substituted(original, replacements)
        b.origin, mark = node.origin, len(b.nodes)
        result = step(b, node)
        if result is None:
            b.nodes[mark:] = [node]
        else:
            outputs = [result] if isinstance(result, Tensor) else result
            pairs = zip(node.outputs, outputs, strict=True)
            replacements.update((old, new) for old, new in pairs if old is not new)
    renamed = {name: replacements.get(y, y) for name, y in graph.outputs.items()}
    return Graph(graph.inputs, renamed, b.nodes)


def without_dead_nodes(graph: Graph) -> Graph:
    needed, kept = set(graph.outputs.values()), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return Graph(graph.inputs, graph.outputs, kept[::-1])


def is_move(node: Node) -> bool:
    """Whether the node only moves elements. Between two encodings it would relabel them too."""
    if node.op is not Op.Reshape and node.op is not Op.Transpose:
        return False
    x, y = node.inputs[0], node.output
    return x.encoding == y.encoding and x.stored_dtype == y.stored_dtype
