"""Brings mask constants, such as -3.4e38 and -inf, into half-precision range.

It does so only where nothing downstream can tell one huge value from another. Any other constant
that is out of range is declined by `workarounds.half`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qnn_ep.compiler.fusions.matcher import Match, OnnxPattern, fusion
from qnn_ep.ir.source import DTYPES, FUSED, SourceGraph, SourceNode
from qnn_ep.ir.tensor import HALF_MAX, Array

# From here on a constant stands for infinity: float32 drops any score that is added to it.
MASK_INFINITY = 1e8
_MOVES = frozenset({
    "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad",
    "Reshape", "ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "Tile", "Transpose",
    "Trilu", "Unsqueeze", "Where",
})  # fmt: skip
# A huge operand leaves these as a huge result, or not at all.
CARRIERS = _MOVES | {"Add", "CastLike", "Max", "Min", "Sub", "Sum"}
_SATURATING = frozenset({"Exp", "Sigmoid", "Softmax", "Tanh"})
_COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
# The input that is added to the scores.
_MASK_INPUTS = {
    ("", "Attention"): 3,
    ("com.microsoft", "Attention"): 5,
    ("com.microsoft", "MultiHeadAttention"): 5,
    ("com.microsoft", "GroupQueryAttention"): 10,
}


@fusion(*(OnnxPattern(op, ...) for op in sorted(CARRIERS)))
def mask_operand(match: Match) -> list[SourceNode] | None:
    graph, node = match.graph, match.root
    floats = [name for name in dict.fromkeys(node.reads) if _is_float_constant(graph, name)]
    is_sum = node.op in ("Add", "Sub", "Sum")
    if not (floats or is_sum) or not (is_absorbed(graph, node) or _pads_a_max_pool(graph, node)):
        return None
    steps = saturated_operands(graph, node)
    if not is_sum or next(masks_before(graph.whole, node), None) is None:
        return steps
    # A saturated mask plus a bias is out of range again, if that sum is folded.
    *before, last = steps or [node]
    raw = f"{node.outputs[0]} unsaturated"
    again = SourceNode("Saturate", (raw,), node.outputs, {"only_folded": True}, FUSED)
    return [*before, replace(last, outputs=(raw,)), again]


@fusion(*(OnnxPattern(op, ...) for op in sorted({op for _, op in _MASK_INPUTS})))
def attention_mask(match: Match) -> list[SourceNode] | None:
    node = match.root
    position = _MASK_INPUTS.get((node.domain, node.op))
    if position is None or _shows_scores(node):
        return None
    names = node.inputs[position : position + 1]
    masks = [name for name in names if _is_mask(match.graph.constant(name))]
    return _with_saturated(node, masks, is_fill=True)


@fusion(*(OnnxPattern(op, ...) for op in sorted(_COMPARISONS)))
def mask_comparison(match: Match) -> list[SourceNode] | None:
    """The other side may be a mask that was saturated, so both sides must be."""
    graph, names = match.graph, list(match.root.inputs)
    bounds = (graph.constant(name) for name in names if _is_float_constant(graph, name))
    infinite = any(
        x is not None and x.size and float(abs(x).max()) >= MASK_INFINITY for x in bounds
    )
    return _with_saturated(match.root, names if infinite else [])


@fusion(OnnxPattern("ConstantOfShape", ...))
def mask_fill(match: Match) -> list[SourceNode] | None:
    node = match.root
    if not _is_mask(node.attributes.get("value")) or not is_absorbed(match.graph, node):
        return None
    raw = f"{node.outputs[0]} unsaturated"
    held = SourceNode("Saturate", (raw,), node.outputs, _saturation(match.graph, node), FUSED)
    return [replace(node, outputs=(raw,)), held]


@fusion(OnnxPattern("Mul", "x", "mask"))
def mask_product(match: Match) -> list[SourceNode] | None:
    graph = match.graph
    if not _is_float_constant(graph, match["mask"]) or not is_absorbed(graph, match.root):
        return None
    if not _is_mask(match.constant("mask")):
        return None
    whole = _is_whole(graph.whole, match["x"])
    return match.fused("MaskProduct", "x", "mask", whole=whole, **_saturation(graph, match.root))


def saturated_operands(graph: SourceGraph, node: SourceNode) -> list[SourceNode] | None:
    floats = (name for name in dict.fromkeys(node.reads) if _is_float_constant(graph, name))
    names = [name for name in floats if _is_mask(graph.constant(name))]
    return _with_saturated(node, names, **_saturation(graph, node)) if names else None


def _saturation(graph: SourceGraph, node: SourceNode) -> dict[str, bool]:
    """Only for a Softmax may a smaller mask stand for one that float32 resolves."""
    return {"is_fill": is_absorbed(graph, node, by_softmax=True)}


def _with_saturated(node: SourceNode, names: list[str], **kind: bool) -> list[SourceNode] | None:
    if not names:
        return None
    renamed = {name: f"{name} saturated" for name in names}
    steps = [SourceNode("Saturate", (old,), (new,), kind, FUSED) for old, new in renamed.items()]
    return [*steps, replace(node, inputs=tuple(renamed.get(x, x) for x in node.inputs))]


def _is_float_constant(graph: SourceGraph, name: str) -> bool:
    value = graph.values[name]
    return value.data is not None and value.dtype is not None and value.dtype.kind == "f"


def _is_mask(constant: Array | None) -> bool:
    """Whether some elements are out of range, and clamping them loses no order that matters."""
    if constant is None or constant.dtype.kind != "f":
        return False
    huge = constant[np.abs(constant) > HALF_MAX].astype(np.float64)
    if not huge.size:  # One negative number near the edge would be taken for a huge one.
        low = constant[constant < -HALF_MAX / 2]
        return bool(constant.itemsize > 2 and low.size and low.min() == low.max())
    return bool(np.abs(huge).min() >= MASK_INFINITY or huge.min() == huge.max() < 0)


def is_absorbed(graph: SourceGraph, origin: SourceNode, *, by_softmax: bool = False) -> bool:
    """Whether every path from the node ends in an op that treats all huge values alike."""
    graph, pending, seen = graph.whole, [origin], {origin}
    while pending:
        for name in filter(None, pending.pop().outputs):
            if name in graph.output_names:
                return False
            for reader in graph.readers[name]:
                if by_softmax and reader.op in (_SATURATING | _COMPARISONS) - {"Softmax"}:
                    return False
                if reader in seen or _absorbs(graph, reader, name):
                    continue
                if not _carries(graph, reader, name):
                    return False
                seen.add(reader)
                pending.append(reader)
    return True


def masks_before(graph: SourceGraph, origin: SourceNode) -> Iterator[Array]:
    """The mask constants that reach the node's result."""
    pending, seen = [origin], {origin}
    while pending:
        node = pending.pop()
        if node.op == "ConstantOfShape" and _is_mask(node.attributes.get("value")):
            yield node.attributes["value"]
        for name in node.reads if node.op in CARRIERS | {"Cast", "Mul"} else ():
            if _is_float_constant(graph, name) and _is_mask(graph.constant(name)):
                yield graph.values[name].tensor
            if (maker := graph.producers.get(name)) and maker not in seen:
                seen.add(maker)
                pending.append(maker)


