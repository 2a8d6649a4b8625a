"""Runs the builders over a graph. A node is supported exactly when this succeeds for it."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress

import numpy as np

from qnn_ep import builders, fusions, rules  # noqa: F401 - they fill the tables read here.
from qnn_ep.errors import Unsupported
from qnn_ep.lowering import Emitter
from qnn_ep.lowering.registry import Builder, NeedsConstant, find_builder
from qnn_ep.options import OpPackage, Options
from qnn_ep.passes.fold_qdq import fold_qdq
from qnn_ep.passes.fuse import fuse
from qnn_ep.passes.legalize import Legalizer, Rejected, check_quirk_names
from qnn_ep.passes.qdq import DEQUANTIZE, QUANTIZE, arrival_encoding, group_qdq
from qnn_ep.passes.raw import raw_integers
from qnn_ep.passes.unit import Unit
from qnn_ep.planner.custom_op import package_builder
from qnn_ep.planner.plan import OFFLOADED, Refusal, Stage
from qnn_ep.planner.probe import Probe
from qnn_ep.planner.samples import guessed_operands
from qnn_ep.qnn.graph import Graph
from qnn_ep.qnn.tensor import Tensor
from qnn_ep.records import plain_record
from qnn_ep.rewrites import check_rewrite_names
from qnn_ep.source import SourceGraph, SourceNode, Value


@plain_record
class Lowered:
    """A unit as QNN nodes. The graph has its inputs and outputs under their ONNX names."""

    unit: Unit
    graph: Graph
    guessed: tuple[str, ...] = ()  # The model inputs whose elements had to be guessed.


class Declined(Unsupported):
    def __init__(self, stage: Stage, reason: str, value: str = "") -> None:
        super().__init__(reason)
        self.stage, self.value = stage, value  # `value` is the one at fault, if any.


def check_pass_names(options: Options) -> None:
    check_quirk_names(options.disable_quirks)
    check_rewrite_names(options.rewrites)


def kept_on_cpu(graph: SourceGraph, options: Options) -> dict[SourceNode, str]:
    """The nodes that the options leave to the CPU provider, each with the reason."""
    kept = {}
    if options.offload_graph_io_quantization and not graph.is_subgraph:
        edges = [n for name in graph.inputs for n in graph.readers[name] if n.op == QUANTIZE]
        edges += [n for y in graph.outputs if (n := graph.producers.get(y)) and n.op == DEQUANTIZE]
        kept = dict.fromkeys(edges, OFFLOADED)
    if options.cpu_nodes:
        exact = set(options.cpu_nodes)
        wild = re.compile("|".join(re.escape(n).replace(r"\*", ".*") for n in exact if "*" in n))
        for node in graph.nodes:
            if any(name in exact or wild.fullmatch(name) for name in (node.label, node.op)):
                kept[node] = "cpu_nodes keeps it on the CPU"
    return kept


class Lowering:
    """Lowers the units of `graph`, one after another.

    A `probe` stands in for what will be known only at run time.
    """

    def __init__(
        self,
        graph: SourceGraph,
        legalizer: Legalizer,
        excluded: Mapping[SourceNode, str],
        packages: Sequence[OpPackage] = (),
        probe: Probe | None = None,
    ) -> None:
        self.graph, self.legalizer, self._excluded = graph, legalizer, excluded
        self._packages, self.probe = {package.op: package for package in packages}, probe
        self.tensors: dict[str, Tensor] = {}
        self.lowered: list[Lowered] = []
        self.shape_operands: set[str] = (
            set()
        )  # Computed values that the shape of another depends on.
        self.refusals: dict[SourceNode, Refusal] = {}

    def run(self) -> Lowering:
        # A fusion must not swallow a node that somebody has made other plans for.
        untouchable = {
            node
            for node in self.graph.nodes
            if node.provider or node in self._excluded or _has_user_builder(node)
        }
        for unit in group_qdq(self.graph, fuse(self.graph, untouchable), untouchable):
            if not unit.root.provider:
                self._visit(unit)
        return self

    def withdraw(self, reasons: Mapping[Lowered, str], stage: Stage) -> None:
        """Leave lowered units to the CPU after all."""
        for item, reason in reasons.items():
            self._refuse(item.unit, stage, reason)
        self.lowered = [item for item in self.lowered if item not in reasons]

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
        self, unit: Unit, stage: Stage, reason: str, cause: SourceNode | None = None
    ) -> None:
        for node in unit.members:
            if node is unit.root:
                self.refusals[node] = Refusal(node, stage, reason, cause)
            else:
                follows = f"it belongs with '{unit.root.label}', which is on the CPU"
                self.refusals[node] = Refusal(node, Stage.FOLLOWS, follows, unit.root)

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
        try:
            return Lowered(unit, self._lower(unit, {}))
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
                    return Lowered(unit, self._lower(unit, {name: guess}), (name,))
            raise

    def _declined(self, unit: Unit, error: Unsupported) -> None:
        if isinstance(error, Declined):
            producer = self.graph.producers.get(error.value)
            self._refuse(
                unit, error.stage, str(error), producer if producer in self.refusals else None
            )
        else:
            stage = Stage.VALIDATOR if isinstance(error, Rejected) else Stage.BUILDER
            self._refuse(unit, stage, str(error))

    def _lower(self, unit: Unit, guesses: Mapping[str, Tensor]) -> Graph:
        if unit.root in self._excluded:
            raise Declined(Stage.OPTION, self._excluded[unit.root])
        chosen = [self._builder_for(step) for step in unit.steps]
        made = {name for node in (*unit.members, *unit.steps) for name in node.outputs}
        reads = [name for node in (*unit.members, *unit.steps) for name in node.reads]
        inputs = {name: self._tensor(name) for name in reads if name not in made} | dict(guesses)
        results: dict[str, Tensor] = {}
        nodes = []
        for step, builder in zip(unit.steps, chosen, strict=True):
            b = Emitter(self.legalizer.target, step)
            b.origin = _origin(unit)
            build_node(b, builder, step, ChainMap(results, inputs))
            nodes += b.nodes
        outputs = {
            name: self._checked(name, results.get(name))
            for node in unit.members
            for name in node.outputs
            if name and self._is_seen_outside(name, unit)
        }
        graph = fold_qdq(Graph(inputs, outputs, nodes), self.legalizer)
        return self.legalizer.legalize(graph)

    def _builder_for(self, node: SourceNode) -> Builder:
        builder = find_builder(node.op, node.domain, node.version)
        if node.op in self._packages and (not builder or builder.builtin):
            return package_builder(self._packages[node.op], node, self.graph)
        if builder:
            return builder
        name = f"{node.domain}.{node.op}".lstrip(".")
        opset = f" in opset {node.version}" if find_builder(node.op, node.domain) else ""
        raise Declined(Stage.NO_BUILDER, f"there is no builder for {name}{opset}")

    def _is_seen_outside(self, name: str, unit: Unit) -> bool:
        if name in self.graph.output_names:
            return True
        return any(reader not in unit.members for reader in self.graph.readers[name])

    def _tensor(self, name: str) -> Tensor:
        if name not in self.tensors:
            value = self.graph.values[name]
            self.tensors[name] = self._arrival(self.probe.resolve(value) if self.probe else value)
        return self.tensors[name]

    def _arrival(self, value: Value) -> Tensor:
        """A value that no lowered node makes: a constant, an input, or a result from the CPU."""
        name, shape = value.name, value.static_shape
        if value.dtype is None:
            raise Declined(Stage.TYPE, _no_counterpart(value), name)
        if shape is None:
            known = "unknown" if value.shape is None else [size or "?" for size in value.shape]
            raise Declined(Stage.SHAPE, f"the shape of '{name}' is {known}", name)
        if value.data is not None:
            return Tensor(shape, value.dtype, data=value.data)
        if 0 in shape:
            return Tensor(shape, value.dtype, data=np.zeros(shape, value.dtype))
        encoding = arrival_encoding(self.graph, name) if value.dtype.itemsize <= 2 else None
        return Tensor(shape, value.dtype, encoding)

    def _checked(self, name: str, tensor: Tensor | None) -> Tensor:
        """An output, once it is seen to be what ONNX Runtime expects."""
        value = self.graph.values[name]
        if tensor is None:
            raise Unsupported(f"the output '{name}' is not supported")
        if value.dtype is None:
            raise Declined(Stage.TYPE, _no_counterpart(value))
        expected = tensor.shape if value.shape is None else value.shape
        fits = len(expected) == tensor.rank and all(
            isinstance(size, str) or size == actual
            for size, actual in zip(expected, tensor.shape, strict=True)
        )
        if tensor.dtype != value.dtype or not fits:
            declared = f"{value.dtype}{list(expected)}"
            raise Unsupported(f"the builder makes {tensor} for '{name}', which is {declared}")
        return tensor


def build_node(
    b: Emitter, builder: Builder, node: SourceNode, tensors: MutableMapping[str, Tensor]
) -> None:
    """Call a builder on the node's inputs in `tensors`, and put its outputs there."""
    inputs = [tensors[name] if name else None for name in node.inputs]
    if not builder.quantized:
        inputs = [raw_integers(b, x) if x and x.encoding else x for x in inputs]
    result = builder.call(b, inputs, node.attributes)
    outputs = result if isinstance(result, tuple | list) else [result]
    if not isinstance(result, Tensor | tuple | list):
        raise TypeError(f"a builder must return a tensor or several, not {type(result).__name__}")
    for name, y in zip(node.outputs, outputs, strict=False):
        if name and y is not None:
            tensors[name] = y


def _has_user_builder(node: SourceNode) -> bool:
    builder = find_builder(node.op, node.domain, node.version)
    return builder is not None and not builder.builtin


def _origin(unit: Unit) -> tuple[str, ...]:
    others = (n for n in unit.members if n is not unit.root and n.op not in (QUANTIZE, DEQUANTIZE))
    return (unit.root.label, *(node.label for node in others))


def _no_counterpart(value: Value) -> str:
    kind = f"has ONNX type {value.element_type}" if value.element_type else "is not a tensor"
    return f"'{value.name}' {kind}, which QNN has no counterpart of"
