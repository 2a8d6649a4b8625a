"""Keeps two ops from being neighbours, where HTP's compiler would merge them wrongly."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.compiler.rule import Editor, Outputs
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.ops import Op, OpDef
from qnn_ep.ir.tensor import BOOL, HALF_MAX, INT32, MAX_RANK, Tensor

# HTP's compiler drops these where they change nothing, which makes other nodes neighbours.
MAY_VANISH = (Op.Cast, Op.Reshape, Op.Transpose)
ARITHMETIC = (
    Op.BoundedDivide, Op.ElementWiseAdd, Op.ElementWiseDivide, Op.ElementWiseMultiply,
    Op.ElementWiseSubtract,
)  # fmt: skip


def source_of(b: Editor, x: Tensor) -> Tensor:
    """The tensor that HTP may see in place of `x`. It moves a Relu past other ops."""
    while (node := b.producers.get(x)) and node.op in (*MAY_VANISH, Op.Convert, Op.Relu):
        x = node.inputs[0]
    return x


def maker_of(b: Editor, x: Tensor) -> Node | None:
    return b.producers.get(source_of(b, x))


def made_by(b: Editor, x: Tensor, *ops: OpDef) -> Node | None:
    maker = maker_of(b, x)
    return maker if maker and maker.op in ops else None


def is_uniform(x: Tensor) -> bool:
    """HTP's compiler takes a constant of one value throughout for a scalar."""
    return x.is_constant and bool((x.value == x.value.flat[0]).all())


def fusion_barrier(b: Editor, x: Tensor) -> Tensor:
    """The same numbers, out of an op that HTP's compiler does not remove."""
    if x.is_float:
        return b.emit(Op.ReluMinMax, x, min_value=-HALF_MAX, max_value=HALF_MAX)
    if x.rank >= MAX_RANK:
        return b.reshape(fusion_barrier(b, b.reshape(x, (-1,))), x.shape)
    if x.encoding:
        least = Tensor((1,), x.dtype, x.encoding, np.full(1, np.iinfo(x.dtype).min, x.dtype))
        return b.emit(Op.ElementWiseMaximum, x, least, shape=x.shape)
    return b.emit(Op.ElementWiseMaximum, x, b.constant(-(2**31), INT32))


def behind_barriers(b: Editor, node: Node, places: Collection[int] = (0,)) -> Outputs:
    """The node, with a barrier before each of these inputs. Readers of a tensor share one."""
    inputs = list(node.inputs)
    for place in places:
        if (x := inputs[place]).dtype != BOOL:
            inputs[place] = b.barriers[x] = b.barriers.get(x) or fusion_barrier(b, x)
    return None if tuple(inputs) == node.inputs else b.reemit(node, inputs)


def with_barriers(unit: Graph, rewriter: Rewriter) -> Graph:
    """With a barrier on each tensor that a node reads or makes at run time."""
    b = Editor(unit, rewriter.target)

    def part(tensors: Collection[Tensor]) -> None:
        for x in tensors:
            if not x.is_constant and x.dtype != BOOL and x not in b.barriers:
                b.barriers[x] = fusion_barrier(b, x)

    for node in unit.nodes:
        b.origin = node.origin
        part(node.inputs)
        b.nodes.append(node.substituted(b.barriers))
        part(node.outputs)
    return rewriter.legalize(unit.rebuilt(b.nodes, b.barriers))
