"""Tells a near tie that fell the other way from a wrong result.

An ArgMax or a comparison can turn one rounding error into a wholly different output. So the NPU is
asked for what those nodes read, and the CPU provider then decides on the same numbers.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from qnn_ep.compiler.quantize.group_qdq import DEQUANTIZE
from qnn_ep.ir.source import DTYPES, SourceGraph, SourceNode, array_value
from qnn_ep.ir.tensor import FLOAT16, HALF_MAX, Array
from qnn_ep.provider.check.reference import Reference

# One tie changes one element of these. If many change, precision was lost.
_BY_ELEMENT = frozenset({
    "Cast", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round",
    "Sign",
})  # fmt: skip
_OTHERS = frozenset({"ArgMax", "ArgMin", "Hardmax", "Shrink", "ThresholdedRelu", "TopK"})
_MOST_FLIPPED = 0.1
_DECIDED, _UNFORCED = "qnn_ep/on the NPU/", "qnn_ep/unforced/"


def _is_decision(graph: SourceGraph, node: SourceNode) -> bool:
    if node.op == "Cast" and DTYPES.get(node.attributes["to"], FLOAT16).kind == "f":
        return False
    if node.op == "MaxPool":
        return any(node.outputs[1:])
    return node.op in _BY_ELEMENT or node.op in _OTHERS


class Ties:
    def __init__(self, reference: Reference) -> None:
        self._reference, graph = reference, reference.graph
        self._decisions = [
            node
            for node in graph.nodes
            if _is_decision(graph, node) and any(map(self._is_inexact, node.reads))
        ]
        # A quantized operand is taken as integers, which leave the NPU unchanged.
        self._sources = {
            name: maker.inputs[0] if maker and maker.op == DEQUANTIZE else name
            for node in self._decisions
            for name in filter(self._is_inexact, node.reads)
            for maker in [graph.producers.get(name)]
        }
        computed = (name for name in self._sources.values() if name in graph.producers)
        # What the NPU must hand out besides.
        self.exposed = tuple(n for n in dict.fromkeys(computed) if n not in graph.output_names)

    def __bool__(self) -> bool:
        return bool(self._decisions)

    def _is_inexact(self, name: str) -> bool:
        value = self._reference.graph.values[name]
        return value.dtype is not None and value.dtype.kind == "f" and not value.is_constant

    def problem(self, actual: Mapping[str, Array]) -> str | None:
        """What is wrong with the outputs and the `exposed` values, given the NPU's decisions."""
        plain, graph = self._reference, self._reference.graph
        forced = {}
        for name in {name for node in self._decisions for name in node.reads}:
            source = self._sources.get(name, name)
            if source in actual:
                forced[name] = actual[source]
            elif source not in graph.producers:
                forced[name] = _in_half(plain.values[source].tensor)
        given = {_DECIDED + n: array_value(_DECIDED + n, array) for n, array in forced.items()}
        values = {**graph.values, **given}

        nodes, pairs = [], {}
        for node in graph.nodes:
            if node not in self._decisions:
                nodes.append(node)
                continue
            inputs = [_DECIDED + name if name in forced else name for name in node.inputs]
            for place, name in enumerate(node.inputs):
                if self._sources.get(name, name) != name:
                    maker, real = graph.producers[name], f"{_DECIDED}{len(nodes)}"
                    stored = inputs[place], *maker.inputs[1:]
                    nodes.append(replace(maker, inputs=stored, outputs=(real,)))
                    values[real], inputs[place] = replace(graph.values[name], name=real), real
            nodes.append(replace(node, inputs=tuple(inputs)))
            if node.op in _BY_ELEMENT:
                y, unforced = node.outputs[0], _UNFORCED + node.outputs[0]
                nodes.append(replace(node, outputs=(unforced,)))
                values[unforced], pairs[y] = replace(graph.values[y], name=unforced), unforced
        outputs = tuple(dict.fromkeys((*graph.outputs, *self.exposed, *pairs, *pairs.values())))
        decided = Reference(
            replace(graph, nodes=nodes, values=values, outputs=outputs),
            {**plain.values, **given},
            plain.unit_outputs,
        )
        for y, unforced in pairs.items():
            flipped = decided.expected[y] != decided.expected[unforced]
            if flipped.sum() > max(1, _MOST_FLIPPED * flipped.size):
                return plain.problem(actual)
        return decided.problem(actual)


def _in_half(array: Array) -> Array:
    if array.dtype.kind != "f":
        return array
    with np.errstate(over="ignore"):
        return np.where(np.abs(array) <= HALF_MAX, array.astype(FLOAT16), array).astype(array.dtype)
