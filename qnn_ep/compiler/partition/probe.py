"""Stands in for the shapes that are unknown until a run, so that builders can be tried.

A probe only decides what is claimed. Each run's graph is built from that run's real shapes.

The builders work out most shapes. For a node on the CPU, ONNX Runtime's shape inference is asked.
Nodes are run only where a shape depends on values, and then within a budget.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np

from qnn_ep.compiler.partition.samples import Sample, resolve_symbols, sizes_of
from qnn_ep.ir.source import SourceGraph, SourceNode, Value
from qnn_ep.ir.source.kinds import READS_ONLY_SHAPES
from qnn_ep.ir.tensor import Shape, Tensor

_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_MAX_SHAPE_VALUE_ELEMENTS = 1024  # A larger one is data, such as a mask, and stays an input.
# What a probe may spend on running nodes: the bytes of all that they make, and the time.
_BUDGET_BYTES, _BUDGET_SECONDS = 1 << 28, 10.0
_LARGEST_GUESS_BYTES = 1 << 26
_SHORT_OPERAND_BYTES = 64


class TooLarge(Exception):
    """A guessed sample leads to tensors that would cost too much to plan with."""


def shape_derived(graph: SourceGraph) -> set[str]:
    """The computed values that depend on shapes and weights, and on no input's elements."""
    known = {name for name, value in graph.values.items() if value.is_constant}
    derived: set[str] = set()
    for node in graph.nodes:
        is_pure = node.reads and not node.op.startswith(_RANDOM)
        if node.op in READS_ONLY_SHAPES or (is_pure and known.issuperset(node.reads)):
            known.update(node.outputs)
            derived.update(node.outputs)
    return derived


