"""A padded graph together with the host's part, as ONNX nodes that need no Python.

With one symbol, all that the host computes is a function of one size. So it is computed here for
every size of the bucket, and the nodes look it up.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qnn_ep.compiler.padding.layouts import Layout, Layouts
from qnn_ep.compiler.padding.padding import Compute, Misfit, Padding, Run
from qnn_ep.compiler.registry import require
from qnn_ep.errors import Unsupported
from qnn_ep.ir.source import SourceGraph, SourceNode, Value, array_value
from qnn_ep.ir.tensor import Array

HOST_NODES = "qnn_ep/bound"  # Starts the names of the nodes that must stay on the CPU.
_MOST_TABLE_ELEMENTS = 1 << 21


def standalone(source: SourceGraph, padded: SourceGraph, padding: Padding) -> SourceGraph:
    """With the inputs and outputs of `source`. It fails on a size that is not in the bucket."""
    host = _Host(source, padded, padding)
    renamed = {}
    for name, compute in padding.feeds.items():
        if name in padding.padded_inputs:
            fed = host.padded(*padding.padded_inputs[name])
        else:
            fed = host.looked_up(compute)
        shape = host.constant(np.array(padded.values[name].shape, np.int64))
        renamed[name] = host.add("Reshape", fed, shape)  # It tells ONNX Runtime the fixed shape.
    renamed |= {name: f"{name} padded" for name in padded.producers}

    def rename(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(renamed.get(name, name) for name in names)

    for number, node in enumerate(padded.nodes):  # In a file, no two nodes may have one name.
        inputs, outputs, label = rename(node.inputs), rename(node.outputs), f"{node.name}#{number}"
        host.nodes.append(replace(node, inputs=inputs, outputs=outputs, name=label))
    for name in source.outputs:
        require(name in padding.cut_outputs, f"'{name}' follows from the sizes alone")
        result, layouts = padding.cut_outputs[name]
        host.add("Identity", host.cut(renamed[result], layouts), output=name)
    return replace(source, nodes=host.nodes, values=host.values)


class _Host:
    def __init__(self, source: SourceGraph, padded: SourceGraph, padding: Padding) -> None:
        require(len(padding.symbols) == 1, "it has several sizes that change apart")
        self.nodes: list[SourceNode] = []
        self.values: dict[str, Value] = {**padded.values, **source.values}
        self._bucket, self._numbers = padding.bucket, itertools.count()
        (least,), (most,) = padding.bucket.least, padding.bucket.most
        runs = (padding.sized((size,), source.values) for size in range(least, most + 1))
        self._runs = list(filter(None, runs))
        require(2 * len(self._runs) > most - least, "most sizes need a graph of their own")
        # A size that has no row gets an index that is out of range, and so an error.
        rows = np.full(most + 1, most + 1, np.int64)
        rows[[run.point[0] for run in self._runs]] = range(len(self._runs))
        name, axis = padding.symbols[0]
        size = self.add("Gather", self.add("Shape", name), self.constant(np.array(axis, np.int64)))
        self._limits = f": the size of '{name}' must be from {least} to {most}"
        self._row = self.add("Gather", self.constant(rows), size, note=self._limits)
        self._looked_up: dict[object, str] = {}

    def add(self, op: str, *inputs: str, output: str = "", note: str = "", **given: Any) -> str:
        """ONNX Runtime's error shows the name of a node that fails, and so the `note`."""
        name = f"{HOST_NODES} {next(self._numbers)}"
        self.nodes.append(SourceNode(op, inputs, (output or name,), given, name=name + note))
        return output or name

    def constant(self, array: Array) -> str:
        name = f"{HOST_NODES} {next(self._numbers)}"
        self.values[name] = replace(array_value(name, array), is_constant=True)
        return name

    def padded(self, x: str, layouts: Layouts) -> str:
        for axis, layout in enumerate(layouts):
            if self._bucket.is_padded(layout):
                x = self.add("Gather", x, self._of_axis(_sources, layout), axis=axis)
        return x

    def cut(self, y: str, layouts: Layouts) -> str:
        for axis, layout in enumerate(layouts):
            if self._bucket.is_padded(layout):
                y = self.add("Compress", y, self._of_axis(_is_true, layout), axis=axis)
        return y

    def _of_axis(self, compute: Callable[[Layout, Run], Array], layout: Layout) -> str:
        if (compute, layout) not in self._looked_up:
            self._looked_up[compute, layout] = self.looked_up(partial(compute, layout))
        return self._looked_up[compute, layout]

    def looked_up(self, compute: Compute) -> str:
        """As a vector. A mask or a list of positions takes a number for each size, not a row."""

        def at(run: Run) -> Array:
            try:
                return compute(run.without_answers()).reshape(-1)
            except (KeyError, Misfit):
                raise Unsupported("its padding depends on data, or is out of range") from None

        longest, shortest = at(self._runs[-1]), at(self._runs[0])
        ends, repeats, fills = [], True, True
        for vector in map(at, self._runs):
            differs = vector != longest
            ends.append(end := int(differs.argmax()) if differs.any() else vector.size)
            repeats = repeats and end > 0 and bool((vector[end:] == longest[end - 1]).all())
            fills = fills and np.array_equal(vector[end:], shortest[end:])
            if not (repeats or fills):
                size = longest.size * len(self._runs)
                require(size <= _MOST_TABLE_ELEMENTS, "its masks would take too large a table")
                return self._by_size(np.stack([at(run) for run in self._runs]))
        # It is `longest` up to an end, and then repeats the last element, or goes on as `shortest`.
        places, length = self.constant(np.arange(longest.size, dtype=np.int32)), longest.size
        table, until = longest, self._by_size(np.array(ends, np.int32))
        if repeats:
            beyond = self._by_size(np.array(ends, np.int32) - 1)
        else:
            table = np.concatenate([longest, shortest])
            beyond = self.add("Add", places, self.constant(np.array(length, np.int32)))
        chosen = self.add("Where", self.add("Less", places, until), places, beyond)
        return self.add("Gather", self.constant(table), chosen)

    def _by_size(self, table: Array) -> str:
        return self.add("Gather", self.constant(table), self._row, note=self._limits)


def _sources(layout: Layout, run: Run) -> Array:
    return run.sources(layout).astype(np.int32)


def _is_true(layout: Layout, run: Run) -> Array:
    return run.is_true(layout)
