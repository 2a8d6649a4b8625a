"""Writes the host's part of a padded run as ONNX nodes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from qnn_ep.compiler.padding.layouts import (
    Bucket,
    Joined,
    Layout,
    Layouts,
    Merged,
    Scaled,
    Symbol,
    size_at,
)
from qnn_ep.compiler.padding.symbols import InputAxis
from qnn_ep.ir.source import SourceGraph, SourceNode, Value
from qnn_ep.ir.source.builder import GraphBuilder, Operand

HOST_NODES = "qnn_ep/host"  # Starts the names of these nodes, and of their values.
UNMET = "these sizes need a graph of their own"  # In the error, if a requirement fails.
OUT_OF_RANGE = "must be from"  # In the error, if a size is beyond its bucket.
INT64, FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
_SHORT_CONSTANT = 16


class HostGraph(GraphBuilder):
    """The source's own shape arithmetic, and nodes that pad, cut and check.

    Methods take and give the names of values. A size is a vector of one int64. The nodes join those
    of any model, so they keep to what means the same in every opset from 9 on.
    """

    def __init__(self, source: SourceGraph, bucket: Bucket, axes: Sequence[InputAxis]) -> None:
        super().__init__(HOST_NODES, source.values)
        self._bucket = bucket
        self.checks: list[str] = []  # Each is 0, unless its node fails.
        self._conditions: dict[str, None] = {}
        self._first: dict[Hashable, tuple[str, ...]] = {}
        self._same_as: dict[str, str] = {}
        self._symbols = list(map(self._bounded_size, axes, bucket.least, bucket.most))

    def _bounded_size(self, where: InputAxis, least: int, most: int) -> str:
        """It depends on its check, so that a size out of range is named before anything fails."""
        size = self.Gather(self.Shape(where.name), [where.axis])
        fits = self.And(self.Greater(size, least - 1), self.Less(size, most + 1))
        limits = f"axis {where.axis} of '{where.name}' {OUT_OF_RANGE} {least} to {most}"
        return self.Add(size, self._zero_if(fits, limits))

    # The source's nodes. Each layer of a model repeats the same arithmetic; here it is done once.

    def name(self, name: str) -> str:
        """The host's name for a value of the source: that of the first one computed in its way."""
        value = self.values.get(name)
        if value and value.is_constant and prod(value.static_shape or ()) <= _SHORT_CONSTANT:
            content = value.element_type, value.shape, value.tensor.tobytes()
            return self._first.setdefault(content, (name,))[0]
        return self._same_as.get(name, name)

    def adopt(self, node: SourceNode) -> None:
        for name in node.implicit_inputs:  # A subgraph reads them under their own names.
            if name in self._same_as and (first := self._same_as.pop(name)) != name:
                self.nodes.append(SourceNode("Identity", (first,), (name,), name=self.new_name()))
        inputs = tuple(map(self.name, node.inputs))
        arrays = (x.tobytes() for x in node.attributes.values() if isinstance(x, np.ndarray))
        form = node.op, inputs, tuple(map(bool, node.outputs)), repr(node.attributes), *arrays
        originals = self._first.setdefault(form, node.outputs)
        self._same_as |= zip(node.outputs, originals, strict=True)
        if originals == node.outputs:
            self.nodes.append(replace(node, inputs=inputs, name=f"{self.new_name()} {node.label}"))

    def adopt_shape(self, node: SourceNode, layouts: Layouts) -> None:
        """A Shape or Size of a tensor that the host does not have."""
        wanted = layouts[node.attributes.get("start") : node.attributes.get("end")]
        made = self.scalar(self.size(Merged(wanted))) if node.op == "Size" else self.shape(wanted)
        self._same_as[node.outputs[0]] = made

    def result(self, output: Value) -> str:
        """The host's name for an output of the padded graph."""
        name = f"{output.name} padded"
        self.values[name] = replace(output, name=name)
        return name

    # True sizes, and where the true elements lie.

    def size(self, layout: Layout) -> str:
        if isinstance(layout, int):
            return self.constant([layout])
        match layout:
            case Symbol(number):
                return self._symbols[number]
            case Scaled(of, times, plus, over):
                size = self.size(of) if times == 1 else self.Mul(self.size(of), times)
                size = self.Add(size, plus) if plus else size
                return size if over == 1 else self.Div(size, over)
        assert isinstance(layout, Joined | Merged)
        op, neutral = ("Add", 0) if isinstance(layout, Joined) else ("Mul", 1)
        size, *others = map(self.size, layout.parts or [neutral])
        for other in others:
            size = self.add(op, size, other)
        return size

    def shape(self, layouts: Iterable[Layout]) -> str:
        sizes = list(map(self.size, layouts))
        return self.Concat(*sizes, axis=0) if sizes else self.constant([])

    def is_true(self, layout: Layout) -> str:
        """For each index of the padded axis, whether a true element is there."""
        match layout:
            case Joined(parts):
                return self.Concat(*map(self.is_true, parts), axis=0)
            case Merged((*others, last)) if others:
                outer = self.column(self.is_true(Merged(tuple(others))))
                return self.flat(self.And(outer, self.is_true(last)))
            case Merged((only,)):
                return self.is_true(only)
        return self.Less(self.indices(layout), self.size(layout))

    def places(self, layout: Layout) -> str:
        """For each true element, its index on the padded axis."""
        if isinstance(layout, int):
            return self.indices(layout)
        return self.Compress(self.indices(layout), self.is_true(layout), axis=0)

    def sources(self, layout: Layout) -> str:
        """For each index of the padded axis, the true element that is there, or the one before."""
        match layout:
            case Joined(parts):
                starts = (self.size(Joined(parts[:count])) for count in range(len(parts)))
                return self.Concat(*map(self.Add, map(self.sources, parts), starts), axis=0)
            case Merged((*others, last)) if others:
                offsets = self.Mul(self.sources(Merged(tuple(others))), self.size(last))
                return self.flat(self.Add(self.column(offsets), self.sources(last)))
            case Merged((only,)):
                return self.sources(only)
        return self.smaller(self.indices(layout), self.Sub(self.size(layout), 1))

    def indices(self, layout: Layout) -> str:
        """Of the padded axis."""
        return self.constant(np.arange(self._bucket.capacity(layout), dtype=INT64))

    def pad(self, x: str, layouts: Layouts) -> str:
        """The padding repeats true elements, so whatever is computed from it is as harmless."""
        for axis, layout in enumerate(layouts):
            if self._bucket.is_padded(layout):
                sources = self.sources(layout)
                if not size_at(layout, self._bucket.least):  # There may be nothing to repeat.
                    x = self._with_zeros_after(x, axis, len(layouts))
                    sources = self.Where(self.Less(sources, 0), 0, sources)
                x = self.Gather(x, sources, axis=axis)
        return x

    def _with_zeros_after(self, x: str, axis: int, rank: int) -> str:
        shape = self.Where(np.arange(rank) == axis, 1, self.Shape(x))
        zeros = self.Expand(np.zeros((), self.values[x].dtype), shape)
        return self.Concat(x, zeros, axis=axis)

    def cut(self, x: str, layouts: Layouts) -> str:
        for axis, layout in enumerate(layouts):
            if self._bucket.is_padded(layout):
                x = self.Gather(x, self.places(layout), axis=axis)
        return x

    # Arithmetic.

    def scalar(self, size: str) -> str:
        return self.Gather(size, 0)

    def flat(self, x: str) -> str:
        return self.Reshape(x, [-1])

    def column(self, x: str) -> str:
        return self.Reshape(x, [-1, 1])

    def smaller(self, a: Operand, b: Operand) -> str:
        return self.Where(self.Less(a, b), a, b)

    # What must hold. A requirement is about sizes, and a check is about data.

    def require(self, flags: str) -> None:
        """The padded graph serves only runs in which all of this vector is true."""
        self._conditions[flags] = None

    def require_same(self, a: str, b: str) -> None:
        """In shape and in every element."""
        self.require(self.Equal(self.Shape(a), self.Shape(b)))
        dtype = self.values[a].dtype
        if dtype is not None and dtype.kind == "f":  # Equal takes floats only from opset 11.
            a, b = self.cast(a, FLOAT64), self.cast(b, FLOAT64)
            self.require(self.flat(self.Not(self.Or(self.Less(a, b), self.Greater(a, b)))))
        else:
            self.require(self.flat(self.Equal(self.cast(a, INT64), self.cast(b, INT64))))

    def check(self, flags: str, message: str) -> None:
        """A run in which one of the flags is false is an error."""
        self.checks.append(self._zero_if(flags, message))

    def close_requirements(self) -> None:
        if self._conditions:
            flags = self.Concat(*self._conditions, axis=0)
            self.check(flags, UNMET)

    def _zero_if(self, flags: str, message: str) -> str:
        """ONNX has no assertion. A Gather out of range fails, and the error has the node's name."""
        failures = self.ReduceSum(self.cast(self.Not(flags), INT64), keepdims=0)
        count = len(self.nodes)
        zero = self.Gather([0], failures)
        if len(self.nodes) > count:
            self.nodes[-1].name += f": {message}"
        return zero


def after_checks(builder: GraphBuilder, x: str, checks: Iterable[str]) -> str:
    """The checks add 0 to its shape, so that no optimizer takes them for unused."""
    sizes = builder.Shape(x)
    for check in checks:
        sizes = builder.Add(sizes, check)
    return builder.Reshape(x, sizes)
