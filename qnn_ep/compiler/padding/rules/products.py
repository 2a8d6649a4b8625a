"""Matrix products. Along the summed axis one operand must have zeros, and the other no NaN."""

from __future__ import annotations

from collections.abc import Sequence

from qnn_ep.compiler.padding.layouts import Layout, Layouts
from qnn_ep.compiler.padding.padder import Padded, Padder
from qnn_ep.compiler.padding.rules.table import aligned, common, optional, pads, within
from qnn_ep.compiler.registry import require
from qnn_ep.ir.source import SourceNode


def _product(
    p: Padder, node: SourceNode, terms: Sequence[Sequence[object]], result: Sequence[object]
) -> None:
    """As Einsum, with a label for each axis of the operands and of the result."""
    names = node.inputs[: len(terms)]
    axes = [
        dict(zip(term, p.layouts(x), strict=True)) for x, term in zip(names, terms, strict=True)
    ]
    shared: dict[object, Layout] = {
        label: common(p, names, [each.get(label, 1) for each in axes])
        for each in axes
        for label in each
    }
    operands: list[Padded] = [
        p.operand(name, within(p.layouts(name), tuple(shared[label] for label in term)))
        for name, term in zip(names, terms, strict=True)
    ]
    has_copies = all(x.is_plain for x in operands)
    summed = [k for k, layout in shared.items() if k not in result and p.bucket.is_padded(layout)]
    for label in summed:
        holders = [i for i, each in enumerate(axes) if each.get(label, 1) != 1]
        zeroed = [i for i in holders if operands[i].ends_in_zeros and terms[i][-1] == label]
        if zeroed and len(summed) == 1:
            has_copies = all(
                x.is_plain or (x.has_copies and i in zeroed) for i, x in enumerate(operands)
            )
        for i in holders:
            if not operands[i].has_copies or not zeroed:
                along = [axis for axis, other in enumerate(terms[i]) if other == label]
                operands[i], zeroed = p.filled(operands[i], along), [i]
    layouts: Layouts = tuple(shared[label] for label in result)
    addend = [aligned(p, optional(node, 2), layouts)] if node.op == "Gemm" else []
    y = p.keep(node, [*operands, *addend][: len(node.inputs)], layouts)
    p.results[node.outputs[0]] = y._replace(
        has_copies=has_copies and all(not x or x.is_plain for x in addend)
    )


@pads("FusedMatMul Gemm MatMul TransposeMatMul")
def matmul(p: Padder, node: SourceNode) -> None:
    flags = node.attributes
    require(not flags.get("transBatchA") and not flags.get("transBatchB"), "it moves the batch")
    ranks = [len(p.layouts(name)) for name in node.inputs[:2]]
    matrices = (["rows", "sum"], flags.get("transA")), (["sum", "columns"], flags.get("transB"))
    terms: list[list[object]] = [
        [*range(2 - rank, 0), *labels[:: -1 if is_swapped else 1]] if rank > 1 else ["sum"]
        for rank, (labels, is_swapped) in zip(ranks, matrices, strict=True)
    ]
    kept = (label for label, rank in zip(("rows", "columns"), ranks, strict=True) if rank > 1)
    _product(p, node, terms, [*range(2 - max(ranks), 0), *kept])


@pads("Einsum")
def einsum(p: Padder, node: SourceNode) -> None:
    left, arrow, right = node.attributes["equation"].replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))

    def labels(term: str, name: str) -> list[object]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before + after) - len(p.symbols.histories(name)), 0), *after]

    terms = [labels(*pair) for pair in zip(left.split(","), node.inputs, strict=True)]
    _product(p, node, terms, labels(right, node.outputs[0]))