class Probe:
    """A sample `is_expendable` if there is another one to fall back on.

    `returned` has the shapes of the subgraphs' outputs, from when those were planned.
    """

    def __init__(
        self, graph: SourceGraph, sample: Sample, returned: Mapping[str, Shape], is_expendable: bool
    ) -> None:
        self._returned = returned
        self.graph, self.sample, self._is_expendable = graph, sample, is_expendable
        self.guessed: set[str] = set()  # The values that `resolve` has filled in.
        self.tensors: dict[str, Tensor] = {}  # What has been lowered so far.
        self._shapes: dict[str, Shape | None] = dict(sample)
        self._computed: dict[str, Value] = {}
        self._bytes_left, self._seconds_left = _BUDGET_BYTES, _BUDGET_SECONDS

    @cached_property
    def derived(self) -> set[str]:
        return shape_derived(self.graph)

    def meet(self, tensors: Iterable[Tensor]) -> None:
        """Raises `TooLarge` for these results, before any rule reads their elements."""
        if self._is_expendable and any(_bytes(x) > _LARGEST_GUESS_BYTES for x in tensors):
            raise TooLarge

    def accepts(self, refused: Sequence[SourceNode]) -> bool:
        """Whether the CPU provider runs these nodes, which shows that the sample suits them."""
        return all(self._run(node, bytes_upstream=0) for node in refused)

    def resolve(self, value: Value) -> Value:
        """An input, or a result from the CPU, as it is for the sample."""
        name = value.name
        is_open = value.static_shape is None or name in self.graph.resizable
        if value.is_constant or value.dtype is None or not is_open:
            return value
        # Inference gives a negative size where a window is larger than the sample.
        if (shape := self._shape(name)) is None or min(shape, default=0) < 0:
            return value
        self.guessed.add(name)
        self.meet([Tensor(shape, value.dtype)])
        if name in self.derived and prod(shape) <= _MAX_SHAPE_VALUE_ELEMENTS:
            if name not in self._computed:
                self._run(self.graph.producers[name], self._bytes_left)
            return replace(self._computed.get(name, value), shape=shape)
        return replace(value, shape=shape)

    def output_shapes(self) -> dict[str, Shape]:
        shapes = {name: self._shape(name) for name in self.graph.outputs}
        return {name: shape for name, shape in shapes.items() if shape is not None}

    @cached_property
    def _sizes(self) -> dict[str, int]:
        each = (sizes_of(self.graph.values[name], shape) for name, shape in self.sample.items())
        return {symbol: size for sizes in each for symbol, size in sizes.items()}

    @cached_property
    def _position(self) -> dict[SourceNode, int]:
        return {node: index for index, node in enumerate(self.graph.nodes)}

    def _is_settled(self, name: str) -> bool:
        value = self.graph.values[name]
        is_fixed = value.static_shape is not None and name not in self.graph.resizable
        return is_fixed or name in self.tensors or name in self._shapes

    def _shape(self, name: str) -> Shape | None:
        pending, nodes = [name], set[SourceNode]()
        while pending:
            needed = pending.pop()
            node = self.graph.producers.get(needed)
            if node and node not in nodes and not self._is_settled(needed):
                nodes.add(node)
                pending += node.reads
        for node in sorted(nodes, key=self._position.__getitem__):
            self._work_out(node)
        if name in self.tensors:
            return self.tensors[name].shape
        return self._shapes.get(name, self.graph.values[name].static_shape)

    def _work_out(self, node: SourceNode) -> None:
        """Find its outputs' shapes: by inference, else by running it, else from the model."""
        has_tensors = any(self.graph.values[name].element_type for name in node.outputs if name)
        if has_tensors and not self._infer(node):
            # Its short operands, such as the limit of a Range, tell its size before it is made.
            for name in node.reads:
                is_short = 0 < self._bytes_of(name) <= _SHORT_OPERAND_BYTES
                if is_short and not self._known(name) and name in self.graph.producers:
                    self._run(self.graph.producers[name], self._bytes_left)
            if not self._infer(node):
                self._run(node, self._bytes_left)
        for name, shape in self._from_branches(node):
            self._shapes.setdefault(name, shape)
        for name in filter(None, node.outputs):
            self._shapes.setdefault(name, resolve_symbols(self.graph.values[name], self._sizes))

    def _from_branches(self, node: SourceNode) -> Iterator[tuple[str, Shape]]:
        """The taken branch first. The CPU provider cannot run an If that has nodes of ours."""
        if node.op != "If":
            return
        condition = self._known(node.inputs[0])
        order = -1 if condition and not condition.tensor.item() else 1
        for branch in ("then_branch", "else_branch")[::order]:
            for name, inner in zip(node.outputs, node.attributes[branch].outputs, strict=True):
                if inner in self._returned:
                    yield name, self._returned[inner]

    def _known(self, name: str) -> Value | None:
        """The value with its elements, if they are known without running a node."""
        value, tensor = self.graph.values[name], self.tensors.get(name)
        if value.is_constant or name in self._computed:
            return self._computed.get(name, value)
        if tensor and tensor.is_constant:
            return replace(value, shape=tensor.shape, data=lambda: tensor.value)
        return None

    def _infer(self, node: SourceNode) -> bool:
        from qnn_ep.ir.source.cpu import inferred_shapes

        values = {name: self.graph.values[name] for name in node.outputs if name}
        for name in node.reads:
            if not self.graph.values[name].element_type:
                return False
            known = self._known(name)
            described = replace(self.graph.values[name], shape=self._shape(name))
            values[name] = replace(known, is_constant=True) if known else described
        outputs = tuple(filter(None, node.outputs))
        try:
            shapes = inferred_shapes(
                replace(self.graph, nodes=[node], values=values, outputs=outputs)
            )
        except Exception as error:
            self._log(error)
            return False
        self._shapes |= shapes
        return len(shapes) == len(outputs)

    def _run(self, node: SourceNode, bytes_upstream: int) -> bool:
        """Run it, and the nodes before it that fit the bytes. Earlier floats are made up."""
        from qnn_ep.ir.source.cpu import CpuGraph

        graph, started = self.graph, time.monotonic()
        try:
            nodes, given, cost = self._upstream(node, bytes_upstream)
            cost += sum(self._bytes_of(name) for name in node.outputs if name in self._shapes)
            if cost > self._bytes_left or self._seconds_left <= 0:
                return False
            self._bytes_left -= cost
            values = {name: self._known(name) or self._made_up(name) for name in given}
            made = (name for each in nodes for name in each.outputs if name)
            outputs = tuple(name for name in made if graph.values[name].dtype is not None)
            piece = replace(
                graph,
                nodes=nodes,
                values={**graph.values, **values},
                outputs=outputs or node.outputs[:1],
            )
            results = CpuGraph(piece).run(values, self._seconds_left)
        except Exception as error:  # A guess can fail in any way that a wrong input can.
            self._log(error)
            return False
        finally:
            self._seconds_left -= time.monotonic() - started
        for name in outputs:
            array = results[name]
            self._shapes[name] = array.shape
            self._computed[name] = replace(graph.values[name], shape=array.shape, data=array)
        return True

    def _upstream(self, last: SourceNode, allowance: int) -> tuple[list[SourceNode], set[str], int]:
        """The nodes to run, the values that they read from outside, and the bytes of it all."""
        graph, nodes, given, cost = self.graph, [], set[str](), 0
        needed = set(filter(None, last.outputs))
        for node in reversed(graph.nodes[: self._position[last] + 1]):
            if not (made := needed.intersection(node.outputs)):
                continue
            size = 0 if node is last else sum(map(self._bytes_of, made))
            dtypes = (graph.values[name].dtype for name in made)
            are_floats = all(dtype is not None and dtype.kind == "f" for dtype in dtypes)
            if node is not last and are_floats and cost + size > allowance // 2:
                continue
            cost += size
            needed -= made
            nodes.append(node)
            for name in node.reads:
                is_unread = node.op in READS_ONLY_SHAPES and self._is_settled(name)
                (given if is_unread or self._known(name) else needed).add(name)
        given = (given | needed) - {name for node in nodes for name in node.outputs}
        fresh = (n for n in given if not graph.values[n].is_constant and n not in self._computed)
        return nodes[::-1], given, cost + sum(map(self._bytes_of, fresh))

    def _bytes_of(self, name: str) -> int:
        """0 for what has no shape yet, such as a value inside a fusion."""
        value, tensor = self.graph.values[name], self.tensors.get(name)
        shape = tensor.shape if tensor else self._shapes.get(name, value.static_shape)
        return 0 if shape is None or value.dtype is None else _bytes(Tensor(shape, value.dtype))

    def _made_up(self, name: str) -> Value:
        value, shape = self.graph.values[name], self._shape(name)
        if shape is None or value.dtype is None:
            raise ValueError(f"nothing is known of '{name}'")
        # Positive and varied, so that logarithms are finite and masks are not empty.
        ramp = 0.5 + np.arange(7) / 8 if value.dtype.kind == "f" else np.ones(1)
        return replace(value, shape=shape, data=np.resize(ramp.astype(value.dtype), shape))

    def _log(self, error: Exception) -> None:
        logging.getLogger("qnn_ep").debug("sample %s does not run: %s", self.sample, error)


def _bytes(x: Tensor) -> int:
    return x.size * x.dtype.itemsize
