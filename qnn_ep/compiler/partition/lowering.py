"""Lowers a graph unit by unit. A node is supported exactly when this succeeds for it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from qnn_ep.compiler import pipeline
from qnn_ep.compiler.fusions.angles import inexact_angles
from qnn_ep.compiler.fusions.indices import inexact_indices, shifted_boxes
from qnn_ep.compiler.fusions.powers import filter_bank
from qnn_ep.compiler.fusions.scaling import with_scaled
from qnn_ep.compiler.padding.caches import grows_by_value
from qnn_ep.compiler.partition.branches import inline_if, stranded_ifs
from qnn_ep.compiler.partition.building import Declined, UnitBuilder, no_counterpart
from qnn_ep.compiler.partition.plan import Refusal, RefusedAt
from qnn_ep.compiler.partition.probe import Probe
from qnn_ep.compiler.partition.remedies import Remedy, Repair
from qnn_ep.compiler.partition.samples import guessed_operands
from qnn_ep.compiler.quantize.group_qdq import arrival_encoding
from qnn_ep.compiler.registry import NeedsConstant
from qnn_ep.compiler.rewriter import Rejected, Rewriter
from qnn_ep.compiler.unit import Unit
from qnn_ep.errors import Unsupported
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.ops import Op
from qnn_ep.ir.source import SourceGraph, SourceNode, Value
from qnn_ep.ir.tensor import Tensor


@dataclass(eq=False)
class Lowered:
    """A unit as QNN nodes. The graph has its inputs and outputs under their ONNX names."""

    unit: Unit
    graph: Graph
    guessed: tuple[str, ...] = ()  # The model inputs whose elements had to be guessed.
    remedies: frozenset[Remedy] = frozenset()

    def __str__(self) -> str:
        return f"{self.unit.root.op} '{self.unit.root.label}'"


class Lowering:
    """Lowers the units of a graph, one after another.

    A `probe` stands in for what will be known only at run time. A compiled model cannot hold a
    subgraph with weights, so for one it `inlines_branches` of an If.
    """

    def __init__(
        self,
        builder: UnitBuilder,
        rewriter: Rewriter,
        excluded: Mapping[SourceNode, str],
        remedies: Mapping[Remedy, Collection[SourceNode]],
        probe: Probe | None = None,
        *,
        inlines_branches: bool = False,
        exponents: Mapping[str, int] | None = None,
    ) -> None:
        self.graph, self.rewriter, self.probe = builder.graph, rewriter, probe
        self._builder, self._excluded = builder, excluded
        self._remedies, self._inlines_branches = remedies, inlines_branches
        self._exponents = exponents or {}
        self._stranded = stranded_ifs(self.graph) if probe else ()
        self.repairs: list[Repair] = []
        self.is_provisional = False  # See `Plan`.
        self.tensors: dict[str, Tensor] = probe.tensors if probe else {}
        self.lowered: list[Lowered] = []
        self.shape_operands: set[str] = set()  # Computed values that decide another's shape.
        self.refusals: dict[SourceNode, Refusal] = {}

    def run(self) -> Lowering:
        # A fusion must not swallow a node that is kept on the CPU, or that has a remedy.
        untouchable = {
            node
            for node in self.graph.nodes
            if node.provider or node in self._excluded or self._builder.has_user_builder(node)
        }
        units = pipeline.form_units(self.graph, untouchable)
        for unit in with_scaled(self.graph, units, self._exponents, untouchable):
            if not unit.root.provider:
                self._visit(unit)
        return self

    def every_tensor(self) -> dict[str, Tensor]:
        """Also those inside a filter bank, where a repair may cut. Use nothing else afterwards."""
        outer = dict(self.tensors)
        for unit in [item.unit for item in self.lowered if filter_bank(item.unit)]:
            for part in unit.fallback:
                self._visit(part)
        return self.tensors | outer

    def withdraw(self, reasons: Mapping[Lowered, str], stage: RefusedAt) -> None:
        """Leave lowered units to the CPU after all."""
        for item, reason in reasons.items():
            self._refuse(item.unit, stage, reason)
        self.lowered = [item for item in self.lowered if item not in reasons]

    def withdraw_inexact(self) -> None:
        """Leave to the CPU what would round the angle of a Sin or Cos, or an index, beyond use."""
        phases = (item for item in self.lowered if item.unit.steps[-1].op == "Phase")
        exact = {name for item in phases for name in item.graph.outputs}
        folded = {name for name, x in self.tensors.items() if x.is_constant}
        divided = (i.unit for i in self.lowered if i.unit.steps[0].op == "Quotient")
        in_integers = {node for unit in divided for node in unit.members}
        for what, nodes in {
            "a large angle for Sin or Cos": set(inexact_angles(self.graph, exact, folded)),
            "with a large index in float": set(inexact_indices(self.graph, in_integers)),
            "boxes that are shifted by class": set(shifted_boxes(self.graph, self.tensors)),
        }.items():
            reason = f"it computes {what}, which half precision cannot hold"
            units = (item for item in self.lowered if item.unit.root in nodes and item.graph.nodes)
            self.withdraw(dict.fromkeys(units, reason), RefusedAt.PRECISION)

    def in_other_form(self, item: Lowered, remedy: Remedy) -> Lowered:
        """The unit, lowered with `remedy` and with the same outputs. Raises `Unsupported`."""
        remedies, old = item.remedies | {remedy}, item.graph.outputs
        graph = self._lower(item.unit, {}, remedies)
        made = item.graph.producers()
        ties = {y: graph.outputs[name] for name, y in old.items() if y in made}
        copies = [Node(Op.Reshape, (new,), (y,), {}, made[y].origin) for y, new in ties.items()]
        graph = replace(graph, outputs=old, nodes=[*graph.nodes, *copies])
        return replace(item, graph=graph, remedies=remedies)

    def varying_values(self) -> set[str]:
        """The values whose shape, or folded elements, would change with the probe's guesses."""
        found = {name for item in self.lowered for name in item.guessed}
        found |= self.probe.guessed if self.probe else set()
        for item in self.lowered if found else ():
            if not found.isdisjoint(item.graph.inputs):
                for name, y in item.graph.outputs.items():
                    if y.is_constant or self.graph.values[name].static_shape is None:
                        found.add(name)
        return found

    def _refuse(
        self, unit: Unit, stage: RefusedAt, reason: str, cause: SourceNode | None = None
    ) -> None:
        for node in unit.members:
            if node is unit.root:
                self.refusals[node] = Refusal(node, stage, reason, cause)
            else:
                follows = f"it belongs with '{unit.root.label}', which is on the CPU"
                self.refusals[node] = Refusal(node, RefusedAt.FOLLOWS, follows, unit.root)

    def _visit(self, unit: Unit) -> None:
        try:
            item = self._lower_or_guess(unit)
        except Unsupported as error:
            for part in unit.fallback:
                self._visit(part)
            if not unit.fallback:
                self._declined(unit, error)
        except Exception as error:
            error.add_note(f"while lowering {unit.root.op} node '{unit.root.label}'")
            raise
        else:
            self.tensors.update(item.graph.outputs)
            self.lowered.append(item)

    def _lower_or_guess(self, unit: Unit) -> Lowered:
        """A shape or axes that are a model input can be compiled for at run time.

        That is worth it where the model declares the outputs' shapes, which leaves few values.
        """
        named = (r for r, nodes in self._remedies.items() if any(n in nodes for n in unit.members))
        remedies = frozenset(named)
        try:
            return Lowered(unit, self._lower(unit, {}, remedies), (), remedies)
        except NeedsConstant as error:
            name = next((n for n in unit.root.inputs if self.tensors.get(n) is error.tensor), "")
            shapes = [self.graph.values[n].static_shape for n in unit.root.outputs if n]
            if name and None in shapes:
                self.shape_operands.add(name)
            if not self.probe or name not in self.graph.inputs or None in shapes:
                raise
            data = self.tensors.get(unit.root.inputs[0], error.tensor)
            for guess in guessed_operands(error.tensor, data.shape, [s or () for s in shapes]):
                with suppress(Unsupported, ValueError, IndexError):  # The guess may be nonsense.
                    return Lowered(
                        unit, self._lower(unit, {name: guess}, remedies), (name,), remedies
                    )
            raise

    def _declined(self, unit: Unit, error: Unsupported) -> None:
        if isinstance(error, Declined):
            producer = self.graph.producers.get(error.value)
            self._refuse(
                unit, error.stage, str(error), producer if producer in self.refusals else None
            )
        else:
            stage = RefusedAt.VALIDATOR if isinstance(error, Rejected) else RefusedAt.BUILDER
            self._refuse(unit, stage, str(error))

    def _lower(
        self, unit: Unit, guesses: Mapping[str, Tensor], remedies: Collection[Remedy]
    ) -> Graph:
        if unit.root in self._excluded:
            raise Declined(RefusedAt.OPTION, self._excluded[unit.root])
        if unit.root.op == "If" and (self._inlines_branches or unit.root in self._stranded):
            return inline_if(unit.root, self.graph, self._tensor, self._branch, self.rewriter)
        if grows_by_value(self.graph, unit.root):
            total = guesses.get(unit.root.inputs[6]) or self._tensor(unit.root.inputs[6])
            if not total.is_constant:
                raise NeedsConstant("total_sequence_length", total)
        built = self._builder.build(unit, lambda name: guesses.get(name) or self._tensor(name))
        if self.probe:
            self.probe.meet(y for name, y in built.outputs.items() if name in self.graph.resizable)
        return pipeline.finish_unit(built, self.rewriter, remedies)

    def _branch(
        self, body: SourceGraph, outer: Mapping[str, Tensor]
    ) -> tuple[list[Node], list[Tensor]]:
        """The QNN nodes and the output tensors that a subgraph lowers to."""
        builder = self._builder.for_graph(body)
        inner = Lowering(builder, self.rewriter, {}, {}, inlines_branches=True)
        inner.tensors |= outer
        for refusal in inner.run().refusals.values():
            raise Unsupported(f"its branch has {refusal}")
        nodes = [node for item in inner.lowered for node in item.graph.nodes]
        return nodes, list(map(inner._tensor, body.outputs))

    def _tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            value = self.graph.values[name]
            self.tensors[name] = self._arrival(self.probe.resolve(value) if self.probe else value)
        return self.tensors[name]

    def _arrival(self, value: Value) -> Tensor:
        """A value that no lowered node makes: a constant, an input, or a result from the CPU."""
        name, shape = value.name, value.static_shape
        if value.dtype is None:
            raise Declined(RefusedAt.TYPE, no_counterpart(value), name)
        if shape is None:
            known = "unknown" if value.shape is None else [size or "?" for size in value.shape]
            raise Declined(RefusedAt.SHAPE, f"the shape of '{name}' is {known}", name)
        if value.data is not None:
            return Tensor(shape, value.dtype, data=value.data)
        if 0 in shape:
            return Tensor(shape, value.dtype, data=np.zeros(shape, value.dtype))
        encoding = arrival_encoding(self.graph, name) if value.dtype.itemsize <= 2 else None
        return Tensor(shape, value.dtype, encoding)
