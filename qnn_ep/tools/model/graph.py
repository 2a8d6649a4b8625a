"""The user's own ONNX graph, before ONNX Runtime rewrites it."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from qnn_ep.errors import InputError
from qnn_ep.ir.source.kinds import RANDOM, READS_ONLY_SHAPES
from qnn_ep.ir.source.slicing import backward_slice
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.model.files import follow_links

# Otherwise it prints that a model is invalid whenever an EPContext holds its binary.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


@dataclass(frozen=True, slots=True, eq=False)
class OnnxNode:
    index: int
    label: str  # As `SourceNode.label`.
    op: str
    reads: tuple[str, ...]  # With what its subgraphs read from outside.
    outputs: tuple[str, ...]
    definition: onnx_ir.Node

    @property
    def is_random(self) -> bool:
        return self.op in RANDOM

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: each.value for name, each in self.definition.attributes.items()}


def _indexed(index: int, node: onnx_ir.Node) -> OnnxNode:
    bodies = (a.value for a in node.attributes.values() if isinstance(a.value, onnx_ir.Graph))
    inside = (x for body in bodies for inner in body.all_nodes() for x in inner.inputs)
    reads = *node.inputs, *(x for x in inside if x and x.graph is node.graph)
    outputs = tuple(y.name for y in node.outputs if y.name)
    label = node.name or f"{node.op_type}:{next(iter(outputs), '')}"
    return OnnxNode(
        index, label, node.op_type, tuple(str(x.name) for x in reads if x), outputs, node
    )


class OnnxGraph:
    """A model with tables for looking things up. `folder` has its external data."""

    def __init__(self, model: onnx_ir.Model, folder: Path | None) -> None:
        self.model, self.folder = model, folder
        self.nodes = [_indexed(*pair) for pair in enumerate(model.graph)]
        self.outputs = [str(y.name) for y in model.graph.outputs]
        self.initializers = {
            name: x.const_value
            for name, x in model.graph.initializers.items()
            if x.const_value is not None
        }
        self.values = onnx_ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        self.by_label = {node.label: node for node in self.nodes}
        self.producers = {name: node for node in self.nodes for name in node.outputs}
        self.readers: defaultdict[str, list[OnnxNode]] = defaultdict(list)
        self.static = set(self.initializers)  # The tensors that no input's values affect.
        self.from_shapes: set[str] = set()  # Those of them that are worked out from a shape.
        for node in self.nodes:
            for name in node.reads:
                self.readers[name].append(node)
            measures = node.op in READS_ONLY_SHAPES
            if measures or (self.static.issuperset(node.reads) and not node.is_random):
                self.static.update(node.outputs)
                if measures or not self.from_shapes.isdisjoint(node.reads):
                    self.from_shapes.update(node.outputs)

    @classmethod
    def load(cls, source: Path | bytes) -> OnnxGraph:
        """Empty for a model in ONNX Runtime's own format. External data stays on the disk."""
        try:
            proto = onnx.load_model_from_string(
                source if isinstance(source, bytes) else source.read_bytes()
            )
        except DecodeError:
            proto = onnx.ModelProto()
        folder = None if isinstance(source, bytes) else follow_links(proto, source)
        _make_dense(proto.graph)
        try:
            model = onnx_ir.serde.deserialize_model(proto)
            model.graph.sort()  # A file need not list its nodes in order.
            model = model.clone()  # Fails, as every edit would, if a value has no source.
        except (RuntimeError, ValueError) as error:
            while isinstance(error.__cause__, RuntimeError | ValueError):
                error = error.__cause__
            name = "the model" if isinstance(source, bytes) else f"'{source}'"
            raise InputError(f"{name} is not a valid ONNX model: {error}") from None
        onnx_ir.external_data.set_base_dir(model.graph, folder or "")
        return cls(model, folder)

    def constant(self, name: str) -> Array | None:
        """The value of an initializer or of a Constant node."""
        tensor = self.initializers.get(name)
        if (node := self.producers.get(name)) and node.op == "Constant":
            tensor = onnx_ir.convenience.get_const_tensor(node.definition.outputs[0])
        return None if tensor is None else array_of(tensor)

    def upstream(self, tensor: str, stops: Container[str]) -> list[OnnxNode]:
        """The nodes that make `tensor` from the `stops` before it, in the graph's order."""
        found = backward_slice([self.producers[tensor]], self.producers, stops)
        return sorted(found, key=lambda node: node.index)

    def seed_random_nodes(self) -> bool:
        """Make every session draw the same numbers in its first run. False if nothing changed."""
        unseeded = [node for node in self.nodes if node.is_random and "seed" not in node.attributes]
        for node in unseeded:
            node.definition.attributes.add(onnx_ir.AttrFloat32("seed", node.index + 1.0))
        return bool(unseeded)


def array_of(tensor: onnx_ir.TensorProtocol) -> Array:
    if not isinstance(tensor, onnx_ir.ExternalTensor):
        return tensor.numpy()
    array = tensor.numpy().copy()
    tensor.release()  # Each mapped tensor holds a file open, and a model has thousands.
    return array


def _make_dense(graph: onnx.GraphProto) -> None:
    """`onnx_ir` has no sparse tensors. ONNX Runtime expands them too."""

    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        values, places = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        array = np.zeros(sparse.dims, values.dtype)
        array.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, array.shape)] = (
            values
        )
        return onnx.numpy_helper.from_array(array, sparse.values.name)

    graph.initializer.extend(map(dense, graph.sparse_initializer))
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("sparse_tensor"):
            attribute.CopyFrom(onnx.helper.make_attribute("value", dense(attribute.sparse_tensor)))
        elif attribute.HasField("g"):
            _make_dense(attribute.g)
