"""ONNX graphs as plain records: reading, building, slicing, and running them on the CPU."""

from qnn_ep.ir.source.graph import (
    DTYPES,
    ELEMENT_TYPES,
    FUSED,
    NEWEST,
    PACKED,
    SourceGraph,
    SourceNode,
    Value,
    array_value,
)

__all__ = [
    "DTYPES", "ELEMENT_TYPES", "FUSED", "NEWEST", "PACKED", "SourceGraph", "SourceNode", "Value",
    "array_value",
]  # fmt: skip
