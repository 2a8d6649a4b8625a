"""Gives fixed shapes to the part of a model whose size depends on data, such as a vocoder.

That part is padded to a bound, as a session would pad it to a bucket. Nodes on the CPU pad its
inputs and cut its outputs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir

from qnn_ep.compiler.padding.layouts import Bucket
from qnn_ep.compiler.padding.observation import host_values, observe
from qnn_ep.compiler.padding.symbols import Symbols
from qnn_ep.compiler.padding.walk import Unpaddable, pad_graph
from qnn_ep.errors import BackendError, InputError, Unsupported
from qnn_ep.ir.source import DTYPES, PACKED, SourceGraph, SourceNode, Value, array_value, messages
from qnn_ep.ir.source.cpu import ORT_ERRORS, CpuGraph
from qnn_ep.ir.source.kinds import PRODUCTS
from qnn_ep.ir.source.slicing import computed_from, needed_for
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.run.buckets import require_no_leak
from qnn_ep.tools.measure.runners import Cpu
from qnn_ep.tools.model.editing import cut, exposing, forget_shapes, serialized
from qnn_ep.tools.model.files import EditedModel
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode, array_of

# The operators whose result's size depends on data, with the axis that has that size.
_SIZED_BY_DATA = {"NonMaxSuppression": 0, "NonZero": 1, "Range": 0}
_OBSERVED_SIZES = 23, 37, 53  # Primes, so that sizes look alike only if they are related.
MOST_BOUND = 4096  # The model is run at the bound, which every later run takes the time of.


def sizing_node(graph: OnnxGraph) -> OnnxNode | None:
    """The last node whose result's size depends on data, and that has a layer after it."""
    for node in reversed(graph.nodes):
        is_of_data = node.op in _SIZED_BY_DATA and not graph.static.issuperset(node.outputs)
        if is_of_data and any(
            each.op in PRODUCTS for each in computed_from(node.outputs, graph.nodes)
        ):
            return node
    return None


def bounded(graph: OnnxGraph, bound: int, feed: Mapping[str, Array]) -> EditedModel:
    """`bound` is for the size that `sizing_node` makes. `feed` has inputs that the model takes."""
    if not 2 < bound <= MOST_BOUND:
        raise InputError(f"the bound must be from 3 to {MOST_BOUND}, not {bound}")
    if not (root := sizing_node(graph)):
        ops = ", ".join(_SIZED_BY_DATA)
        raise InputError(f"the bound is of no use: no layer comes after a size from {ops}")
    tail = computed_from(root.outputs, graph.nodes)
    tail = _without_makers(tail, (n for n in tail if n.is_random or _has_subgraph(n)))
    reason = "each comes before a random node or a subgraph"
    while any(node.op in PRODUCTS for node in tail):
        try:
            return _replaced(graph, tail, _padded(graph, root, tail, bound, feed))
        except Unpaddable as error:  # It stays on the CPU at its true size.
            tail = _without_makers(tail, [graph.producers[error.node.outputs[0]]])
            reason = str(error)
        except Unsupported as error:
            raise BackendError(f"what follows '{root.label}' cannot be padded: {error}") from None
    raise BackendError(f"no layer after '{root.label}' can be padded: {reason}")


def _has_subgraph(node: OnnxNode) -> bool:
    return any(isinstance(value, onnx_ir.Graph) for value in node.attributes.values())


def _without_makers(nodes: Sequence[OnnxNode], leaving: Iterable[OnnxNode]) -> list[OnnxNode]:
    gone = set(needed_for([name for node in leaving for name in node.outputs], nodes))
    return [node for node in nodes if node not in gone]


