"""What the CPU provider makes of one run of a partition, and the judging of another result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from qnn_ep.compiler.quantize.dynamic import group_dynamic
from qnn_ep.compiler.quantize.group_qdq import is_about_quantization
from qnn_ep.compiler.unit import Unit
from qnn_ep.ir.source import SourceGraph, Value
from qnn_ep.ir.source.cpu import CpuGraph
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.check import rounding
from qnn_ep.provider.check.criterion import Floors, Output


class Reference:
    """`unit_outputs` are the values that the NPU rounds. `is_mask` asks about an output."""

    def __init__(
        self,
        graph: SourceGraph,
        values: Mapping[str, Value],
        unit_outputs: Collection[str],
        is_mask: Callable[[str], bool],
    ) -> None:
        self.graph, self.values = graph, values
        self.unit_outputs, self.is_mask = unit_outputs, is_mask
        self._exact = _without_needless_rounding(graph)
        self.expected = CpuGraph(self._exact).run(values)
        self._by_switch: dict[str, Mapping[str, Array]] = {}

    @property
    def says_nothing(self) -> bool:
        """As when the inputs were not initialized."""
        return all(
            y.size and y.dtype.kind == "f" and np.isnan(y).all() for y in self.expected.values()
        )

    def problem(self, actual: Mapping[str, Array]) -> str | None:
        """What is wrong with the first output that is, in words."""
        for name, want in self.expected.items():
            if name in actual and (problem := self._problem(name, want, actual[name])):
                return f"'{name}' {problem}"
        return None

    def sqnr_db(self, actual: Mapping[str, Array]) -> float:
        """Of the worst output."""
        names = (name for name in self.expected if not self._is_exact(name))
        return min((self._output(n).deviation(actual[n]).sqnr_db for n in names), default=np.inf)

    def _problem(self, name: str, want: Array, got: Array) -> str | None:
        if want.shape != got.shape:
            return f"has shape {list(got.shape)}, and {list(want.shape)} on the CPU provider"
        if not self._is_exact(name):
            return self._output(name).problem(got, lambda: self._floors(name))
        if (differs := want != got).any():
            first = f"first {got[differs][0]} for {want[differs][0]}"
            return (
                f"differs from the CPU provider in {differs.sum()} of {want.size} elements, {first}"
            )
        return None

    def _is_exact(self, name: str) -> bool:
        return self.expected[name].dtype.kind != "f" and name not in self._quantized

    def _output(self, name: str) -> Output:
        want = self.expected[name]
        is_mask = want.dtype.kind == "f" and self.is_mask(name)
        return Output(want, is_quantized=name in self._quantized, is_mask=is_mask)

    @cached_property
    def _quantized(self) -> set[str]:
        """The integers that a quantizing op made, also by way of other ops on such integers."""
        found: set[str] = set()
        for node in self._exact.nodes:
            if is_about_quantization(node) or not found.isdisjoint(node.inputs):
                types = ((y, self._exact.values[y].dtype) for y in node.outputs if y)
                found.update(y for y, t in types if t and t.kind in "iu" and t.itemsize <= 2)
        return found

    def _floors(self, name: str) -> Floors:
        want, is_defined = self.expected[name], np.ones(self.expected[name].shape, bool)
        if any(node.op == "Softmax" for node in self.graph.nodes):
            unmasked = self._disturbed(rounding.WITHOUT_MASKED)[name]
            same = (unmasked == want) | ~np.isfinite(unmasked)  # A division by 0 is no masked row.
            is_defined = same if same.any() else is_defined
        in_half = self._disturbed(rounding.IN_HALF)[name]
        unquantized = self._disturbed(rounding.UNQUANTIZED)[name] if self._quantized else None
        return Floors(in_half, unquantized, is_defined)

    @cached_property
    def _rounding(self) -> tuple[CpuGraph, Mapping[str, Value]]:
        graph = rounding.with_rounding(self._exact, self.unit_outputs)
        return CpuGraph(graph), {**graph.values, **self.values}

    def _disturbed(self, switch: str) -> Mapping[str, Array]:
        if switch not in self._by_switch:
            self._by_switch[switch] = self._run_disturbed(switch)
        return self._by_switch[switch]

    def _run_disturbed(self, switch: str) -> Mapping[str, Array]:
        try:
            on_cpu, values = self._rounding
            results = on_cpu.run({**values, **rounding.switches(switch)})
        except Exception:  # Rounding can turn an index or a size into one that is not valid.
            return self.expected
        pairs = zip(self.expected.items(), results.values(), strict=True)
        return {name: got if got.shape == want.shape else want for (name, want), got in pairs}


def _without_needless_rounding(graph: SourceGraph) -> SourceGraph:
    """The CPU provider rounds some activations to 8 bits where the NPU keeps them in float."""
    units = group_dynamic(graph, [Unit.of(node) for node in graph.nodes], set(graph.nodes))
    nodes, values = [], dict(graph.values)
    for step in (step for unit in units for step in unit.steps):
        is_rounding = step.op == "MatMulNBits"
        exact = {**step.attributes, "accuracy_level": 0}
        nodes.append(replace(step, attributes=exact) if is_rounding else step)
        for name in (y for y in step.outputs if y and y not in values):  # Dequantized weights.
            values[name] = replace(values[step.inputs[1]], name=name, is_constant=False, data=None)
    return replace(graph, nodes=nodes, values=values)
