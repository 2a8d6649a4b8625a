"""Short chains of nodes whose result fits half precision, while a value on the way does not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import log2

from qnn_ep.compiler.fusions.algebra import (
    MOVES,
    RESHAPES,
    Algebra,
    is_float,
    is_single,
    number,
    orders,
    scaling,
    softmax_axis,
)
from qnn_ep.compiler.fusions.indices import index_count
from qnn_ep.ir.source import FUSED, SourceGraph, SourceNode

_LEAST_FACTOR = 2.0**-5  # A smaller one is shared, so that neither operand underflows.
_LARGE_BIAS = 32  # Beside queries with the like, the scores pass 1,000.


def _without(node: SourceNode, operand: str) -> SourceNode:
    """Hands an operand on in the node's place. The other inputs may add axes."""
    return SourceNode("InPlaceOf", (operand, *node.inputs), node.outputs, {}, FUSED)


def softplus(algebra: Algebra, root: SourceNode) -> None:
    """log(exp(x) + c) and log(exp(x) + exp(y)). A guard for infinity then never fires."""
    outer = algebra.behind(root.inputs[0]) if root.op == "Log" else []
    if not outer or outer[0].op not in ("Add", "Sum") or len(outer[0].inputs) != 2:
        return
    members, steps, terms = list(outer), list[SourceNode](), []
    for name in outer[0].inputs:
        inner = algebra.behind(name)
        if inner and inner[0].op == "Exp":
            members += inner
            steps += [replace(inner[0], op="Identity"), *inner[1:]]
            terms.append(name)
        elif (number(algebra.graph, name) or 0) > 0:
            terms.append(f"{root.outputs[0]}/log")
            steps.append(SourceNode("Log", (name,), (terms[-1],)))
    if len(set(terms)) == 2 and members != outer:
        total = SourceNode("LogAddExp", tuple(terms), outer[0].outputs, {}, FUSED)
        algebra.take(root, members, *steps, total, *outer[1:], replace(root, op="Identity"))


def is_free_product(graph: SourceGraph, node: SourceNode | None) -> bool:
    """Of two operands that come at run time, in float."""
    if node is None or node.op not in ("Einsum", "MatMul") or len(node.inputs) != 2:
        return False
    makers = (graph.producers.get(x) for x in node.inputs)
    is_quantized = any(maker and maker.op == "DequantizeLinear" for maker in makers)
    return not is_quantized and not any(graph.values[x].is_constant for x in node.inputs)


def early_scale(algebra: Algebra, root: SourceNode) -> None:
    """A factor under 1 goes before the product that it follows."""
    x, factor = scaling(algebra.graph, root) or ("", 0.0)
    chain = algebra.behind(x) if 0 < abs(factor) < 1 else []
    if not chain or not is_free_product(algebra.graph, product := chain[0]):
        return
    share = 1.0 if abs(factor) >= _LEAST_FACTOR else 2.0 ** round(log2(abs(factor)) / 2)
    inputs = f"{root.outputs[0]}/left", f"{root.outputs[0]}/right"
    steps = [
        SourceNode("Times", (old,), (new,), {"factor": part}, FUSED)
        for old, new, part in zip(product.inputs, inputs, (factor / share, share), strict=True)
    ]
    algebra.take(
        root, chain, *steps, replace(product, inputs=inputs), *chain[1:], _without(root, x)
    )


def key_bias(algebra: Algebra, root: SourceNode) -> None:
    """Drops a large bias of the keys: Softmax cancels it, but it would cost the scores digits."""
    graph, keys = algebra.graph, root.outputs[0]
    product = graph.sole_reader(keys)
    if not product or product.op != "MatMul" or product.inputs[0] == keys:
        return
    chain = algebra.behind(keys)
    if not chain or chain[0].op not in ("Add", "Gemm") or softmax_axis(graph, product) != -1:
        return
    first, *moves = chain
    rest, bias = (first.inputs[:2], "".join(first.inputs[2:])) if first.op == "Gemm" else ((), "")
    for x, other in orders(first) if first.op == "Add" else ():
        rest, bias = ((x,), other) if graph.values[other].is_constant else (rest, bias)
    offsets = graph.constant(bias)
    if offsets is None or not (abs(offsets) >= _LARGE_BIAS).any():
        return
    # The bias goes through the same moves, which shows whether all keys have the same.
    bare = [replace(first, op="Gemm" if rest[1:] else "Identity", inputs=rest), *moves]
    steps = [*bare, SourceNode("Spread", (bias, *first.outputs), (f"{keys}/bias",), {}, FUSED)]
    for move in moves:
        moved = (f"{move.outputs[0]}/moved bias",)
        steps.append(replace(move, inputs=(*steps[-1].outputs, *move.inputs[1:]), outputs=moved))
    algebra.take(root, chain, *steps, SourceNode("SameInRows", steps[-1].outputs, (), {}, FUSED))


def scaled_sum(algebra: Algebra, root: SourceNode) -> None:
    """A sum that is scaled down, by a number or by a count, is made from the mean."""
    graph = algebra.graph
    x, factor = scaling(graph, root) or ("", 1.0)
    counts = root.inputs[1:] if root.op == "Div" and not x else ()
    for count in counts:
        maker = graph.producers.get(count)
        if is_single(graph, count) and is_float(graph, count) and (not maker or maker.op == "Cast"):
            x = root.inputs[0]
    chain = algebra.behind(x) if x and (counts or abs(factor) < 1) else []
    if chain and (total := chain[0]).op == "ReduceSum":
        mean = replace(total, op="ReduceMean", outputs=(f"{root.outputs[0]}/mean",))
        inputs = *mean.outputs, total.inputs[0], *counts
        scale = SourceNode("FromMean", inputs, total.outputs, {"factor": factor}, FUSED)
        algebra.take(root, chain, mean, scale, *chain[1:], _without(root, x))


def index_quotient(algebra: Algebra, root: SourceNode) -> None:
    """An index that is divided in float and rounded down, as for a row, is divided as it is."""
    graph = algebra.graph
    dtype = graph.values[root.outputs[0]].dtype if root.op == "Cast" else None
    rounds = root.op == "Floor" or (dtype is not None and dtype.kind in "iu")
    outer = algebra.behind(root.inputs[0], RESHAPES) if rounds else []
    for x, other in orders(outer[0]) if outer and outer[0].op == "Div" else ():
        inner, divisor = algebra.behind(x, MOVES), number(graph, other) or 0
        if not inner or inner[0].op != "Cast" or is_float(graph, inner[0].inputs[0]):
            return
        if divisor >= 1 and divisor % 1 == 0 and index_count(graph, inner[0].inputs[0]):
            index, quotient = inner[0].inputs[0], f"{root.outputs[0]}/quotient"
            divide = SourceNode("Quotient", (index,), (quotient,), {"by": int(divisor)}, FUSED)
            moves = [replace(inner[0], op="Identity", inputs=(quotient,), attributes={})]
            moves += _on_integers([*inner[1:], _without(outer[0], x), *outer[1:]])
            kind = graph.values[root.outputs[0]].element_type
            last = SourceNode("Cast", root.inputs, root.outputs, {"to": kind})
            algebra.take(root, [*inner, *outer], divide, *moves, last)


def _on_integers(moves: Sequence[SourceNode]) -> list[SourceNode]:
    return [replace(n, op="Identity", attributes={}) if n.op == "Cast" else n for n in moves]


FORMS = (softplus, early_scale, key_bias, scaled_sum, index_quotient)
