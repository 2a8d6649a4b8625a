"""Arithmetic that HTP's compiler simplifies into something else."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from qnn_ep.compiler.quantize.conversions import convert
from qnn_ep.compiler.rule import FINAL, Editor, Outputs, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor
from qnn_ep.compiler.workarounds.barriers import (
    ARITHMETIC,
    MAY_VANISH,
    behind_barriers,
    is_uniform,
    made_by,
    source_of,
)
from qnn_ep.ir.chips import TILE_DEPTH, TILE_HEIGHT
from qnn_ep.ir.encodings import Grid
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.ops import Layout
from qnn_ep.ir.tensor import Shape

_ON_ROWS = (Op.L2Norm, Op.LayerNorm, Op.RmsNorm)


@rule(
    Op.ElementWiseAdd, stage=FINAL, when=on_htp,
    fault="`(a - x) + x` becomes `a`, without its broadcast and without requantizing.",
)  # fmt: skip
def cancelled_difference(b: Editor, node: Node) -> Outputs:
    """`x + (a - x)` is right. Every such sum is turned, since HTP may find two tensors equal."""
    first, second = node.inputs
    depths = b.analysis(_difference_depths)
    return b.reemit(node, [second, first]) if depths[first] > depths[second] else None


def _difference_depths(graph: Graph) -> Counter[Tensor]:
    """How many differences in a row led to a tensor, of those that cannot cancel exactly."""
    depths: Counter[Tensor] = Counter()
    for node in graph.nodes:
        first, last, y = node.inputs[0], node.inputs[-1], node.output
        if node.op is Op.ElementWiseSubtract:
            if first.is_constant or first.encoding or first.shape != y.shape:
                depths[y] = depths[last] + 1
        elif node.op in (*MAY_VANISH, Op.Convert):
            depths[y] = depths[first]
    return depths


@rule(
    Op.ElementWiseAdd, stage=FINAL, when=on_htp,
    fault="In `x * scalar + constant`, a constant of one value throughout does not broadcast `x`.",
)  # fmt: skip
def uniform_addend(b: Editor, node: Node) -> Outputs:
    """With the constant as the first operand, the sum is right."""
    x, addend = node.inputs
    return b.reemit(node, [addend, x]) if x.size < node.output.size and is_uniform(addend) else None


@rule(
    Op.ElementWiseMultiply, stage=FINAL, when=on_htp,
    fault="The outer product of a tensor with itself is computed as its square.",
)  # fmt: skip
def outer_square(b: Editor, node: Node) -> Outputs:
    x, other = node.inputs
    if x.size == other.size < node.output.size and source_of(b, x) is source_of(b, other):
        return behind_barriers(b, node)
    return None


@rule(
    *ARITHMETIC, Op.ElementWiseMaximum, Op.ElementWiseMinimum, stage=FINAL, when=on_htp,
    where=lambda node: (node.output.height, node.output.width) == (1, TILE_HEIGHT),
    fault="A sum of exactly 8 rows is wrong, or fails, if the next op broadcasts it, or if it is "
    "multiplied and then joined.",
)  # fmt: skip
def sum_of_8_rows(b: Editor, node: Node) -> Outputs:
    def is_faulty(x: Tensor) -> bool:
        is_merged = node.op is Op.ElementWiseMultiply or x.size < node.output.size
        return is_merged and made_by(b, x, Op.ElementWiseAdd) is not None

    return behind_barriers(b, node, [i for i, x in enumerate(node.inputs) if is_faulty(x)])


@rule(
    Op.ElementWiseMaximum, Op.ElementWiseMinimum, stage=FINAL, when=on_htp,
    fault="The quantized maximum of a tensor and itself can be wrong, even with a barrier between.",
)  # fmt: skip
def choice_of_one(b: Editor, node: Node) -> Outputs:
    x, other = node.inputs
    return convert(b, x, Grid.of(node.output)) if x is other and x.encoding else None


@rule(
    Op.Softmax, stage=FINAL, when=on_htp,
    fault="A quantized Softmax takes in the scalar factor before it, and loses its saturation.",
)  # fmt: skip
def clamp_before_softmax(b: Editor, node: Node) -> Outputs:
    """That matters where the Mul stands for a Relu."""
    x = node.inputs[0]
    if x.encoding and made_by(b, x, Op.ElementWiseMultiply) and Grid.of(x).bounds[0] == 0:
        return behind_barriers(b, node)
    return None


@rule(
    Op.ElementWiseMultiply, stage=FINAL, when=on_htp,
    fault="A 16-bit `x * Sigmoid(x)` is wrong for images of 9 to 12 rows, for taller ones of up "
    "to 8 columns, and for a batch of narrow rows after a norm.",
)  # fmt: skip
def wide_swish(b: Editor, node: Node) -> Outputs:
    """Kept apart, the two ops cost about half as many cycles again, so other sizes are left."""
    y = node.output
    if not (y.encoding and Grid.of(y).is_wide and y.height > 1):
        return None
    is_narrow = y.height <= TILE_HEIGHT * 3 // 2 or y.width <= TILE_HEIGHT
    for place, (x, other) in enumerate((node.inputs, node.inputs[::-1])):
        gate = made_by(b, other, Op.Sigmoid)
        if gate and source_of(b, gate.inputs[0]) is source_of(b, x):
            is_normed = y.shape[-1] <= TILE_DEPTH and made_by(b, x, *_ON_ROWS)
            if is_normed or (is_narrow and y.height > TILE_HEIGHT):
                return behind_barriers(b, node, [place])
    return None


@rule(
    Op.HardSwish, stage=FINAL, when=on_htp,
    fault="An 8-bit HardSwish after a convolution with one filter is wrong at the low end.",
)  # fmt: skip
def hard_swish_of_one_filter(b: Editor, node: Node) -> Outputs:
    maker = made_by(b, node.inputs[0], Op.Conv2d) if node.output.encoding else None
    return behind_barriers(b, node) if maker and maker.output.shape[-1] == 1 else None


@rule(
    stage=FINAL, when=on_htp,
    where=lambda node: node.op.layout is Layout.ELEMENTWISE and node.output.height > 1,
    fault="A norm of [batch, rows, width] is wrong, or crashes, if 4 divides the rows and an "
    "operand on the way to it is broadcast over the batch, as position embeddings are.",
)  # fmt: skip
def broadcast_before_norm(b: Editor, node: Node) -> Outputs:
    """That operand is repeated instead, or the op runs on [batch, 1, rows, width]."""
    y = node.output
    if y.width % 4 or y not in b.analysis(_leading_to_a_norm):
        return None
    shared = [x for x in node.inputs if (x.height, x.width) == (1, y.width)]
    if not shared:
        return None
    # A Tile at run time can cost a small encoder a sixth more cycles.
    if y.rank == 3 and y.is_float and not all(x.is_constant for x in shared):
        images = [b.reshape(x, _as_images(x)) if x.rank == 3 else x for x in node.inputs]
        return b.reshape(b.remake(node, images, y.like(_as_images(y))), y.shape)
    return b.reemit(node, [_repeated(b, x, y.height) if x in shared else x for x in node.inputs])


def _as_images(x: Tensor) -> Shape:
    return x.shape[0], 1, *x.shape[1:]


def _leading_to_a_norm(graph: Graph) -> set[Tensor]:
    return graph.leading_to(
        lambda node: node.op in _ON_ROWS,
        lambda node: node.op.layout is Layout.ELEMENTWISE or node.op in MAY_VANISH,
    )


def _repeated(b: Editor, x: Tensor, batch: int) -> Tensor:
    shape = *x.shape[:-3], batch, *x.shape[-2:]
    if x.is_constant:
        return replace(x, shape=shape, data=np.broadcast_to(x.value, shape), quantized=None)
    return b.broadcast_to(x, shape)
