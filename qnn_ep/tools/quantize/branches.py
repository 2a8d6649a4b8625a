"""Takes the layers out of an If, where the quantizer can see them, and puts them back afterwards.

Meanwhile the branch only hands on their results, and the model runs only on inputs that take it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
import onnx_ir

from qnn_ep.ir.source.kinds import PRODUCTS
from qnn_ep.tools.model.editing import OURS, as_proto, lift_branch
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode
from qnn_ep.tools.model.samples import Samples
from qnn_ep.tools.quantize.prepare import runs, tidied


class Hoisted(NamedTuple):
    graph: OnnxGraph
    samples: Samples  # Those that take every one of the branches.
    branches: Mapping[str, str]  # By the name of the If.


def hoisted(graph: OnnxGraph, samples: Samples) -> Hoisted:
    """Of each If that holds layers, the branch that most samples take."""
    branches: dict[str, str] = {}
    while node := next((x for x in ifs_with_layers(graph) if x.label not in branches), None):
        condition = node.reads[0]
        taken = [bool(values[condition].item()) for values in runs(graph, [condition], samples)]
        usual = 2 * sum(taken) >= len(taken)
        samples = samples.picked(number for number, x in enumerate(taken) if x == usual)
        branches[node.label] = "then_branch" if usual else "else_branch"
        _hoist(node.definition, node.attributes[branches[node.label]], f"{node.label}/")
        graph = tidied(graph)
    return Hoisted(graph, samples, branches)


def ifs_with_layers(graph: OnnxGraph) -> list[OnnxNode]:
    return [node for node in with_inner_layers(graph) if node.op == "If"]


def with_inner_layers(graph: OnnxGraph) -> list[OnnxNode]:
    def has_layers(body: object) -> bool:
        nodes = body.all_nodes() if isinstance(body, onnx_ir.Graph) else ()
        return any(node.op_type in PRODUCTS for node in nodes)

    return [node for node in graph.nodes if any(map(has_layers, node.attributes.values()))]


def _hoist(choice: onnx_ir.Node, branch: onnx_ir.Graph, prefix: str) -> None:
    outer, nodes = choice.graph, []
    assert outer
    for number, result in enumerate(lift_branch(choice, branch, prefix)):
        # ONNX Runtime's quantizer gives a subgraph the unrounded tensor, so a node stands between.
        names = (f"{OURS}{prefix}{role} {number}" for role in ("result", "handed on"))
        between, handed = (onnx_ir.Value(name=name, type=result.type) for name in names)
        nodes.append(onnx_ir.node("Identity", [result], outputs=[between], name=between.name))
        branch.append(onnx_ir.node("Identity", [between], outputs=[handed], name=handed.name))
        branch.outputs.append(handed)
    outer.insert_before(choice, nodes)


def without_choices(found: Hoisted) -> OnnxGraph:
    """With each of those Ifs replaced by its branch, to see how the outputs are made."""
    model = found.graph.model.clone()
    for choice, branch in _choices(model, found.branches):
        for y, handing in zip(choice.outputs, branch, strict=True):
            name, y.name = y.name, f"{OURS}chosen/{y.name}"
            passed = onnx_ir.Value(name=name)
            model.graph.insert_after(
                choice, onnx_ir.node("Identity", handing.inputs, outputs=[passed])
            )
            y.replace_all_uses_with(passed, replace_graph_outputs=True)
    return OnnxGraph(model, found.graph.folder)


def sunk(quantized: onnx.ModelProto, branches: Mapping[str, str]) -> onnx.ModelProto:
    """Whatever only one of those branches needs moves into it."""
    model = onnx_ir.serde.deserialize_model(quantized)
    model.graph.sort()
    for _, branch in _choices(model, branches):
        inside, moved = set(branch.all_nodes()), list[onnx_ir.Node]()
        for node in reversed(model.graph):
            readers = {use.node for y in node.outputs for use in y.uses()}
            if readers and readers <= inside and not any(y.is_graph_output() for y in node.outputs):
                bodies = (x.value for x in node.attributes.values())
                graphs = (body for body in bodies if isinstance(body, onnx_ir.Graph))
                inside.update([node], *(body.all_nodes() for body in graphs))
                moved.insert(0, node)
        model.graph.remove(moved)
        branch.insert_before(branch[0], moved)
    return as_proto(model)


def _choices(
    model: onnx_ir.Model, branches: Mapping[str, str]
) -> Sequence[tuple[onnx_ir.Node, onnx_ir.Graph]]:
    nodes = (node for node in model.graph if node.name in branches)
    return [(node, node.attributes[branches[str(node.name)]].as_graph()) for node in nodes]
