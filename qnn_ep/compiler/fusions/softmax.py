"""What exporters spell out around a Softmax: its normalizer, a mask, and a test for NaN."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.fusions.algebra import MOVES, is_float, softmax_axis
from qnn_ep.compiler.fusions.masks import masks_before, saturated_operands
from qnn_ep.compiler.fusions.matcher import Match, OneOf, fusion
from qnn_ep.compiler.fusions.matcher import OnnxPattern as P
from qnn_ep.compiler.toolkit.attention import RESOLVED_MASK
from qnn_ep.ir.source import FUSED, SourceGraph, SourceNode

# A positive number under the second is more likely a factor of the scores.
_LEAST_MASK, _LEAST_SUBTRACTED = 100, 1000
_TERMS = P("Exp", "x")
_SUM = OneOf(P("ReduceSum", _TERMS, name="sum"), P("ReduceSum", _TERMS, "axes", name="sum"))


@fusion(P("Log", _SUM))
def log_sum_exp(match: Match) -> list[SourceNode]:
    """Spelled out, it overflows half precision."""
    total = match.node("sum")
    inputs = (match["x"], *total.inputs[1:])
    return [SourceNode("ReduceLogSumExp", inputs, match.root.outputs, total.attributes)]


@fusion(P("Add", "scores", "mask"))
def masked_scores(match: Match) -> list[SourceNode] | None:
    """Half precision adds a mask differently from float32, which shows if all keys are masked."""
    graph = match.graph.whole
    softmax = graph.sole_reader(match.root.outputs[0])
    if not softmax or _mask_of(graph, softmax) != match["mask"]:
        return None
    if next(masks_before(graph, match.root), None) is None:
        if any(reader.op == "IsNaN" for reader in graph.readers[softmax.outputs[0]]):
            return None  # The guard needs an infinite mask from outside to stay infinite.
    elif not graph.values[match["mask"]].is_constant:
        return None  # Saturated, a huge mask swamps the usual scores, as it does in float32.
    steps = saturated_operands(match.graph, match.root)
    *before, last = steps or [match.root]
    inputs = match["scores"], last.other_input(match["scores"])
    return [*before, SourceNode("WithMask", inputs, last.outputs, {}, FUSED)]


@fusion(P("Add", "scores", "mask"), P("Sub", "scores", "mask"))
def resolved_mask(match: Match) -> list[SourceNode] | None:
    """Float32 keeps the scores beside a mask such as -10,000, so a row of those is taken off."""
    graph, root = match.graph.whole, match.root
    if (axis := softmax_axis(graph, root)) is None or not _is_resolved_mask(graph, match["mask"]):
        return None
    if _is_resolved_mask(graph, match["scores"]):
        return None  # The sum of two masks is levelled where it meets the scores.
    has_huge = any(np.abs(x).max() >= RESOLVED_MASK for x in masks_before(graph, root))
    kind = {"axis": axis, "sign": -1 if root.op == "Sub" else 1, "has_huge": has_huge}
    level = f"{root.outputs[0]}/mask"
    return [
        SourceNode("Levelled", (match["mask"],), (level,), kind, FUSED),
        SourceNode("Add", (match["scores"], level), root.outputs),
    ]


def _is_resolved_mask(graph: SourceGraph, name: str, depth: int = 12) -> bool:
    """Whether a number that would cost a score its digits, but not all of them, fills a value."""
    if not is_float(graph, name):
        return False
    if (constant := graph.constant(name)) is not None:
        sizes = np.abs(constant[constant != 0], dtype=np.float64)
        least = _LEAST_MASK if (constant < 0).any() else _LEAST_SUBTRACTED
        return bool(sizes.size and least <= sizes.min() == sizes.max() < RESOLVED_MASK)
    node = graph.producers.get(name)
    if node is None or not depth or node.op not in MOVES | {"Add", "Mul", "Neg", "Sub", "Where"}:
        return False
    if node.op in ("Add", "Sub"):
        return all(_is_resolved_mask(graph, x, depth - 1) for x in node.inputs)
    return any(_is_resolved_mask(graph, x, depth - 1) for x in node.reads)


def _mask_of(graph: SourceGraph, softmax: SourceNode) -> str | None:
    """What is added to the result of a matrix product, just before a Softmax on the last axis."""
    if softmax.op != "Softmax":
        return None
    total, shape = graph.producers.get(softmax.inputs[0]), graph.values[softmax.inputs[0]].shape
    axis = softmax.attributes.get("axis", -1 if softmax.version >= 13 else 1)
    if not total or total.op != "Add" or axis not in (-1, len(shape or ()) - 1):
        return None
    others = [name for name in total.inputs if not _is_product(graph, name)]
    return others[0] if len(others) == 1 else None


def _is_product(graph: SourceGraph, name: str) -> bool:
    """Of two run-time operands, and perhaps scaled or reshaped since."""
    while (node := graph.producers.get(name)) and node.op in ("Div", "Mul", "Reshape", "Tanh"):
        name = next((x for x in node.inputs if not graph.values[x].is_constant), "")
    if not node or node.op not in ("Einsum", "MatMul"):
        return False
    return not any(graph.values[x].is_constant for x in node.inputs)


@fusion(P("IsNaN", "x"))
def nan_guard(match: Match) -> list[SourceNode] | None:
    """PyTorch exports one after the Softmax of masked attention."""
    graph, x, result = match.graph, match["x"], match.root.outputs
    producer = graph.whole.producers.get(x)
    if producer and producer.op == "DequantizeLinear":
        return match.fused("NeverNan", "x")
    if not producer or producer.op != "Softmax":
        return None
    if mask := _mask_of(graph.whole, producer):
        fills = list(masks_before(graph.whole, graph.whole.producers[producer.inputs[0]]))
        if mask in graph.values and fills and all(np.isinf(x.min()) for x in fills):
            held = f"{result[0]}/mask"
            return [
                SourceNode("Saturate", (mask,), (held,), {}, FUSED),
                SourceNode("AllMasked", (x, held), result, {}, FUSED),
            ]
    # A probability is never infinite or large, so on any backend only NaN differs from itself.
    same = f"{result[0]}/same"
    return [SourceNode("Equal", (x, x), (same,)), SourceNode("Not", (same,), result)]
