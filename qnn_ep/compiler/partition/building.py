"""Calls the builders of one unit, and holds their results to what the model declares."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence

from qnn_ep.compiler.partition.custom_op import package_builder
from qnn_ep.compiler.partition.plan import RefusedAt
from qnn_ep.compiler.quantize.group_qdq import DEQUANTIZE, QUANTIZE
from qnn_ep.compiler.quantize.raw import raw_integers
from qnn_ep.compiler.registry import Builder, find_builder
from qnn_ep.compiler.toolkit import Emitter
from qnn_ep.compiler.unit import Unit
from qnn_ep.errors import Unsupported
from qnn_ep.ir.graph import Graph
from qnn_ep.ir.source import SourceGraph, SourceNode, Value
from qnn_ep.ir.target import Target
from qnn_ep.ir.tensor import Tensor
from qnn_ep.options import OpPackage


class Declined(Unsupported):
    def __init__(self, stage: RefusedAt, reason: str, value: str = "") -> None:
        super().__init__(reason)
        self.stage, self.value = stage, value  # `value` is the one at fault, if any.


class UnitBuilder:
    def __init__(
        self,
        graph: SourceGraph,
        target: Target,
        users: Sequence[Builder],
        packages: Sequence[OpPackage],
    ) -> None:
        self.graph, self._target, self._users = graph, target, users
        self._packages = {package.op: package for package in packages}

    def for_graph(self, graph: SourceGraph) -> UnitBuilder:
        return UnitBuilder(graph, self._target, self._users, list(self._packages.values()))

    def has_user_builder(self, node: SourceNode) -> bool:
        builder = find_builder(self._users, node.op, node.domain, node.version)
        return builder is not None and not builder.builtin

    def build(self, unit: Unit, tensor_of: Callable[[str], Tensor]) -> Graph:
        """`tensor_of` gives the values that the unit reads from outside."""
        chosen = [self._builder_for(step) for step in unit.steps]
        made = {name for node in (*unit.members, *unit.steps) for name in node.outputs}
        reads = [name for node in (*unit.members, *unit.steps) for name in node.reads]
        inputs = {name: tensor_of(name) for name in reads if name not in made}
        results: dict[str, Tensor] = {}
        nodes = []
        for step, builder in zip(unit.steps, chosen, strict=True):
            b = Emitter(self._target, step, self._users)
            b.origin = _origin(unit)
            _build_node(b, builder, step, ChainMap(results, inputs))
            nodes += b.nodes
        outputs = {
            name: self._checked(name, results.get(name))
            for node in unit.members
            for name in node.outputs
            if name and self._is_seen_outside(name, unit)
        }
        return Graph(inputs, outputs, nodes)

    def _builder_for(self, node: SourceNode) -> Builder:
        builder = find_builder(self._users, node.op, node.domain, node.version)
        if node.op in self._packages and (not builder or builder.builtin):
            return package_builder(self._packages[node.op], node, self.graph)
        if builder:
            return builder
        name = f"{node.domain}.{node.op}".lstrip(".")
        opset = (
            f" in opset {node.version}" if find_builder(self._users, node.op, node.domain) else ""
        )
        raise Declined(RefusedAt.NO_BUILDER, f"there is no builder for {name}{opset}")

    def _is_seen_outside(self, name: str, unit: Unit) -> bool:
        if name in self.graph.output_names:
            return True
        return any(reader not in unit.members for reader in self.graph.readers[name])

    def _checked(self, name: str, tensor: Tensor | None) -> Tensor:
        """The output, after checking it against what ONNX Runtime expects."""
        value = self.graph.values[name]
        if tensor is None:
            raise Unsupported(f"the output '{name}' is not supported")
        if value.dtype is None:
            raise Declined(RefusedAt.TYPE, no_counterpart(value))
        expected = tensor.shape if value.shape is None else value.shape
        may_be_stale = value.static_shape is not None and name in self.graph.resizable
        fits = len(expected) == tensor.rank and all(
            isinstance(size, str) or size == actual or may_be_stale
            for size, actual in zip(expected, tensor.shape, strict=True)
        )
        if tensor.dtype != value.dtype or not fits:
            declared = f"{value.dtype}{list(expected)}"
            raise Unsupported(f"the builder makes {tensor} for '{name}', which is {declared}")
        return tensor


def _build_node(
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


def _origin(unit: Unit) -> tuple[str, ...]:
    others = (n for n in unit.members if n is not unit.root and n.op not in (QUANTIZE, DEQUANTIZE))
    return (unit.root.label, *(node.label for node in others))


def no_counterpart(value: Value) -> str:
    kind = f"has ONNX type {value.element_type}" if value.element_type else "is not a tensor"
    return f"'{value.name}' {kind}, which QNN has no counterpart of"
