"""Nodes and graphs of QNN ops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from qnn_ep.qnn.ops import OpDef
from qnn_ep.qnn.tensor import Tensor
from qnn_ep.records import plain_record


@plain_record
class Node:
    op: OpDef
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    params: Mapping[str, Any]  # Numbers, or nested tuples of them.
    origin: tuple[str, ...] = ()  # The labels of the ONNX nodes that it came from.

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def __repr__(self) -> str:
        return f"{self.op.name}({self.inputs}, {dict(self.params)}) -> {self.outputs}"


@plain_record
class Graph:
    """Inputs and outputs go by their ONNX names. Each node comes after those that it reads."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    nodes: Sequence[Node]

    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    def readers(self) -> defaultdict[Tensor, list[Node]]:
        """Being an output of the graph does not count as being read."""
        readers = defaultdict(list)
        for node in self.nodes:
            for tensor in node.inputs:
                readers[tensor].append(node)
        return readers
