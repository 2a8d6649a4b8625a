"""Writes new ONNX nodes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from qnn_ep.ir.source.graph import DTYPES, ELEMENT_TYPES, SourceNode, Value, array_value
from qnn_ep.ir.tensor import Array, DType

# A value's name, or the elements of a constant. Python's numbers become int64 and float32.
Operand: TypeAlias = str | int | float | list[int] | Array

# Of the operators whose result does not have the type of an operand.
_RESULT_TYPES = {"Shape": ELEMENT_TYPES[np.dtype(np.int64)]} | dict.fromkeys(
    ("Equal", "Greater", "IsInf", "IsNaN", "Less"), ELEMENT_TYPES[np.dtype(bool)]
)


class GraphBuilder:
    """`builder.Add(x, 1)` adds a node, unless an equal one is there, and gives its output's name.

    The names start with `prefix`.
    """

    def __init__(self, prefix: str, values: Mapping[str, Value]) -> None:
        self.nodes: list[SourceNode] = []
        self.values = dict(values)
        self._prefix, self._numbers = prefix, itertools.count()
        self._made: dict[Hashable, str] = {}

    def __getattr__(self, op: str) -> Callable[..., str]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.add, op)

    def add(self, op: str, *operands: Operand, **attributes: Any) -> str:
        inputs = tuple(x if isinstance(x, str) else self.constant(x) for x in operands)
        key = op, inputs, tuple(attributes.items())
        if key not in self._made:
            name = self._made[key] = self.new_name()
            self.nodes.append(SourceNode(op, inputs, (name,), attributes, name=name))
            code = attributes.get("to") or _RESULT_TYPES.get(op)
            code = code or self.values[inputs[1 if op == "Where" else 0]].element_type
            self.values[name] = Value(name, code, DTYPES.get(code), None)
        return self._made[key]

    def constant(self, elements: int | float | list[int] | Array) -> str:
        dtype = np.float32 if isinstance(elements, float) else getattr(elements, "dtype", np.int64)
        array = np.asarray(elements, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._made:
            name = self._made[key] = self.new_name()
            self.values[name] = replace(array_value(name, array), is_constant=True)
        return self._made[key]

    def cast(self, x: str, dtype: DType) -> str:
        return (
            x
            if self.values[x].element_type == ELEMENT_TYPES[dtype]
            else self.add("Cast", x, to=ELEMENT_TYPES[dtype])
        )

    def new_name(self) -> str:
        return f"{self._prefix} {next(self._numbers)}"
