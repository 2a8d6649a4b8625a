"""Keeps a static partition's weights for the self-check, after ONNX Runtime has dropped them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import replace
from math import prod

import numpy as np

from qnn_ep._util.spill import spill
from qnn_ep.compiler.padding.caches import buffers
from qnn_ep.compiler.partition.plan import Partition
from qnn_ep.ir.source import SourceGraph, Value
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.check.overflow import may_overflow

_ALIGNMENT = 64  # As the CPU provider's kernels expect of a tensor.


def needs_weights_later(graph: SourceGraph, partition: Partition) -> bool:
    """Even after its check: to confirm an integer at its limit, or to compile for a bound cache."""
    return may_overflow(graph, partition) or bool(buffers(graph, partition.nodes))


def spilled_constants(graph: SourceGraph, partition: Partition) -> Mapping[str, Value]:
    """They are in a temporary file, so they take memory only while they are read."""
    names = dict.fromkeys(name for node in partition.nodes for name in node.reads)
    values = [graph.values[name] for name in names if graph.values[name].data is not None]
    sizes = [prod(v.static_shape or ()) * np.dtype(v.dtype).itemsize for v in values]
    starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
    chunks = (
        chunk
        for value, size in zip(values, sizes, strict=True)
        for chunk in (value.tensor.reshape(-1).data, bytes(-size % _ALIGNMENT))
    )
    read = spill(chunks, starts[-1])
    mapped: weakref.ref[Array] | None = None

    def whole() -> Array:
        """Mapped once for all who read it at a time."""
        nonlocal mapped
        if mapped is None or (array := mapped()) is None:
            array = np.frombuffer(read(), np.uint8)
            mapped = weakref.ref(array)
        return array

    def stored(value: Value, start: int, size: int) -> Value:
        dtype, shape = np.dtype(value.dtype), value.static_shape or ()
        return replace(value, data=lambda: whole()[start : start + size].view(dtype).reshape(shape))

    return {v.name: stored(v, *place) for v, *place in zip(values, starts, sizes, strict=False)}
