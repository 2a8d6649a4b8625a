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
from onnx import helper, numpy_helper

from qnn_ep.compiler.padding.layouts import Bucket
from qnn_ep.compiler.padding.observation import host_values, observe
from qnn_ep.compiler.padding.standalone import standalone
from qnn_ep.compiler.padding.symbols import Symbols
from qnn_ep.compiler.padding.walk import Unpaddable, pad_graph
from qnn_ep.errors import BackendError, InputError, Unsupported
from qnn_ep.ir.source import DTYPES, PACKED, SourceGraph, SourceNode, Value, array_value, messages
from qnn_ep.ir.source.cpu import ORT_ERRORS, CpuGraph
from qnn_ep.ir.source.kinds import PRODUCTS
from qnn_ep.ir.source.slicing import needed_for
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.run.buckets import require_no_leak
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode

# The operators that make a size of data, with the axis that has it.
_SIZED_BY_DATA = {"NonMaxSuppression": 0, "NonZero": 1, "Range": 0}
_OBSERVED_SIZES = 23, 37, 53  # Primes, so that sizes look alike only if they are related.
MOST_BOUND = 4096  # The host's part is worked out for every size up to the bound.


def sizing_node(graph: OnnxGraph) -> OnnxNode | None:
    """The last node that makes a size of data, and has a layer of the model after it."""
    for node in reversed(graph.nodes):
        is_of_data = node.op in _SIZED_BY_DATA and not graph.static.issuperset(node.outputs)
        if is_of_data and any(each.op in PRODUCTS for each in _after(graph, node)):
            return node
    return None


def bounded(graph: OnnxGraph, bound: int, feed: Mapping[str, Array]) -> onnx.ModelProto:
    """`bound` is for the size that `sizing_node` makes. `feed` has inputs that the model takes."""
    if not 2 < bound <= MOST_BOUND:
        raise InputError(f"the bound must be from 3 to {MOST_BOUND}, not {bound}")
    if not (root := sizing_node(graph)):
        ops = ", ".join(_SIZED_BY_DATA)
        raise InputError(f"the bound is of no use: no layer comes after a size from {ops}")
    tail = _after(graph, root)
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
    return any(each.type == onnx.AttributeProto.GRAPH for each in node.proto.attribute)


def _after(graph: OnnxGraph, root: OnnxNode) -> list[OnnxNode]:
    reached, found = set(root.outputs), []
    for node in graph.nodes:
        if not reached.isdisjoint(node.reads):
            reached.update(node.outputs)
            found.append(node)
    return found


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
    padded, padding = pad_graph(source, host, observations, symbols, Bucket((2,) * len(most), most))
    whole = standalone(source, padded, padding)
    require_no_leak(source, middle, CpuGraph(whole).run({**whole.values, **middle}))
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
    wanted = [name for name in names if name not in feed]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
        for name, x in feed.items()
    ]
    results = (
        _session(graph, needed_for(wanted, nodes), inputs, wanted).run(None, feed) if wanted else []
    )
    return {name: feed[name] for name in names if name in feed} | dict(
        zip(wanted, results, strict=True)
    )


def _session(
    graph: OnnxGraph, nodes: Iterable[OnnxNode], inputs: Iterable[Any], outputs: Iterable[str]
) -> Any:
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    protos, declared = (
        [n.proto for n in nodes],
        list(map(helper.make_empty_tensor_value_info, outputs)),
    )
    weights = graph.model.graph.initializer
    model.graph.CopyFrom(helper.make_graph(protos, "part", list(inputs), declared, weights))
    return graph.on_cpu(model.SerializeToString())


def _source_graph(graph: OnnxGraph, tail: Collection[OnnxNode]) -> SourceGraph:
    """With the nodes that prepare its weights."""
    of_weights = graph.static - graph.from_shapes
    weights = (name for node in tail for name in node.reads if name in of_weights)
    nodes = [*needed_for(weights, graph.nodes), *tail]
    made = [name for node in nodes for name in node.outputs]
    read = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
    inputs = tuple(name for name in read if name not in graph.initializers)
    typed = _session(graph, graph.nodes, graph.model.graph.input, [*inputs, *made]).get_outputs()
    values = {each.name: _declared(each.name, each.type) for each in typed}
    values |= {name: _constant(graph, name) for name in read if name in graph.initializers}
    outputs = tuple(name for node in tail for name in node.outputs if name in graph.outputs)
    opsets = {each.domain: each.version for each in graph.model.opset_import}
    return SourceGraph([_source_node(node) for node in nodes], values, inputs, outputs, opsets)


def _declared(name: str, type_name: str) -> Value:
    word = type_name.removeprefix("tensor(").removesuffix(")").upper()
    code = onnx.TensorProto.DataType.Value(word) if type_name.startswith("tensor(") else 0
    return Value(name, code, DTYPES.get(code), None)


def _constant(graph: OnnxGraph, name: str) -> Value:
    array, code = np.asarray(graph.constant(name)), graph.initializers[name].data_type
    array = array.astype(PACKED[code][1]) if code in PACKED else array
    return replace(array_value(name, array), element_type=code, is_constant=True)


def _source_node(node: OnnxNode) -> SourceNode:
    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        if isinstance(value, list):
            return tuple(map(plain, value))
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value

    proto = node.proto
    attributes = {each.name: plain(helper.get_attribute_value(each)) for each in proto.attribute}
    inputs, outputs = tuple(proto.input), tuple(proto.output)
    return SourceNode(node.op, inputs, outputs, attributes, proto.domain, name=node.label)


def _replaced(graph: OnnxGraph, tail: Collection[OnnxNode], new: SourceGraph) -> onnx.ModelProto:
    model, gone = onnx.ModelProto(), set(tail)
    model.CopyFrom(graph.model)
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(node.proto for node in graph.nodes if node not in gone)
    for node in new.nodes:
        model.graph.node.add(name=node.name, **messages.node_message(node))
    for name in dict.fromkeys(name for node in new.nodes for name in node.reads):
        value = new.values.get(name)
        if value and value.is_constant and name not in graph.initializers:
            model.graph.initializer.add(**messages.initializer(value))
    return model
