"""Groups each node with the DequantizeLinear nodes before it and the QuantizeLinear ones after."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from qnn_ep.compiler.quantize.dynamic import group_dynamic
from qnn_ep.compiler.unit import Unit
from qnn_ep.ir.source import FUSED, SourceGraph, SourceNode
from qnn_ep.ir.tensor import Encoding

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"

_NO_ANCHORS = (DEQUANTIZE, "DynamicQuantizeLinear")
_RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
# Quantizers leave these before a QuantizeLinear: for the backend to fuse, or not knowing them.
_TAILS = frozenset({
    "Abs", "Add", "BatchNormalization", "Clip", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid",
    "HardSwish", "LeakyRelu", "Log", "Mish", "Mul", "Neg", "PRelu", "Pow", "Reciprocal", "Relu",
    "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh", *_RESHAPES,
})  # fmt: skip
_LONGEST_TAIL = 8
# Operators that pick among integers, and so keep their encoding: which inputs they pick from.
_PICKS = {
    **dict.fromkeys(_RESHAPES, slice(1)),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth", "Expand", "Tile", "Slice", "Split"), slice(1)),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "MaxPool", "Resize"), slice(1)),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), slice(1)),
    **dict.fromkeys(("Clip", "Concat", "Max", "Min"), slice(None)),
    "Pad": slice(0, 3, 2),
}


def group_qdq(
    graph: SourceGraph, units: list[Unit], untouchable: Collection[SourceNode]
) -> list[Unit]:
    """The units in order, with the Q and DQ nodes that belong to one moved into it."""
    if not any(map(is_about_quantization, graph.nodes)):
        return units
    units = group_dynamic(graph, units, single_nodes(units, untouchable))
    grouping = _Grouping(graph, single_nodes(units, untouchable))
    absorbed: set[SourceNode] = set()
    grouped = []
    for unit in units:
        if unit.root not in absorbed:
            if unit.root.op not in _NO_ANCHORS and unit.root not in untouchable:
                unit = grouping.widen(unit) or _on_real_values(graph, unit) or unit
            grouped.append(unit)
            absorbed.update(node for node in unit.members if node is not unit.root)
    return [unit for unit in grouped if unit.root not in absorbed]


def single_nodes(units: list[Unit], untouchable: Collection[SourceNode]) -> set[SourceNode]:
    return {u.root for u in units if u.steps == (u.root,) and u.root not in untouchable}


def is_about_quantization(node: SourceNode) -> bool:
    return node.op in (QUANTIZE, *_NO_ANCHORS, "QGemm") or node.op.startswith("QLinear")


class _Grouping:
    def __init__(self, graph: SourceGraph, single: Collection[SourceNode]) -> None:
        self._graph, self._single = graph, single

    def widen(self, unit: Unit) -> Unit | None:
        before = self._dequantizers(unit.members)
        if not before:
            return None
        after = self._quantizers(unit.root)
        plain = _joined(unit, before, after)
        if after or not (tail := self._tail(unit.root)):
            return plain
        more, after = self._dequantizers(tail), self._quantizers(tail[-1])
        rest = (*more, *tail, *after)
        fallback = (plain, *map(Unit.of, rest))
        return Unit(unit.root, plain.members + rest, plain.steps + rest, fallback)

    def _is_free(self, node: SourceNode | None, op: str) -> bool:
        if node is None or node.op != op or node not in self._single:
            return False
        return all(self._graph.values[name].is_constant for name in node.inputs[1:] if name)

    def _dequantizers(self, nodes: tuple[SourceNode, ...]) -> tuple[SourceNode, ...]:
        graph = self._graph
        sources = dict.fromkeys(graph.producers.get(n) for node in nodes for n in node.inputs)
        return tuple(
            node
            for node in sources
            if node and self._is_free(node, DEQUANTIZE)
            if graph.sole_reader(node.outputs[0]) in nodes
        )

    def _quantizers(self, node: SourceNode) -> tuple[SourceNode, ...]:
        """Those of each output that is seen in no other way."""
        found: list[SourceNode] = []
        for name in filter(None, node.outputs):
            readers = self._graph.readers[name]
            seen = name in self._graph.output_names
            if not seen and all(self._is_free(reader, QUANTIZE) for reader in readers):
                found += readers
        return tuple(found)

    def _tail(self, node: SourceNode) -> tuple[SourceNode, ...]:
        """The float nodes that lead from `node` to a QuantizeLinear, and read only weights else."""
        tail: list[SourceNode] = []
        while len(node.outputs) == 1 and len(tail) < _LONGEST_TAIL:
            name = node.outputs[0]
            reader = self._graph.sole_reader(name)
            if reader is None or reader.op not in _TAILS or reader not in self._single:
                break
            if not all(other == name or self._is_weight(other) for other in reader.reads):
                break
            tail.append(node := reader)
            if self._quantizers(node):
                return tuple(tail)
        return ()

    def _is_weight(self, name: str) -> bool:
        graph = self._graph
        node = graph.producers.get(name)
        if node and self._is_free(node, DEQUANTIZE) and graph.sole_reader(name):
            name = node.inputs[0]
        return graph.values[name].is_constant


def _joined(unit: Unit, before: tuple[SourceNode, ...], after: tuple[SourceNode, ...]) -> Unit:
    fallback = (*map(Unit.of, before), *unit.fallback, *map(Unit.of, after))
    return Unit(
        unit.root,
        (*before, *unit.members, *after),
        (*before, *unit.steps, *after),
        fallback if unit.fallback else (),
    )


def _picked_from(node: SourceNode) -> tuple[str, ...]:
    """The inputs whose integers are all that the node's outputs hold."""
    if node.op not in _PICKS or node.domain or (node.op == "MaxPool" and any(node.outputs[1:])):
        return ()
    names = tuple(filter(None, node.inputs[_PICKS[node.op]]))
    pads_with_zeros = node.op == "Pad" and node.attributes.get("mode", "constant") == "constant"
    return () if pads_with_zeros and len(names) < 2 else names


