"""The user's own ONNX graph, before ONNX Runtime rewrites it, and models derived from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.ir.tensor import Array

WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_RANDOM = (
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
)  # fmt: skip
_OURS = "qnn_ep.tools/"  # Starts the names that are added to a model.


@dataclass(frozen=True, slots=True, eq=False)
class OnnxNode:
    index: int
    label: str  # As `SourceNode.label`.
    op: str
    reads: tuple[str, ...]  # With what its subgraphs read from outside.
    outputs: tuple[str, ...]
    proto: onnx.NodeProto

    @property
    def is_random(self) -> bool:
        return self.op in _RANDOM


def _reads(node: onnx.NodeProto) -> list[str]:
    names = [name for name in node.input if name]
    for body in (a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH):
        own = {x.name for x in body.input} | {x.name for x in body.initializer}
        own.update(name for inner in body.node for name in inner.output)
        wanted = [
            *(n for inner in body.node for n in _reads(inner)),
            *(y.name for y in body.output),
        ]
        names += [name for name in wanted if name not in own]
    return names


def _index(index: int, node: onnx.NodeProto) -> OnnxNode:
    outputs = tuple(filter(None, node.output))
    label = node.name or f"{node.op_type}:{next(iter(outputs), '')}"
    return OnnxNode(index, label, node.op_type, tuple(_reads(node)), outputs, node)


def _declare(name: str, like: Array, *, with_shape: bool = True) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(like.dtype)
    return helper.make_tensor_value_info(name, kind, like.shape if with_shape else None)


def switch_names(tensor: str) -> tuple[str, str]:
    """The inputs that `with_switches` adds for a tensor: whether to replace it, and with what."""
    return f"{_OURS}if/{tensor}", f"{_OURS}then/{tensor}"


class OnnxGraph:
    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        self.model, self.folder = model, str(folder or "")
        self.nodes = [_index(*pair) for pair in enumerate(model.graph.node)]
        self.outputs = [y.name for y in model.graph.output]
        self.initializers = {x.name: x for x in model.graph.initializer}
        self.by_label = {node.label: node for node in self.nodes}
        self.producers = {name: node for node in self.nodes for name in node.outputs}
        self.readers: defaultdict[str, list[OnnxNode]] = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                self.readers[name].append(node)

    @cached_property
    def _known_early(self) -> tuple[set[str], set[str]]:
        sparse = (x.values.name for x in self.model.graph.sparse_initializer)
        known, sized = {*self.initializers, *sparse}, set[str]()
        pending = self.nodes[::-1]  # A stack, because a file need not list its nodes in order.
        while pending:
            node = pending.pop()
            measures = node.op in ("Shape", "Size")
            if node.is_random or known.issuperset(node.outputs):
                continue
            if measures or known.issuperset(node.reads):
                known.update(node.outputs)
                if measures or not sized.isdisjoint(node.reads):
                    sized.update(node.outputs)
                pending += [reader for name in node.outputs for reader in self.readers[name]]
        return known, sized

    @property
    def static(self) -> set[str]:
        """The tensors that no input's values affect."""
        return self._known_early[0]

    @property
    def from_shapes(self) -> set[str]:
        """The static tensors that are worked out from a shape."""
        return self._known_early[1]

    def constant(self, name: str) -> Array | None:
        """The value of an initializer or of a Constant node."""
        value: object = self.initializers.get(name)
        if (node := self.producers.get(name)) and node.op == "Constant":
            value = helper.get_attribute_value(node.proto.attribute[0])
        if isinstance(value, onnx.TensorProto):
            if value.data_location == onnx.TensorProto.EXTERNAL:
                value = _copy(value)  # Reading it would store the data in our model.
            return numpy_helper.to_array(value, self.folder)
        return np.asarray(value) if isinstance(value, float | int | list) else None

    def on_cpu(self, derived: bytes) -> ort.InferenceSession:
        """A session on a model that has this one's weights."""
        return cpu_session(derived, {WEIGHTS_FOLDER: self.folder} if self.folder else {})

    def upstream(self, tensor: str, stops: Container[str]) -> list[OnnxNode]:
        """The nodes that make `tensor` from the `stops` before it, each after those it reads."""
        found: dict[OnnxNode, None] = {}
        path = [self.producers[tensor]]
        while path:
            sources = (self.producers.get(name) for name in path[-1].reads if name not in stops)
            if source := next((node for node in sources if node and node not in found), None):
                path.append(source)
            else:
                found[path.pop()] = None
        return list(found)

    def seed_random_nodes(self) -> bool:
        """Make every session draw the same numbers in its first run. False if nothing changed."""
        unseeded = [
            node
            for node in self.nodes
            if node.is_random and all(a.name != "seed" for a in node.proto.attribute)
        ]
        for node in unseeded:
            node.proto.attribute.append(helper.make_attribute("seed", float(node.index + 1)))
        return bool(unseeded)

    def exposing(self, tensors: Iterable[str], extra: Sequence[onnx.NodeProto] = ()) -> bytes:
        """The model with more outputs."""
        graph = self.model.graph
        declared = {x.name: x for x in graph.value_info}
        graph.node.extend(extra)
        graph.output.extend(
            declared.get(name) or helper.make_empty_tensor_value_info(name)
            for name in dict.fromkeys(tensors)
            if name not in self.outputs
        )
        try:  # Cheaper than a copy of the weights.
            return bytes(self.model.SerializeToString())
        finally:
            del graph.node[len(self.nodes) :], graph.output[len(self.outputs) :]

    def measuring(self, tensors: Sequence[str]) -> tuple[bytes, list[str]]:
        """The model with an output for the shape of each tensor, and the outputs' names."""
        names = [f"{_OURS}shape/{tensor}" for tensor in tensors]
        nodes = [helper.make_node("Shape", [x], [y]) for x, y in zip(tensors, names, strict=True)]
        return self.exposing(names, nodes), names

    def with_switches(self, likes: Mapping[str, Array]) -> bytes:
        """The model with inputs, named by `switch_names`, that can replace these tensors."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        graph = model.graph
        del graph.value_info[:]
        for tensor, like in likes.items():
            flag, replacement = switch_names(tensor)
            computed = f"{_OURS}else/{tensor}"
            outputs = graph.node[self.producers[tensor].index].output
            outputs[list(outputs).index(tensor)] = computed
            graph.input.append(_declare(flag, np.array(False)))
            graph.input.append(_declare(replacement, like, with_shape=False))
            # Unlike Where, If takes every element type in every opset.
            then, otherwise = _branch(replacement, like), _branch(computed, like)
            graph.node.append(
                helper.make_node("If", [flag], [tensor], then_branch=then, else_branch=otherwise)
            )
        return bytes(model.SerializeToString())

    def cut(
        self, nodes: Sequence[OnnxNode], outputs: Iterable[str], values: Mapping[str, Array]
    ) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """A model of these nodes alone, and its inputs. `values` has what crosses its edge."""
        made = {name for node in nodes for name in node.outputs}
        reads = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
        feed = {name: values[name] for name in reads if name not in self.static}
        model = onnx.ModelProto(ir_version=max(self.model.ir_version, 4))
        model.opset_import.extend(self.model.opset_import)
        model.functions.extend(self.model.functions)
        graph, whole = model.graph, self.model.graph
        graph.name = "layer"
        graph.node.extend(node.proto for node in nodes)
        graph.input.extend(_declare(name, array) for name, array in feed.items())
        graph.output.extend(_declare(name, values[name]) for name in outputs)
        graph.sparse_initializer.extend(
            x for x in whole.sparse_initializer if x.values.name in reads
        )
        for name in reads:
            if name in self.from_shapes:
                graph.initializer.append(numpy_helper.from_array(values[name], name))
            elif name in self.initializers:
                graph.initializer.append(self.initializers[name])
        if self.model.ir_version >= 4:  # From then on, a weight listed as an input is not constant.
            graph.input.extend(
                x for x in whole.input if x.name in reads and x.name in self.initializers
            )
        return model, feed


def _copy(tensor: onnx.TensorProto) -> onnx.TensorProto:
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    return copy


def _branch(source: str, like: Array) -> onnx.GraphProto:
    result = _declare(f"{source}/chosen", like, with_shape=False)
    node = helper.make_node("Identity", [source], [result.name])
    return helper.make_graph([node], "branch", [], [result])
