"""One run on the CPU provider that measures every tensor."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from qnn_ep.ir.source import SourceGraph, Value
from qnn_ep.ir.source.builder import GraphBuilder
from qnn_ep.ir.source.cpu import ORT_ERRORS, CpuGraph
from qnn_ep.ir.tensor import FLOAT32, HALF_MAX, Shape

_INT32_MAX = 2.0**31


@dataclass(frozen=True)
class Survey:
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # Each includes 0.
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    seconds: float = 0

    def largest(self, name: str) -> float:
        least, most = self.ranges[name]
        return max(most, -least)


def limit_of(value: Value) -> float | None:
    """The magnitude up to which HTP holds it. None for a type that cannot go beyond."""
    if value.dtype is None or value.dtype.itemsize < 4:
        return None
    return HALF_MAX if value.dtype.kind == "f" else _INT32_MAX


def survey(graph: SourceGraph, values: Mapping[str, Value], shaped: Collection[str]) -> Survey:
    """`shaped` are the tensors whose shapes are wanted. It is empty if the CPU provider fails."""
    start = time.perf_counter()
    builder, ends = GraphBuilder("qnn_ep/survey", graph.values), dict[str, list[str]]()

    def measure(name: str) -> None:
        if name and limit_of(graph.values[name]):
            x = builder.cast(name, FLOAT32)
            ends[name] = [builder.add(op, x, keepdims=0) for op in ("ReduceMin", "ReduceMax")]

    for name in (name for name in graph.inputs if graph.readers[name]):
        measure(name)
    for node in graph.nodes:  # Each is measured at once, so that its memory can go.
        builder.nodes.append(node)
        for name in node.outputs if node.op != "DequantizeLinear" else ():
            measure(name)
    shapes = {name: builder.Shape(name) for name in shaped}
    outputs = (*(x for pair in ends.values() for x in pair), *shapes.values())
    if not outputs:
        return Survey()
    measuring = replace(graph, nodes=builder.nodes, values=builder.values, outputs=outputs)
    try:
        found = CpuGraph(measuring).run(values)
    except ORT_ERRORS:
        return Survey()
    # An empty tensor gives infinities of the wrong signs, and so 0.
    ranges = {
        name: (float(np.fmin(found[least], 0)), float(np.fmax(found[most], 0)))
        for name, (least, most) in ends.items()
    }
    sizes = {name: tuple(found[shape].tolist()) for name, shape in shapes.items()}
    return Survey(ranges, sizes, time.perf_counter() - start)
