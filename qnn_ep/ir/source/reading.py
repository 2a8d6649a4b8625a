"""Makes records of the graphs and tensors that the plugin reads from ONNX Runtime."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from qnn_ep.ir.source.graph import DTYPES, PACKED, SourceGraph, SourceNode, Value
from qnn_ep.ir.tensor import Array, DType


def read_graph(raw: tuple[Any, ...]) -> SourceGraph:
    """From the tuples that native/plugin/graph_reader.h describes."""
    name, is_subgraph, path, opsets, inputs, outputs, values, nodes = raw
    return SourceGraph(
        [_read_node(*node) for node in nodes],
        {value[0]: read_value(*value) for value in values},
        inputs,
        outputs,
        opsets,
        name,
        is_subgraph,
        Path(os.fsdecode(path)) if path else None,
    )


def read_value(name: str, element_type: int, shape: Any, tensor: Any) -> Value:
    if tensor is None:
        return Value(name, element_type, DTYPES.get(element_type), shape)
    element_type, shape, buffer = tensor
    if element_type in PACKED:
        bits, dtype = PACKED[element_type]
        return Value(
            name, element_type, dtype, shape, True, lambda: _unpack(buffer, bits, dtype, shape)
        )
    if element_type not in DTYPES:
        return Value(name, element_type, None, shape, True)
    array = np.frombuffer(buffer, DTYPES[element_type]).reshape(shape)
    return Value(name, element_type, array.dtype, shape, True, array)


def _unpack(buffer: Any, bits: int, dtype: DType, shape: tuple[int, ...]) -> Array:
    packed = np.frombuffer(buffer, np.uint8)
    # Shifting to the top of the byte and back down extends the sign.
    on_top = np.stack([packed << (8 - bits - low) for low in range(0, 8, bits)], axis=1)
    return (on_top.view(dtype) >> (8 - bits)).reshape(-1)[: prod(shape)].reshape(shape)


def _read_text(payload: bytes) -> str:
    return payload.decode(errors="surrogateescape")


# By ONNX Runtime's numbers for attribute types.
_ATTRIBUTE_READERS: dict[int, Callable[[Any], Any]] = {
    1: lambda payload: memoryview(payload).cast("q")[0],
    2: lambda payload: tuple(memoryview(payload).cast("q")),
    3: lambda payload: memoryview(payload).cast("f")[0],
    4: lambda payload: tuple(memoryview(payload).cast("f")),
    5: _read_text,
    6: lambda payload: tuple(map(_read_text, payload.split(b"\0")[:-1])),
    7: read_graph,
    8: lambda payload: read_value("", 0, None, payload).array,
}
_BINARY_ATTRIBUTES = ("ep_cache_context",)


def _read_attribute(name: str, kind: int, payload: Any) -> Any:
    if payload is None or name in _BINARY_ATTRIBUTES:
        return payload
    return _ATTRIBUTE_READERS[kind](payload)


def _read_node(
    name: str,
    op: str,
    domain: str,
    version: int,
    provider: str,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    implicit_inputs: tuple[str, ...],
    attributes: list[tuple[str, int, Any]],
) -> SourceNode:
    values = {attribute[0]: _read_attribute(*attribute) for attribute in attributes}
    for key, body in values.items():
        if isinstance(body, SourceGraph):  # What it reads from outside is the outer graph's.
            values[key] = _without(body, frozenset(implicit_inputs))
    return SourceNode(op, inputs, outputs, values, domain, version, name, implicit_inputs, provider)


def _without(body: SourceGraph, outer: frozenset[str]) -> SourceGraph:
    values = {n: replace(v, data=None) if n in outer else v for n, v in body.values.items()}
    return replace(body, values=values)
