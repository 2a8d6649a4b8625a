"""Lowers an If with its branches, since QNN cannot branch."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from qnn_ep.compiler.partition.probe import shape_derived
from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, require
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.ir.source.kinds import LAYERS


def stranded_ifs(graph: SourceGraph) -> set[SourceNode]:
    """The Ifs on shapes that are to be compiled with the nodes around them.

    ONNX Runtime offers a branch before its parent, when the rank of an outer value may be
    unknown. A layer that was passed over then gets its second chance here. Without such a layer
    the Ifs stay on the CPU, since the graphs on either side can be padded and an If cannot.
    """
    ifs = [node for node in graph.nodes if node.op == "If"]
    derived = shape_derived(graph) if ifs else ()
    inner = {
        node: [each for body in node.bodies() for each in body.nodes]
        for node in ifs
        if node.inputs[0] in derived
    }
    free = {node for node, nodes in inner.items() if not any(each.provider for each in nodes)}
    return free if any(each.op in LAYERS for node in free for each in inner[node]) else set()


def inline_if(
    node: SourceNode,
    graph: SourceGraph,
    tensor_of: Callable[[str], Tensor],
    lower: Callable[[SourceGraph, Mapping[str, Tensor]], tuple[list[Node], list[Tensor]]],
    rewriter: Rewriter,
) -> Graph:
    """The branch that is taken, if that is fixed. Otherwise both, and a choice of their results."""
    inputs = {name: tensor_of(name) for name in node.reads}
    condition, b = inputs[node.inputs[0]], Emitter(rewriter.target, node)
    bodies = [
        node.attributes[name].with_data_of(graph.values) for name in ("then_branch", "else_branch")
    ]
    if condition.is_constant:
        nodes, results = lower(bodies[not condition.value.item()], inputs)
    else:
        (nodes, taken), (other_nodes, others) = (lower(body, inputs) for body in bodies)
        nodes, results = nodes + other_nodes, []
        for x, y in zip(taken, others, strict=True):
            require(x.shape == y.shape, "the branches return different shapes")
            results.append(b.emit(Op.ElementWiseSelect, b.reshape(condition, ()), x, y))
    outputs = dict(zip(node.outputs, results, strict=True))
    return rewriter.legalize(Graph(inputs, outputs, nodes + b.nodes), only=set(b.nodes))