def _on_real_values(graph: SourceGraph, unit: Unit) -> Unit | None:
    """The QOperator format moves quantized tensors as integers. Lower that as QDQ would be."""
    node = unit.root
    sources = _picked_from(node) if unit.steps == (node,) else ()
    dtype = graph.values[sources[0]].dtype if sources else None
    if dtype is None or dtype.kind not in "iu" or dtype.itemsize > 2:
        return None
    # The encoding is that of the first run-time input. A table takes that of the result's reader.
    like = next((name for name in sources if not graph.values[name].is_constant), sources[0])
    given = {}
    if graph.values[like].is_constant:
        given["encoding"] = arrival_encoding(graph, node.outputs[0])
    real = {name: f"{name}\0real" for name in (*sources, *node.outputs) if name}
    steps = (
        *(SourceNode("Unwrap", (x, like), (real[x],), given, FUSED) for x in sources),
        replace(
            node,
            inputs=tuple(real.get(x, x) for x in node.inputs),
            outputs=tuple(real.get(y, y) for y in node.outputs),
        ),
        *(SourceNode("Wrap", (real[y], like), (y,), given, FUSED) for y in node.outputs if y),
    )
    return Unit(node, (node,), steps, (unit,))


def arrival_encoding(graph: SourceGraph, name: str) -> Encoding | None:
    """The encoding to declare a value with when it enters a partition: that of a reader."""
    return next(_encodings_read(graph, name), None)


def _encodings_read(graph: SourceGraph, name: str) -> Iterator[Encoding]:
    dtype = graph.values[name].dtype
    pending, seen = [name] if dtype is not None and dtype.kind in "iu" else [], {name}
    while pending:
        name = pending.pop()
        for node in graph.readers[name]:
            if name in _picked_from(node):
                pending += [y for y in node.outputs if y and y not in seen]
                seen.update(node.outputs)
            elif is_about_quantization(node) and name in node.inputs:
                # Each of these operators follows a quantized input with its scale and zero point.
                scale_name, zero_name = (*node.inputs[node.inputs.index(name) + 1 :], "", "")[:2]
                scale, zero = graph.constant(scale_name), graph.constant(zero_name)
                if scale is None or scale.size != 1 or not scale.item() > 0:
                    continue
                if not zero_name or (zero is not None and zero.size == 1):
                    zero_point = 0 if zero is None else int(zero.item())
                    yield Encoding((float(scale.item()),), (zero_point,))