def _padded(
    graph: OnnxGraph,
    root: OnnxNode,
    tail: Sequence[OnnxNode],
    bound: int,
    feed: Mapping[str, Array],
) -> SourceGraph:
    source = _source_graph(graph, tail)
    sizes = (*_OBSERVED_SIZES, bound, bound // 2 + 1)
    *seen, longest, middle = (
        {**source.values, **{name: array_value(name, x) for name, x in arrays.items()}}
        for arrays in _inputs_at(graph, root, source.inputs, sizes, feed)
    )
    host = host_values(source, ())
    observations = [observe(source, host, values) for values in seen]
    symbols = Symbols(source, host, observations)
    most = tuple(longest[name].tensor.shape[axis] for name, axis in symbols.axes)
    # An axis of one element broadcasts, and so needs another graph.
    padding = pad_graph(source, host, observations, symbols, Bucket((2,) * len(most), most))
    whole = padding.joined(source)
    try:
        results = CpuGraph(whole).run({**whole.values, **middle})
    except ORT_ERRORS as error:
        raise Unsupported(f"it does not serve half the bound: {error}") from None
    require_no_leak(source, middle, results)
    return whole


def _inputs_at(
    graph: OnnxGraph,
    root: OnnxNode,
    names: Sequence[str],
    sizes: Iterable[int],
    feed: Mapping[str, Array],
) -> list[dict[str, Array]]:
    """These tensors, had the root made each of the sizes. Its elements are cut off or repeated."""
    (made,), axis = root.outputs, _SIZED_BY_DATA[root.op]
    try:
        real = _run(graph, graph.nodes, [made], feed)[made]
        if not real.shape[axis]:
            raise InputError(f"'{root.label}' is empty on these inputs; give others")
        others = [node for node in graph.nodes if node is not root]
        resized = (real.take(np.minimum(np.arange(n), real.shape[axis] - 1), axis) for n in sizes)
        return [_run(graph, others, names, {**feed, made: each}) for each in resized]
    except ORT_ERRORS as error:
        raise InputError(
            f"the model does not run on the inputs, or '{root.label}' is not the only source of "
            f"its size: {error}"
        ) from None


def _run(
    graph: OnnxGraph, nodes: Sequence[OnnxNode], names: Sequence[str], feed: Mapping[str, Array]
) -> dict[str, Array]:
    known = dict(feed)
    if wanted := [name for name in names if name not in feed]:
        model, inputs = cut(graph, needed_for(wanted, nodes), wanted, feed)
        for output in model.graph.outputs:
            output.shape = None  # It was declared for the size that the model itself makes.
        known |= Cpu(serialized(model, graph)).infer(inputs)
    return {name: known[name] for name in names}


def _source_graph(graph: OnnxGraph, tail: Collection[OnnxNode]) -> SourceGraph:
    """The tail as the compiler's records, with the nodes that prepare its weights."""
    of_weights = graph.static - graph.from_shapes
    weights = (name for node in tail for name in node.reads if name in of_weights)
    nodes = [*needed_for(weights, graph.nodes), *tail]
    made = [name for node in nodes for name in node.outputs]
    read = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
    inputs = tuple(name for name in read if name not in graph.initializers)
    session = Cpu(exposing(graph, [*inputs, *made])).session
    typed = {each.name: each.type for each in session.get_outputs()}
    values = {name: _declared(name, typed[name]) for name in (*inputs, *made)}
    values |= {name: _constant(graph, name) for name in read if name in graph.initializers}
    outputs = tuple(name for node in tail for name in node.outputs if name in graph.outputs)
    opsets = dict(graph.model.opset_imports)
    return SourceGraph([_source_node(node) for node in nodes], values, inputs, outputs, opsets)


def _declared(name: str, type_name: str) -> Value:
    word = type_name.removeprefix("tensor(").removesuffix(")").upper()
    code = onnx.TensorProto.DataType.Value(word) if type_name.startswith("tensor(") else 0
    return Value(name, code, DTYPES.get(code), None)


def _constant(graph: OnnxGraph, name: str) -> Value:
    array, code = np.asarray(graph.constant(name)), int(graph.initializers[name].dtype)
    array = array.astype(PACKED[code][1]) if code in PACKED else array
    return replace(array_value(name, array), element_type=code, is_constant=True)


def _source_node(node: OnnxNode) -> SourceNode:
    def plain(value: Any) -> Any:
        if isinstance(value, onnx_ir.TensorProtocol):
            return array_of(value)
        return tuple(map(plain, value)) if isinstance(value, list | tuple) else value

    whole, attributes = node.definition, {name: plain(x) for name, x in node.attributes.items()}
    inputs = tuple(str(x.name) if x else "" for x in whole.inputs)
    outputs = tuple(y.name or "" for y in whole.outputs)
    return SourceNode(node.op, inputs, outputs, attributes, whole.domain, name=node.label)


def _replaced(graph: OnnxGraph, tail: Collection[OnnxNode], new: SourceGraph) -> EditedModel:
    model = graph.model.clone()
    forget_shapes(model)
    in_order = list(model.graph)
    model.graph.remove([in_order[node.index] for node in tail])
    reads = dict.fromkeys(name for node in new.nodes for name in node.reads)
    constants = (new.values[x] for x in reads if x in new.values and x not in graph.initializers)
    made = {name for node in new.nodes for name in node.outputs}
    part = onnx.GraphProto(
        input=[{"name": x} for x in reads if x in graph.values and x not in made],
        node=[{"name": node.name, **messages.node_message(node)} for node in new.nodes],
        initializer=[messages.initializer(value) for value in constants if value.is_constant],
    )
    # Nodes are joined by the names of their values when the model is serialized.
    added = onnx_ir.serde.deserialize_graph(part)
    added.remove(nodes := list(added))
    model.graph.extend(nodes)
    for name in list(added.initializers):
        model.graph.register_initializer(added.initializers.pop(name))
    return serialized(model, graph)
