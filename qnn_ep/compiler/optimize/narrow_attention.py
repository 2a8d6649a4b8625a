"""Rounds 16-bit keys and values to 8 bits, where attention is mild enough to average that out."""

from __future__ import annotations

from qnn_ep.compiler.quantize.conversions import convert
from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, Pattern, rule
from qnn_ep.compiler.toolkit import Op, Tensor
from qnn_ep.ir.encodings import INT8, INT16, Grid
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.ops import CONTRACTIONS

_WIDENED = Pattern(Op.Convert, "operand", where=lambda node: node.output.dtype == INT16)
# With larger scores, a Softmax magnifies the errors of keys, and averages those of fewer values.
# Coarse weights would hide even that against the float model, but not from the self-check.
_MOST_SCORE_FOR_KEYS, _MOST_SCORE_FOR_VALUES = 64, 16


@rule(
    Pattern(Op.MatMul, "x", _WIDENED), stage=OPTIMIZE, tuned=True,
    condition="Most of the partition's weights have 8 bits or fewer, and the scores "
    "reach at most 64 for keys, and 16 for values.",
)  # fmt: skip
def narrow_attention(b: Editor, node: Node, x: Tensor, operand: Tensor) -> Outputs:
    """Rounds the keys and values of 16-bit attention to 8 bits."""
    is_mild = b.analysis(_attention_products).get(node.output)
    if not is_mild or operand.dtype.itemsize == 1 or not b.analysis(_has_narrow_weights):
        return None
    narrow = convert(b, operand, Grid.symmetric(Grid.of(operand).reach, INT8))
    return b.remake(node, [x, narrow], node.output)


def _attention_products(graph: Graph) -> dict[Tensor, bool]:
    """The results of the products before and after a Softmax, and whether its scores are mild."""
    scores: dict[Tensor, Tensor] = {}  # For each tensor, the product that it comes from.
    normalized: set[Tensor] = set()
    found = {}
    for node in (node for node in graph.nodes if len(node.outputs) == 1):
        y = node.output
        if node.op is Op.MatMul:
            if node.inputs[0] in normalized:
                product = scores[node.inputs[0]]
                found[product] = Grid.of(product).reach <= _MOST_SCORE_FOR_KEYS
                found[y] = Grid.of(product).reach <= _MOST_SCORE_FOR_VALUES
            elif y.encoding:
                scores[y] = y
        elif x := next((x for x in node.inputs if x in scores and x.size == y.size), None):
            scores[y] = scores[x]
            if node.op is Op.Softmax or x in normalized:
                normalized.add(y)
    return found


def _has_narrow_weights(graph: Graph) -> bool:
    """Whether most of them have 8 bits or fewer."""
    operands = (node.inputs[1] for node in graph.nodes if node.op in CONTRACTIONS)
    weights = [w for w in operands if w.is_constant]
    return 2 * sum(w.size for w in weights if w.dtype.itemsize == 1) > sum(w.size for w in weights)
