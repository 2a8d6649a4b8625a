"""Stands in for the shapes that are unknown until a run, so that builders can be tried.

A probe only decides what is claimed. Each run's graph is built from that run's real shapes.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np

from qnn_ep.compiler.partition.samples import Sample, resolve_symbols
from qnn_ep.ir.source import SourceGraph, SourceNode, Value
from qnn_ep.ir.tensor import Array

_READS_ONLY_SHAPES = ("Shape", "Size")
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_SHAPE_OF = "shape of "
_MAX_SHAPE_VALUE_ELEMENTS = 1024  # A larger one is data, such as a mask, and stays an input.


def shape_derived(graph: SourceGraph) -> set[str]:
    """The computed values that depend on shapes and weights, and on no input's elements."""
    known = {name for name, value in graph.values.items() if value.is_constant}
    derived: set[str] = set()
    for node in graph.nodes:
        is_pure = node.reads and not node.op.startswith(_RANDOM)
        if node.op in _READS_ONLY_SHAPES or (is_pure and known.issuperset(node.reads)):
            known.update(node.outputs)
            derived.update(node.outputs)
    return derived


class Probe:
    def __init__(self, graph: SourceGraph, sample: Sample) -> None:
        self.graph, self.sample = graph, sample
        self.guessed: set[str] = set()  # The values that `resolve` has filled in.

    @cached_property
    def derived(self) -> set[str]:
        return shape_derived(self.graph)

    @property
    def is_valid(self) -> bool:
        """Whether the model accepts the sample."""
        return bool(self._observed)

    def resolve(self, value: Value) -> Value:
        """An input, or a result from the CPU, as it is for the sample."""
        name, resolved = value.name, value
        if name in self.sample:
            resolved = replace(value, shape=self.sample[name])
        elif name in self._open_results:
            seen = self._observed.get(_SHAPE_OF + name)
            shape = resolve_symbols(value, self._sizes) if seen is None else tuple(seen.tolist())
            data = self._observed.get(name)
            if data is not None and data.size > _MAX_SHAPE_VALUE_ELEMENTS:
                data = None
            resolved = value if shape is None else replace(value, shape=shape, data=data)
        if resolved is not value:
            self.guessed.add(name)
        return resolved

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {
            symbol: size
            for name, shape in self.sample.items()
            for symbol, size in zip(self.graph.values[name].shape or shape, shape, strict=True)
            if isinstance(symbol, str) and symbol
        }

    @cached_property
    def _open_results(self) -> set[str]:
        """The computed values whose shape is open, or that are arithmetic on an open shape."""
        values, found = self.graph.values, set()
        for node in self.graph.nodes:
            reads_open = any(name in found or name in self.sample for name in node.reads)
            for name in node.outputs:
                if name and values[name].dtype is not None:
                    is_open = values[name].static_shape is None
                    if is_open or (reads_open and name in self.derived):
                        found.add(name)
        return found

    @cached_property
    def _observed(self) -> dict[str, Array]:
        """The open results' shapes in one run on the CPU; empty if that run fails."""
        from qnn_ep.compiler.partition.on_cpu import CpuGraph

        graph, names = self.graph, sorted(self._open_results)
        shapes = [SourceNode("Shape", (name,), (_SHAPE_OF + name,)) for name in names]
        outputs = (*(node.outputs[0] for node in shapes), *(n for n in names if n in self.derived))
        try:
            watched = replace(
                graph, nodes=[*graph.nodes, *shapes], outputs=outputs or graph.outputs
            )
            free = (name for name in graph.values if name not in graph.producers)
            return CpuGraph(watched).run({name: self._filled(graph.values[name]) for name in free})
        except Exception as error:  # A guess can fail in any way that a wrong input can.
            logging.getLogger("qnn_ep").debug("sample %s does not run: %s", self.sample, error)
            return {}

    def _filled(self, value: Value) -> Value:
        if value.is_constant:
            return value
        shape = self.sample.get(value.name, value.static_shape)
        if shape is None or value.dtype is None:
            raise ValueError(f"nothing is known of '{value.name}'")
        # Positive and varied, so that logarithms are finite and masks are not empty.
        ramp = 0.5 + np.arange(prod(shape)).reshape(shape) % 7 / 8
        return replace(
            value,
            data=np.asarray(ramp if value.dtype.kind == "f" else np.ceil(ramp / 2), value.dtype),
        )