def _shows_scores(attention: SourceNode) -> bool:
    """Whether the scores are an output, with the mask added."""
    return any(attention.outputs[3:]) and attention.attributes.get("qk_matmul_output_mode", 2) == 2


def _absorbs(graph: SourceGraph, node: SourceNode, name: str) -> bool:
    if (position := _MASK_INPUTS.get((node.domain, node.op))) is not None:
        places = [place for place, x in enumerate(node.inputs) if x == name]
        return places == [position] and not _shows_scores(node)
    if node.op in _COMPARISONS:
        bound = _other_operand(graph, node, name)
        return bound is not None and bool(
            np.all((abs(bound) <= 1e4) | (abs(bound) >= MASK_INFINITY))
        )
    if node.op == "Cast":
        return bool(DTYPES.get(node.attributes["to"]) == np.bool_)
    if node.op == "CastLike":
        return node.inputs[0] != name  # Only its type is read.
    return node.op in _SATURATING or node.op in ("Shape", "Size")


def _carries(graph: SourceGraph, node: SourceNode, name: str) -> bool:
    if node.op == "Cast":
        return node.attributes["to"] in DTYPES and DTYPES[node.attributes["to"]].kind == "f"
    if node.op == "CastLike":
        dtype = graph.values[node.outputs[0]].dtype
        return dtype is not None and dtype.kind == "f"
    if node.op in ("Mul", "Div") and (factor := _other_operand(graph, node, name)) is not None:
        sizes = np.abs(factor[factor != 0])
        moderate = bool(np.all((sizes >= 2**-6) & (sizes <= 2**6)))
        return moderate and (node.op == "Mul" or node.inputs[0] == name)
    if node.op in ("Einsum", "MatMul", "Mul"):
        return any(_is_whole(graph, x) for x in node.inputs if x != name)
    return node.op in CARRIERS or node.op in ("Neg", "ReduceMax", "ReduceMin")


def _other_operand(graph: SourceGraph, node: SourceNode, name: str) -> Array | None:
    other = node.other_input(name)
    if (cast := graph.producers.get(other)) and cast.op == "CastLike":
        other = cast.inputs[0] if _carries(graph, cast, other) else other
    constant = graph.constant(other)
    return None if constant is None else constant.astype(np.float64)


def _is_whole(graph: SourceGraph, name: str, depth: int = 8) -> bool:
    """Whether a value is known to hold whole numbers only."""
    value, node = graph.values[name], graph.producers.get(name)
    if value.dtype is not None and value.dtype.kind != "f":
        return True
    if (constant := value.array) is not None:
        return np.array_equal(constant, np.rint(constant))
    if node and node.op == "ConstantOfShape":
        return bool(np.all(node.attributes.get("value", 0) % 1 == 0))
    if node is None or not depth or node.op not in CARRIERS | {"Cast", "Mul", "Neg"}:
        return False
    return all(_is_whole(graph, x, depth - 1) for x in node.reads)


def _pads_a_max_pool(graph: SourceGraph, node: SourceNode) -> bool:
    """Whether this is a negative padding of which no window of the pool sees nothing else."""
    pool = graph.whole.sole_reader(node.outputs[0])
    if node.op != "Pad" or len(node.reads) != 3 or pool is None or pool.op != "MaxPool":
        return False
    pads, value = (graph.constant(name) for name in node.inputs[1:3])
    if pads is None or value is None or not np.all(value < 0):
        return False
    window, pairs = pool.attributes, pads.reshape(2, -1)
    plain = not any(window.get("pads", ())) and max(window.get("dilations", (1,))) == 1
    plain &= not window.get("ceil_mode") and window.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    return plain and bool(np.all(pairs < (1, 1, *window["kernel_shape"])))
