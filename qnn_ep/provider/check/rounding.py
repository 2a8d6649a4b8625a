"""A graph that the CPU provider can run with other rounding, to see how much that matters."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from math import prod

import numpy as np

from qnn_ep.ir.source import ELEMENT_TYPES, SourceGraph, SourceNode, Value, array_value
from qnn_ep.ir.source.builder import GraphBuilder
from qnn_ep.ir.source.kinds import PRODUCTS
from qnn_ep.ir.tensor import FLOAT32, HALF_MAX, Array

# Inputs of the graph, each 0 or 1. They switch on one kind of disturbance.
IN_HALF, UNQUANTIZED, WITHOUT_MASKED = "qnn_ep/half", "qnn_ep/unquantized", "qnn_ep/masked"
_NARROW = "qnn_ep/narrow/"  # Before the name of a tensor.
_ONLY_DIGITS = "qnn_ep/only digits"
_LEAST_NORMAL = 2.0**-14
_LEAST_OPSET = 9  # For Where, and a Max that broadcasts. Few operators changed before it.
# A score below this has had a huge mask added, beside which float32 too loses the score.
_MASKED = -1e6
# Multiplying by this splits a float32 into half precision's 11 bits and the rest (Veltkamp).
_SPLITTER = 2.0**13 + 1
_WEIGHT_STEPS = 127
_MOST_FILTER_WEIGHTS = 1 << 20


def with_rounding(graph: SourceGraph, unit_outputs: Collection[str]) -> SourceGraph:
    """Its outputs are in the same order. Only values between units are rounded, as on the NPU."""
    return _Disturber(graph).run(unit_outputs)


def with_narrowing(graph: SourceGraph) -> SourceGraph:
    """Each float tensor can be held in half precision, range and all. `narrowed` says which are."""
    return _Disturber(graph).narrow()


def narrowed(
    graph: SourceGraph, names: Collection[str], *, only_digits: bool = False
) -> dict[str, Value]:
    """With `only_digits`, they neither overflow nor underflow."""
    chosen = set(names)
    flags = {_NARROW + x: x in chosen for x in _floats(graph)} | {_ONLY_DIGITS: only_digits}
    return {name: array_value(name, np.array(flag)) for name, flag in flags.items()}


def _floats(graph: SourceGraph) -> list[str]:
    values = (graph.values[name] for name in (*graph.inputs, *graph.producers))
    return [
        v.name for v in values if v.dtype is not None and v.dtype.kind == "f" and not v.is_constant
    ]


def _is_filter(weights: Value) -> bool:
    """Such weights are rounded with their product's result: a rounded filter lets more through."""
    is_small = prod(weights.static_shape or ()) <= _MOST_FILTER_WEIGHTS
    return weights.is_constant and weights.dtype == FLOAT32 and is_small


def switches(on: str) -> dict[str, Value]:
    names = IN_HALF, UNQUANTIZED, WITHOUT_MASKED
    return {name: array_value(name, np.array(name == on, FLOAT32)) for name in names}


def _channel_axis(graph: SourceGraph, dequantize: SourceNode) -> int | None:
    """Of the output channels, if these are a product's 8-bit weights with one scale."""
    stored, scale = (graph.values[name] for name in dequantize.inputs[:2])
    product = graph.sole_reader(dequantize.outputs[0])
    if not (product and product.inputs[1:2] == dequantize.outputs and stored.is_constant):
        return None
    if stored.dtype != np.uint8 or not scale.is_constant or scale.tensor.size != 1:
        return None
    axes = {"Conv": 0, "Gemm": 1 - product.attributes.get("transB", 0), "MatMul": 1}
    return axes.get(product.op)


