"""HTP saturates integers at 32 bits. Tells an output that has overflowed from a true limit."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from qnn_ep.compiler.partition.plan import Partition
from qnn_ep.ir.source import SourceGraph, SourceNode, Value
from qnn_ep.ir.tensor import Array

# These make no integer that is larger than their operands, or than a tensor's size.
_BOUNDED = frozenset({
    "ArgMax", "ArgMin", "Clip", "Concat", "Expand", "Flatten", "Gather", "GatherElements",
    "GatherND", "Identity", "Max", "MaxPool", "Min", "Pad", "ReduceMax", "ReduceMin", "Reshape",
    "Shape", "Size", "Slice", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Unsqueeze", "Where",
})  # fmt: skip


def may_overflow(graph: SourceGraph, partition: Partition) -> bool:
    """Whether an integer output can come from beyond 32 bits. Inputs are checked on the way in."""

    def is_wide(name: str) -> bool:
        dtype = graph.values[name].dtype if name else None
        return dtype is not None and dtype.kind in "iu" and dtype.itemsize >= 4

    def can_grow(node: SourceNode) -> bool:
        if node.op == "Cast":
            source = graph.values[node.inputs[0]].dtype
            return source is not None and source.kind == "f"
        return node.op not in _BOUNDED

    growing = (node for node in partition.nodes if any(map(is_wide, node.outputs)))
    return any(map(is_wide, partition.outputs)) and any(map(can_grow, growing))


def is_free_of_overflow(
    graph: SourceGraph | None, values: Mapping[str, Value], results: Mapping[str, Array]
) -> bool:
    """By the CPU provider. With no `graph` for it, a result at a limit of int32 has overflowed."""
    from qnn_ep.ir.source.cpu import CpuGraph

    limits = np.iinfo(np.int32)
    expected = CpuGraph(graph).run(values) if graph else None
    for name, result in results.items():
        if result.dtype.kind in "iu" and result.dtype != np.int32:
            if expected:
                is_wrong = (result != expected[name]) & (
                    (result >= limits.max) | (result <= limits.min)
                )
            else:
                is_wrong = (result == limits.max) | (result == limits.min)
            if is_wrong.any():
                return False
    return True
