"""Nodes and graphs of QNN ops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from qnn_ep.ir.ops import Op, OpDef
from qnn_ep.ir.tensor import Tensor


@dataclass(eq=False)
class Node:
    op: OpDef
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    params: Mapping[str, Any]  # Numbers, or nested tuples of them.
    origin: tuple[str, ...] = ()  # The labels of the ONNX nodes that it came from.

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def with_inputs(self, inputs: Iterable[Tensor]) -> Node:
        """The node itself, if these are its inputs already."""
        new = tuple(inputs)
        if new == self.inputs:
            return self
        return Node(self.op, new, self.outputs, self.params, self.origin)

    def substituted(self, replacements: Mapping[Tensor, Tensor]) -> Node:
        return self.with_inputs([replacements.get(x, x) for x in self.inputs])

    def __repr__(self) -> str:
        return f"{self.op.name}({self.inputs}, {dict(self.params)}) -> {self.outputs}"


class Firing(NamedTuple):
    """One change that a rule made."""

    rule: str
    node: str  # The label of the ONNX node. Empty for a pass over the whole graph.


@dataclass(eq=False)
class Graph:
    """Inputs and outputs go by their ONNX names. Each node comes after those that it reads."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    nodes: Sequence[Node]
    trace: tuple[Firing, ...] = ()  # The rules that made it what it is.
    optimization_mode: int = 0  # For the backend's compiler, unless the user has chosen one.

    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    def readers(self) -> defaultdict[Tensor, list[Node]]:
        """Being an output of the graph does not count as being read."""
        readers = defaultdict(list)
        for node in self.nodes:
            for tensor in node.inputs:
                readers[tensor].append(node)
        return readers

    def leading_to(
        self, is_goal: Callable[[Node], bool], passes_on: Callable[[Node], bool]
    ) -> set[Tensor]:
        """The tensors that reach a goal, directly or by way of nodes that pass them on."""
        found: set[Tensor] = set()
        for node in reversed(self.nodes):
            if is_goal(node) or (passes_on(node) and not found.isdisjoint(node.outputs)):
                found.update(node.inputs)
        return found

    def with_own_data(self) -> Graph:
        """With a copy of each constant, as the backend stores it."""
        constants = dict.fromkeys(x for node in self.nodes for x in node.inputs if x.is_constant)
        copies = {
            x: replace(x, data=x.value.astype(x.dtype), quantized=None, blocks=None)
            for x in constants
        }
        return replace(self, nodes=[node.substituted(copies) for node in self.nodes])

    def rebuilt(self, nodes: Sequence[Node], replacements: Mapping[Tensor, Tensor]) -> Graph:
        """With its outputs replaced, and those of `nodes` that the outputs need."""
        outputs = {name: replacements.get(y, y) for name, y in self.outputs.items()}
        needed, live = set(outputs.values()), []
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                live.append(node)
        return replace(self, outputs=outputs, nodes=live[::-1])


def is_move(node: Node) -> bool:
    """Whether it is a Reshape or Transpose that keeps the type and encoding of its elements."""
    if node.op is not Op.Reshape and node.op is not Op.Transpose:
        return False
    x, y = node.inputs[0], node.output
    return x.encoding == y.encoding and x.stored_dtype == y.stored_dtype


def is_unquantized(node: Node) -> bool:
    return not any(x.encoding for x in (*node.inputs, *node.outputs))


def on_floats(node: Node) -> bool:
    return node.output.is_float and is_unquantized(node)


def on_integers(node: Node) -> bool:
    return node.inputs[0].is_integer
