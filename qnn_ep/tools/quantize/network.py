"""A model as the search sees it: layers that each have a precision, and the tensors between."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import onnx_ir

from qnn_ep.ir.source.kinds import MOVES, PRODUCTS
from qnn_ep.ir.tensor import FLOAT32, Array
from qnn_ep.tools.model.editing import OURS
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode

NORMS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization")
# ONNX Runtime's quantizer gives the results of these the encoding of their first input.
_SHARING = frozenset({
    "AveragePool", "Flatten", "Gather", "GatherElements", "MaxPool", "Pad", "Reshape", "Resize",
    "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze",
})  # fmt: skip
# These become part of the layer before them, whose range then does the clamping.
_CLAMPS = ("Clip", "Relu")
# What HTP has quantized kernels for. Every other operator stays in float.
_QUANTIZABLE = frozenset({
    *PRODUCTS, *NORMS, *_SHARING, *_CLAMPS, "Abs", "Add", "Concat", "DepthToSpace", "Div", "Elu",
    "Erf", "Exp", "Expand", "Gelu", "GlobalAveragePool", "GlobalMaxPool", "HardSigmoid",
    "HardSwish", "Identity", "LeakyRelu", "Log", "Max", "Min", "Mish", "Mul", "Neg", "PRelu", "Pow",
    "Reciprocal", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Sigmoid", "Softmax",
    "Softplus", "SpaceToDepth", "Sqrt", "Sub", "Tanh", "Tile", "Where",
})  # fmt: skip


class Weights(NamedTuple):
    """The constant second operand of a product."""

    name: str
    size: int
    axis: int | None  # Of the output channels. None if one scale serves all.
    input_axis: int | None  # Of the product's input, if the weights are one matrix or kernel on it.
    groups: int
    bias: str | None


@dataclass(eq=False)
class Layer:
    node: OnnxNode
    elements: int  # Of its results.
    multiplications: int
    weights: Weights | None
    constants: list[str]  # Its other float constants, which have the width of its activations.
    followers: list[OnnxNode] = field(default_factory=list)  # Nodes that are part of it.


@dataclass(eq=False)
class Activation:
    """Tensors that share an encoding. The first is rounded, and `moves` make the others from it."""

    names: list[str]
    elements: int
    source: Layer | None
    readers: list[tuple[Layer, str]] = field(default_factory=list)
    moves: list[OnnxNode] = field(default_factory=list)

    @property
    def layers(self) -> list[Layer]:
        touching = (self.source, *(layer for layer, _ in self.readers))
        return list(dict.fromkeys(filter(None, touching)))


def assembled(graph: OnnxGraph, outputs: Iterable[str]) -> set[str]:
    """The results of the Concat nodes that put these outputs together.

    In float, those let each part keep an encoding of its own, as scores need beside boxes.
    """
    found, pending = set[str](), list(outputs)
    for node in filter(None, map(graph.producers.get, pending)):
        if node.op == "Concat" and node.outputs[0] not in found:
            found.add(node.outputs[0])
            pending += node.reads
        elif node.op in MOVES:
            pending.append(node.reads[0])
    return found


class Network:
    """`values` has every tensor of one run, for types and sizes.

    The nodes that make the tensors in `apart` stay in float.
    """

    def __init__(
        self, graph: OnnxGraph, values: Mapping[str, Array], apart: Collection[str] = ()
    ) -> None:
        self._graph, self._values = graph, values
        self.layers: list[Layer] = []
        self._of: dict[str, Activation] = {}
        for node in graph.nodes:
            is_of_data = not graph.static.issuperset(node.outputs)
            is_free = is_of_data and node.outputs[0] not in apart and OURS not in node.label
            if node.op in _QUANTIZABLE and is_free and self._is_float(node.outputs[0]):
                self._add(node)
        self.activations = [each for each in dict.fromkeys(self._of.values()) if each.layers]
        del self._values

    def _is_float(self, name: str) -> bool:
        return name in self._values and self._values[name].dtype == FLOAT32

    def _activation(self, name: str, source: Layer | None = None) -> Activation:
        if name not in self._of:
            self._of[name] = Activation([name], self._values[name].size, source)
        return self._of[name]

    def _add(self, node: OnnxNode) -> None:
        first, outputs = node.reads[0], list(filter(self._is_float, node.outputs))
        if node.op in _SHARING and self._is_float(first):
            shared = self._activation(first)
            shared.names += outputs
            shared.moves.append(node)
            self._of |= dict.fromkeys(outputs, shared)
        elif node.op in _CLAMPS and (layer := self._sole_source(first)):
            layer.followers.append(node)
            del self._of[first]
            self._activation(outputs[0], layer)
        else:
            self.layers.append(layer := self._layer(node))
            for name in filter(self._is_float, dict.fromkeys(node.reads)):
                self._activation(name).readers.append((layer, name))
            for name in outputs:
                self._activation(name, layer)

    def _sole_source(self, name: str) -> Layer | None:
        made = self._of.get(name)
        is_private = len(self._graph.readers[name]) == 1 and name not in self._graph.outputs
        return made.source if made and made.names == [name] and is_private else None

    def _layer(self, node: OnnxNode) -> Layer:
        graph, result = self._graph, self._values[node.outputs[0]]
        weights = self._weights(node)
        operands = node.reads[: 2 if node.op in (*PRODUCTS, *NORMS) else None]
        operands = operands[:1] if node.op in (*_SHARING, *_CLAMPS) else operands
        constants = [
            name
            for name in operands
            if name in graph.initializers
            and graph.initializers[name].dtype == onnx_ir.DataType.FLOAT
            if not weights or name != weights.name
        ]
        terms = 0
        if weights and weights.axis is not None:
            terms = weights.size // graph.initializers[weights.name].shape.numpy()[weights.axis]
        elif node.op == "MatMul" and node.reads[0] in self._values:
            terms = self._values[node.reads[0]].shape[-1]
        return Layer(node, result.size, result.size * terms, weights, constants)

    def _weights(self, node: OnnxNode) -> Weights | None:
        graph, given = self._graph, node.attributes
        if node.op not in PRODUCTS or node.reads[1] not in graph.initializers:
            return None
        shape, groups = graph.initializers[node.reads[1]].shape.numpy(), given.get("group", 1)
        axis, input_axis = {
            "Conv": (0, 1),
            "ConvTranspose": (1 if groups == 1 else None, None),
            "Gemm": (0 if given.get("transB") else 1, None if given.get("transA") else -1),
            "MatMul": (1, -1) if len(shape) == 2 else (None, None),
        }[node.op]
        bias = self._bias(node, shape[axis or 0])
        is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1
        return Weights(
            node.reads[1], prod(shape), axis, input_axis, groups, bias if is_plain else None
        )

    def _bias(self, node: OnnxNode, channels: int) -> str | None:
        graph, names = self._graph, node.reads[2:]
        readers = graph.readers[result := node.outputs[0]]
        is_added_to = [each.op for each in readers] == ["Add"] and result not in graph.outputs
        if node.op == "MatMul" and is_added_to:
            names = readers[0].reads
        constants = filter(graph.initializers.__contains__, names)
        return next((x for x in constants if graph.initializers[x].shape == [channels]), None)
