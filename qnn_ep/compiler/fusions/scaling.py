"""Holds tensors that would overflow half precision at a power of two below their values.

The nodes that make and read them become one unit, so no scaled tensor ever leaves the NPU. The
result is the same whatever the exponents are: only the range in which it is computed moves.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from qnn_ep.compiler.toolkit import Emitter, Tensor, builder
from qnn_ep.compiler.unit import Unit
from qnn_ep.ir.source import DTYPES, FUSED, SourceGraph, SourceNode
from qnn_ep.ir.source.kinds import MOVES, PRODUCTS
from qnn_ep.ir.tensor import FLOAT32

_ALL = slice(None)
# If these operands are scaled, the result is too. It is that to the power of the op's degree.
_OPERANDS = {
    **dict.fromkeys(
        MOVES | {"Abs", "Cast", "CumSum", "LeakyRelu", "Neg", "PRelu", "Relu"}, slice(1)
    ),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"), slice(1)),
    **{f"Reduce{x}": slice(1) for x in ("L1", "L2", "Max", "Mean", "Min", "Sum", "SumSquare")},
    **dict.fromkeys(("Pow", "Resize", "Sqrt"), slice(1)),
    **dict.fromkeys(("Add", "Concat", "Max", "Mean", "Min", "Sub", "Sum"), _ALL),
    "Where": slice(1, None),
}
_DEGREES = {"ReduceSumSquare": 2.0, "Sqrt": 0.5}
# The result of these is the same at any scale of their operands.
_DECISIONS = ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape")
# So it is of these, with epsilon scaled too. Their other operands are a gain and a shift.
_NORMS = frozenset({
    "GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization",
    "Normalize", "RMSNormalization", "SimplifiedLayerNormalization",
})  # fmt: skip
_PRODUCTS = PRODUCTS | {"Div", "MatMulNBits", "Mul"}
_LARGEST_STEP = 12  # Half precision holds a factor of 2 to this power, and its inverse.
_LEAST_WEIGHT = 2.0**-4  # The largest of the weights stays this far from where digits are lost.


def keeps_scale(graph: SourceGraph, step: SourceNode, name: str) -> bool:
    """Whether the step can make or read the tensor without holding it at its true values."""
    if step.op == "Pow" and _degree(graph, step) is None:
        return False
    if step.op == "Cast" and DTYPES.get(step.attributes["to"]) not in (FLOAT32, np.float64):
        return False
    if step.op in (*_DECISIONS, "Log"):
        return name not in step.outputs
    if step.op in _NORMS:
        has_gain = any(step.inputs[1:2])
        return not any(step.outputs[1:]) and (has_gain or name not in step.outputs)
    return step.op in _OPERANDS or step.op in _PRODUCTS


def held_exponents(graph: SourceGraph, given: Mapping[str, int]) -> dict[str, int]:
    """With the tensors that only move scaled elements, such as those that padding adds."""
    exponents = dict(given)
    for node in (node for node in graph.nodes if given and node.op in (*MOVES, "Where")):
        if found := [exponents[x] for x in node.inputs[_OPERANDS[node.op]] if x in exponents]:
            exponents |= {y: max(found) for y in node.outputs if y not in exponents}
    return {name: e for name, e in exponents.items() if name not in graph.output_names}


def with_scaled(
    graph: SourceGraph,
    units: list[Unit],
    exponents: Mapping[str, int],
    fixed: Collection[SourceNode],
) -> list[Unit]:
    """A tensor with an exponent is held at 2 to the minus that. Nodes in `fixed` join no unit."""
    exponents = held_exponents(graph, exponents)
    for name in exponents:
        users = {graph.producers[name], *graph.readers[name]}
        units = _merged(units, users, fixed)
    return [_scaled(graph, unit, exponents) for unit in units]


def _merged(
    units: list[Unit], nodes: Collection[SourceNode], fixed: Collection[SourceNode]
) -> list[Unit]:
    """With one unit for these nodes and all that lies between them."""
    ends = {unit for unit in units if any(node in nodes for node in unit.members)}
    later, made = set(), set[str]()
    for unit in units:
        if unit in ends or any(x in made for node in unit.members for x in node.reads):
            later.add(unit)
            made.update(y for node in unit.members for y in node.outputs)
    between, needed = list[Unit](), set[str]()
    for unit in (unit for unit in reversed(units) if unit in later):
        if unit in ends or any(y in needed for node in unit.members for y in node.outputs):
            between.insert(0, unit)
            needed.update(x for node in unit.members for x in node.reads)
    members = tuple(dict.fromkeys(node for unit in between for node in unit.members))
    if len(between) < 2 or any(node in fixed or node.op == "QuantizeLinear" for node in members):
        return units
    steps = tuple(dict.fromkeys(step for unit in between for step in unit.steps))
    whole = Unit(between[-1].root, members, steps, tuple(between))
    after = later.difference(between)
    others = (unit for unit in units if unit in after)
    return [*(unit for unit in units if unit not in later), whole, *others]


def _scaled(graph: SourceGraph, unit: Unit, exponents: Mapping[str, int]) -> Unit:
    made = (y for step in unit.steps for y in step.outputs if y in exponents)
    inner = {y: exponents[y] for y in made if all(n in unit.members for n in graph.readers[y])}
    if not inner:
        return unit
    return replace(unit, steps=tuple(_Scaler(graph, inner).run(unit.steps)))


def _degree(graph: SourceGraph, step: SourceNode) -> float | None:
    if step.op != "Pow":
        return _DEGREES.get(step.op, 1.0)
    power = graph.values[step.inputs[1]].array if step.inputs[1] in graph.values else None
    return float(power.item()) if power is not None and power.size == 1 and power > 0 else None


class _Scaler:
    def __init__(self, graph: SourceGraph, exponents: Mapping[str, float]) -> None:
        self._graph, self._exponents = graph, dict(exponents)
        self._steps: list[SourceNode] = []
        self._numbers = itertools.count()

    def run(self, steps: Sequence[SourceNode]) -> list[SourceNode]:
        for step in steps:
            scaled = [x for x in (*step.inputs, *step.outputs) if x in self._exponents]
            if not scaled:
                self._steps.append(step)
            elif all(keeps_scale(self._graph, step, name) for name in scaled):
                self._keep_scale(step)
            else:
                self._add(step, [self._at(name, 0) for name in step.inputs], 0)
        return self._steps

    def _of(self, name: str) -> float:
        return self._exponents.get(name, 0)

    def _keep_scale(self, step: SourceNode) -> None:
        inputs, wanted = list(step.inputs), max(map(self._of, step.outputs))
        if step.op in _PRODUCTS:
            return self._product(step, wanted)
        if step.op == "Log":
            self._add(replace(step, outputs=(raw := self._new_name(),)), inputs, 0)
            shift = {"by": self._of(inputs[0]) * math.log(2)}
            return self._steps.append(SourceNode("Shift", (raw,), step.outputs, shift, FUSED))
        if step.op in _NORMS:
            if step.op != "LpNormalization":
                epsilon = step.attributes.get("epsilon", 1e-5) * 4.0 ** -self._of(inputs[0])
                step = replace(step, attributes=step.attributes | {"epsilon": epsilon})
            return self._add(step, [inputs[0], *(self._at(x, wanted) for x in inputs[1:])], wanted)
        places = _OPERANDS.get(step.op, _ALL)
        degree = 0 if step.op in _DECISIONS else _degree(self._graph, step) or 1
        common = max(wanted / (degree or 1), *map(self._of, inputs[places]))
        inputs[places] = [self._at(name, common) for name in inputs[places]]
        return self._add(step, inputs, common * degree)

    def _product(self, step: SourceNode, wanted: float) -> None:
        x, w, *others = step.inputs
        natural = self._of(x) + self._of(w) * (-1 if step.op == "Div" else 1)
        if (missing := wanted - natural) > 0:
            if self._is_constant(x) and step.op != "Div":
                on_w = missing - self._room_in(x, missing)
            elif step.op in ("Div", "MatMulNBits"):
                on_w = 0
            else:
                on_w = self._room_in(w, missing) if self._is_constant(w) else missing // 2
            x, w = self._at(x, self._of(x) + missing - on_w), self._at(w, self._of(w) + on_w)
            natural = wanted
        bias = 3 if step.op == "MatMulNBits" else 0
        others[bias : bias + 1] = [self._at(name, natural) for name in others[bias : bias + 1]]
        self._add(step, [x, w, *others], natural)

    def _is_constant(self, name: str) -> bool:
        return name in self._graph.values and self._graph.values[name].data is not None

    def _room_in(self, weights: str, most: float) -> float:
        largest = float(np.abs(self._graph.values[weights].tensor).max(initial=_LEAST_WEIGHT))
        return min(most, math.floor(math.log2(largest / _LEAST_WEIGHT)))

    def _add(self, step: SourceNode, inputs: Sequence[str], exponent: float) -> None:
        """The step's results come out with `exponent`, and are then brought to their own."""
        raw = [y if not y or self._of(y) == exponent else self._new_name() for y in step.outputs]
        self._steps.append(replace(step, inputs=tuple(inputs), outputs=tuple(raw)))
        for made, y in zip(raw, step.outputs, strict=True):
            if made != y:
                self._times(made, exponent - self._of(y), y)

    def _at(self, name: str, exponent: float) -> str:
        if not name or self._of(name) == exponent:
            return name
        self._times(name, self._of(name) - exponent, result := self._new_name())
        return result

    def _times(self, name: str, exponent: float, result: str) -> None:
        self._steps.append(SourceNode("Scale", (name,), (result,), {"exponent": exponent}, FUSED))

    def _new_name(self) -> str:
        return f"qnn_ep/scaled {next(self._numbers)}"


@builder("Scale", domain=FUSED)
def scale(b: Emitter, x: Tensor, *, exponent: float) -> Tensor:
    count = math.ceil(abs(exponent) / _LARGEST_STEP)
    steps = [math.copysign(_LARGEST_STEP, exponent)] * (count - 1)
    for step in (*steps, exponent - sum(steps)) if x.is_float else ():
        x = b.onnx.Mul(x, b.scalar(2.0**step, like=x))
    return x


@builder("Shift", domain=FUSED)
def shift(b: Emitter, x: Tensor, *, by: float) -> Tensor:
    y: Tensor = b.onnx.Add(x, b.scalar(by, like=x))
    return y