class _Disturber(GraphBuilder):
    def __init__(self, graph: SourceGraph) -> None:
        super().__init__("qnn_ep/rounding", {**graph.values, **switches("")})
        self._graph = graph

    def run(self, unit_outputs: Collection[str]) -> SourceGraph:
        graph = self._graph
        current = {name: self._rounded(name) for name in graph.inputs}
        unquantized: dict[str, str] = {}
        for node in graph.nodes:
            inputs = [current.get(name, name) for name in node.inputs]
            if node.op == "QuantizeLinear":
                inputs[0] = unquantized[node.outputs[0]] = self._rounded(inputs[0])
            self.nodes.append(replace(node, inputs=tuple(inputs)))
            for name in filter(None, node.outputs):
                y = self._without_masked(name, inputs[0]) if node.op == "Softmax" else name
                if node.op != "DequantizeLinear":
                    y = self._rounded(y) if name in unit_outputs else y
                elif source := unquantized.get(node.inputs[0]):
                    y = self._with_residue(node, source)
                elif (axis := _channel_axis(graph, node)) is not None:
                    y = self._rounded_afresh(node, axis)
                current[name] = y
        outputs = tuple(current[name] for name in graph.outputs)
        return self._finished(outputs)

    def narrow(self) -> SourceGraph:
        graph, floats = self._graph, set(_floats(self._graph))
        self.values |= narrowed(graph, ())

        def held(name: str) -> str:
            x = self._held(name)
            x = self.Where(self.Less(self.Abs(x), _LEAST_NORMAL), 0.0, x)
            x = self._to_11_bits(self.Where(_ONLY_DIGITS, self.cast(name, FLOAT32), x))
            return self.Where(_NARROW + name, self.cast(x, np.dtype(self.values[name].dtype)), name)

        current = {name: held(name) for name in graph.inputs if name in floats}
        for node in graph.nodes:
            inputs = [current.get(x, x) for x in node.inputs]
            if node.op in PRODUCTS and _is_filter(graph.values[node.inputs[1]]):
                rounded = self._to_11_bits(inputs[1])
                inputs[1] = self.Where(_NARROW + node.outputs[0], rounded, inputs[1])
            self.nodes.append(replace(node, inputs=tuple(inputs)))
            current |= {name: held(name) for name in node.outputs if name in floats}
        return self._finished(tuple(current.get(name, name) for name in graph.outputs))

    def _finished(self, outputs: tuple[str, ...]) -> SourceGraph:
        opsets = {**self._graph.opsets, "": max(self._graph.opsets.get("", 0), _LEAST_OPSET)}
        return replace(
            self._graph, nodes=self.nodes, values=self.values, outputs=outputs, opsets=opsets
        )

    def _held(self, x: str) -> str:
        return self.Min(self.Max(self.cast(x, FLOAT32), -HALF_MAX), HALF_MAX)

    def _to_11_bits(self, x: str) -> str:
        scaled = self.Mul(x, _SPLITTER)
        return self.Sub(scaled, self.Sub(scaled, x))

    def _plus(self, x: str, error: str, switch: str) -> str:
        """`error` is float32."""
        return self.Add(x, self.cast(self.Mul(error, switch), np.dtype(self.values[x].dtype)))

    def _rounded(self, x: str) -> str:
        """To 11 bits, but with no overflow: that is a fault, which the floor must not excuse."""
        value = self.values[x]
        if value.dtype is None or value.dtype.kind != "f" or value.is_constant:
            return x
        held = self._held(x)
        return self._plus(x, self.Sub(self._to_11_bits(held), held), IN_HALF)

    def _with_residue(self, dequantize: SourceNode, source: str) -> str:
        """With what quantizing `source` has rounded away, though not what it has clipped."""
        y, scale = dequantize.outputs[0], dequantize.inputs[1]
        half_step = self.Mul(self.ReduceMax(self.cast(scale, FLOAT32), keepdims=0), 0.5)
        residue = self.Sub(self.cast(source, FLOAT32), self.cast(y, FLOAT32))
        bounded = self.Min(self.Max(residue, self.Neg(half_step)), half_step)
        return self._plus(y, bounded, UNQUANTIZED)

    def _rounded_afresh(self, dequantize: SourceNode, axis: int) -> str:
        """HTP holds each channel of such weights in 127 steps on either side of zero."""
        graph, y = self._graph, dequantize.outputs[0]
        stored, scale, *zero = (graph.values[name] for name in dequantize.inputs if name)

        def error() -> Array:
            steps = stored.tensor.astype(FLOAT32) - (zero[0].tensor.item() if zero else 0)
            others = tuple(other for other in range(steps.ndim) if other != axis)
            coarser = np.maximum(np.abs(steps).max(others, keepdims=True) / _WEIGHT_STEPS, 1)
            return np.asarray((np.rint(steps / coarser) * coarser - steps) * scale.tensor.item())

        name = f"qnn_ep/error of {y}"
        self.values[name] = Value(name, ELEMENT_TYPES[FLOAT32], FLOAT32, stored.shape, True, error)
        return self._plus(y, name, UNQUANTIZED)

    def _without_masked(self, y: str, scores: str) -> str:
        """Masked keys get no weight. That changes only the meaningless rows in which all are."""
        minus = self.Neg(self.cast(self.Less(self.cast(scores, FLOAT32), _MASKED), FLOAT32))
        return self._plus(y, self.Mul(minus, self.cast(y, FLOAT32)), WITHOUT_MASKED)
