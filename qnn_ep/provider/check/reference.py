"""What the CPU provider makes of one run of a partition, and the judging of another result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from qnn_ep._util.text import shortened
from qnn_ep.compiler.fusions.masks import is_absorbed
from qnn_ep.compiler.quantize.dynamic import group_dynamic
from qnn_ep.compiler.quantize.group_qdq import is_about_quantization
from qnn_ep.compiler.unit import Unit
from qnn_ep.ir.source import SourceGraph, SourceNode, Value
from qnn_ep.ir.source.builder import GraphBuilder
from qnn_ep.ir.source.cpu import ORT_ERRORS, CpuGraph, RunFailed
from qnn_ep.ir.tensor import FLOAT32, Array
from qnn_ep.provider.check import rounding
from qnn_ep.provider.check.criterion import FEW_NUMBERS, Floors, Output
from qnn_ep.provider.check.indices import lookups
from qnn_ep.provider.check.probabilities import probability_makers
from qnn_ep.provider.check.survey import Survey, survey

# To these, a probability near zero matters at its own scale.
_MAGNIFYING = ("Div", "Log", "Pow", "Reciprocal", "Sqrt")
# Shuffled features can give huge outputs that real ones never do, so in float they count as this.
_SHUFFLES, _MOST_EXCUSED = 2, 1.0
_MOST_FLIPPED = 0.02  # Of the integers in an output, near ties may change this share.


def between_units(graph: SourceGraph, units: Iterable[Sequence[SourceNode]]) -> set[str]:
    """The results that leave their unit, and so are rounded as tensors of their own."""
    found = set()
    for members in map(set, units):
        for name in (y for node in members for y in node.outputs if y):
            if name in graph.output_names or not members.issuperset(graph.readers[name]):
                found.add(name)
    return found


class Reference:
    """`unit_outputs` are the values that the NPU rounds."""

    def __init__(
        self, graph: SourceGraph, values: Mapping[str, Value], unit_outputs: Collection[str] = ()
    ) -> None:
        self.graph, self.values, self.unit_outputs = graph, values, unit_outputs
        self._exact = _without_needless_rounding(graph)
        self.expected = CpuGraph(self._exact).run(values)
        self.lookups = lookups(graph)
        shaped = {each.data for each in self.lookups}
        self._survey = cache(partial(survey, self._exact, values, shaped))
        self._by_switch: dict[str, Mapping[str, Array]] = {}
        self._outputs: dict[str, Output] = {}

    @property
    def survey(self) -> Survey:
        return self._survey()

    @property
    def is_quantized(self) -> bool:
        return bool(self._quantized)

    def is_mask(self, name: str) -> bool:
        """Whether all its huge values mean the same to whatever reads them."""
        return is_absorbed(self.graph, SourceNode("", (), (name,)))

    def suffers_from(
        self, names: Collection[str], least_db: float, *, only_digits: bool = False
    ) -> bool:
        """Whether an output falls under `least_db` with these tensors alone in half precision."""
        try:
            on_cpu, values = self._narrowing
            flags = rounding.narrowed(self._exact, names, only_digits=only_digits)
            results = on_cpu.run({**values, **flags})
        except ORT_ERRORS as error:  # It may have turned an index or a size into a bad one.
            return isinstance(error, RunFailed)
        for (name, want), got in zip(self.expected.items(), results.values(), strict=True):
            if got.shape != want.shape:
                return True
            if self._is_exact(name):
                if (got != want).sum() > _MOST_FLIPPED * want.size:
                    return True
            elif self._output(name).is_under(got, least_db):
                return True
        return False

    def floor_db(self) -> float:
        """What rounding alone leaves of the worst output."""
        return self.sqnr_db(self._disturbed(rounding.IN_HALF))

    @cached_property
    def _narrowing(self) -> tuple[CpuGraph, Mapping[str, Value]]:
        graph = rounding.with_narrowing(self._exact)
        return CpuGraph(graph), {**graph.values, **self.values}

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
                return f"'{shortened(name)}' {problem}"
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
        if name not in self._outputs:
            want, makers = self.expected[name], self._probabilities_in(name)
            most = np.inf if self.is_quantized else _MOST_EXCUSED
            usual = cache(partial(_usual_size, self._exact, self.values, name, most))
            self._outputs[name] = Output(
                want,
                is_quantized=name in self._quantized,
                is_mask=want.dtype.kind == "f" and self.is_mask(name),
                has_probabilities=bool(makers),
                # All of a Softmax has a scale of its own, since it adds up to 1.
                is_probability=bool(makers) and self.graph.producers[name].op != "Softmax",
                terms=partial(_largest, self._survey),
                usual_size=usual if want.size < FEW_NUMBERS and want.dtype.kind == "f" else None,
            )
        return self._outputs[name]

    def _probabilities_in(self, name: str) -> list[SourceNode]:
        """The nodes that make them, if they reach this output unchanged."""
        graph = self.graph
        if any(reader.op in _MAGNIFYING for reader in graph.whole.readers[name]):
            return []
        is_float = self.expected[name].dtype.kind == "f"
        return probability_makers(name, graph.producers) if is_float else []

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


def _largest(surveyed: Callable[[], Survey]) -> float:
    return max(map(surveyed().largest, surveyed().ranges), default=1.0)


def _usual_size(graph: SourceGraph, values: Mapping[str, Value], name: str, most: float) -> float:
    """The magnitude of an output for inputs with the same elements in other orders."""
    fed = [x for x in graph.inputs if graph.readers[x] and not graph.values[x].is_constant]
    on_cpu, size = CpuGraph(graph), 0.0
    for seed in range(_SHUFFLES):
        shuffled = {x: _shuffled(values[x], seed) for x in fed}
        with suppress(*ORT_ERRORS):  # An input may hold a shape.
            found = np.abs(on_cpu.run({**values, **shuffled})[name])
            size = float(found.max(initial=size, where=np.isfinite(found)))
    return min(size, most)


def _shuffled(value: Value, seed: int) -> Value:
    if (array := value.array) is None:
        return value
    elements = np.random.default_rng(seed).permutation(array.ravel())
    return replace(value, data=elements.reshape(array.shape))


def _without_needless_rounding(graph: SourceGraph) -> SourceGraph:
    """The CPU provider rounds some activations to 8 bits where the NPU keeps them in float."""
    units = group_dynamic(graph, [Unit.of(node) for node in graph.nodes], set(graph.nodes))
    builder = GraphBuilder("qnn_ep/reference", graph.values)
    for step in (step for unit in units for step in unit.steps):
        if step.op == "DequantizeLinear" and step.outputs[0] not in graph.values:
            # These weights are spelled out, since before opset 13 the op has no axis.
            stored, scale, zero = step.inputs
            real = builder.cast(stored, FLOAT32)
            real = builder.Sub(real, builder.cast(zero, FLOAT32)) if zero else real
            step = SourceNode("Mul", (real, scale), step.outputs)
            builder.values[step.outputs[0]] = replace(builder.values[real], name=step.outputs[0])
        elif step.op == "MatMulNBits":
            step = replace(step, attributes={**step.attributes, "accuracy_level": 0})
        builder.nodes.append(step)
    return replace(graph, nodes=builder.nodes, values=builder.values)
