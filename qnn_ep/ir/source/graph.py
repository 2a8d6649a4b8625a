"""The incoming ONNX graph, as plain records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from qnn_ep.ir.tensor import Array, DType

# By ONNX's numbers for element types.
DTYPES: dict[int, DType] = {
    code: np.dtype(name)
    for code, name in {
        1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8",
        9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8",
    }.items()
}  # fmt: skip
ELEMENT_TYPES = {dtype: code for code, dtype in DTYPES.items()}
# Constants of these types are unpacked to one byte an element: (bits, type).
PACKED = {
    21: (4, np.dtype("u1")), 22: (4, np.dtype("i1")),
    25: (2, np.dtype("u1")), 26: (2, np.dtype("i1")),
}  # fmt: skip
FUSED = "qnn_ep"  # The domain of the nodes that fusions make up. No model contains them.
_SHORT_CONSTANT = 16
NEWEST = 10_000  # The version of a node that a pass made up.


@dataclass(eq=False)
class Value:
    name: str
    element_type: int  # 0 for what is not a tensor.
    dtype: DType | None  # None for a type that QNN has no counterpart of.
    shape: tuple[int | str, ...] | None  # A string is a symbol, and may be empty.
    is_constant: bool = False
    # Usually a view of ONNX Runtime's memory, valid only during the callback that it came in.
    data: Array | Callable[[], Array] | None = None

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        if self.shape is None or any(isinstance(size, str) for size in self.shape):
            return None
        return self.shape  # type: ignore[return-value]

    @property
    def array(self) -> Array | None:
        return self.data() if callable(self.data) else self.data

    @property
    def tensor(self) -> Array:
        """The elements of a value that is known to have them."""
        array = self.array
        assert array is not None, self.name
        return array


def array_value(name: str, array: Array) -> Value:
    return Value(name, ELEMENT_TYPES.get(array.dtype, 0), array.dtype, array.shape, data=array)


@dataclass(eq=False)
class SourceNode:
    op: str
    inputs: tuple[str, ...]  # An absent optional one is "".
    outputs: tuple[str, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    domain: str = ""
    version: int = NEWEST
    name: str = ""
    implicit_inputs: tuple[str, ...] = ()  # What its subgraphs read from outside.
    provider: str = ""  # Set once a provider has taken it.

    @property
    def label(self) -> str:
        """The node's name, or for a nameless one its op and first output."""
        return self.name or f"{self.op}:{next(filter(None, self.outputs), '')}"

    def other_input(self, name: str) -> str:
        """Of a node with two inputs."""
        first, second = self.inputs
        return second if first == name else first

    @property
    def reads(self) -> list[str]:
        return [name for name in (*self.inputs, *self.implicit_inputs) if name]

    def bodies(self) -> list[SourceGraph]:
        """Its subgraphs, at any depth."""
        own = [body for body in self.attributes.values() if isinstance(body, SourceGraph)]
        return own + [inner for body in own for node in body.nodes for inner in node.bodies()]


@dataclass(eq=False)
class SourceGraph:
    nodes: Sequence[SourceNode]  # Each comes after those that it reads.
    values: Mapping[str, Value]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    opsets: Mapping[str, int]
    name: str = ""
    is_subgraph: bool = False
    model_path: Path | None = None
    replaced: frozenset[str] = frozenset()  # Constants that will have other values in a run.
    cut_from: SourceGraph | None = None  # For a partition by itself.

    @cached_property
    def whole(self) -> SourceGraph:
        """With the nodes around a partition, for questions about what becomes of a value."""
        return self.cut_from.with_data_of(self.values) if self.cut_from else self

    @cached_property
    def resizable(self) -> frozenset[str]:
        """What is computed from inputs with open sizes. A size that it declares may be stale."""
        if self.cut_from:
            return self.cut_from.resizable
        outside = (value for name, value in self.values.items() if name not in self.producers)
        found = {v.name for v in outside if v.shape is not None and v.static_shape is None}
        for node in self.nodes if found else ():
            if not found.isdisjoint(node.reads):
                found.update(node.outputs)
        return frozenset(found)

    @cached_property
    def producers(self) -> dict[str, SourceNode]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def readers(self) -> defaultdict[str, list[SourceNode]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                readers[name].append(node)
        return readers

    @cached_property
    def output_names(self) -> frozenset[str]:
        return frozenset(self.outputs)

    def constant(self, name: str) -> Array | None:
        return self.values[name].array if name else None

    def sole_reader(self, name: str) -> SourceNode | None:
        """The one node that reads a value, if nothing else can see the value."""
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.output_names else None

    def with_own_data(self) -> SourceGraph:
        """The same graph with copies of its constants, safe to keep after the callback."""
        values = {
            name: value if value.data is None else replace(value, data=np.array(value.array))
            for name, value in self.values.items()
        }
        return replace(self, values=values)

    def with_data_of(self, given: Mapping[str, Value]) -> SourceGraph:
        """The same graph with the data of its constants back, as far as `given` has them."""
        constants = (v for v in self.values.values() if v.is_constant and v.name in given)
        filled = {value.name: replace(value, data=given[value.name].data) for value in constants}
        return replace(self, values={**self.values, **filled})

    def without_data(self) -> SourceGraph:
        """The same graph, safe to keep after the callback. Scalars and short lists stay."""

        def detached(value: Value) -> Value:
            is_short = prod(value.static_shape or ()) <= _SHORT_CONSTANT
            return replace(value, data=np.array(value.array) if is_short else None)

        values = {name: v if v.data is None else detached(v) for name, v in self.values.items()}
        return replace(self, values=values)

    def settle_subgraphs(self, keeping: Collection[SourceNode]) -> None:
        """Nodes outlive the callback. Those in `keeping` get copies of their bodies' constants."""
        for node in self.nodes:
            for name, body in node.attributes.items():
                if isinstance(body, SourceGraph):
                    body.settle_subgraphs(body.nodes if node in keeping else ())
                    settled = body.with_own_data() if node in keeping else body.without_data()
                    node.attributes[name] = settled
