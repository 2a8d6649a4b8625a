"""Arithmetic that HTP's compiler simplifies into something else."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from qnn_ep.lowering import Emitter, Op, Tensor
from qnn_ep.passes.apart import MAY_VANISH, Producers, is_uniform, keeps_apart, maker_of, source_of
from qnn_ep.passes.legalize import graph_rule, on_htp
from qnn_ep.passes.rewrite import rewrite, with_inputs
from qnn_ep.qnn.encodings import Grid
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.ops import Layout
from qnn_ep.qnn.target import Target

_NORMS = (Op.L2Norm, Op.LayerNorm, Op.RmsNorm)


@graph_rule(
    when=on_htp,
    quirk="`(a - x) + x` becomes `a`, without its broadcast and without requantizing.",
)
def cancelled_difference(graph: Graph, target: Target) -> Graph:
    """`x + (a - x)` is right. Every such sum is turned, since HTP may find two tensors equal."""
    depths: Counter[Tensor] = Counter()  # How many such differences in a row led to a tensor.
    nodes = []
    for node in graph.nodes:
        first, last, y = node.inputs[0], node.inputs[-1], node.output
        differs = first.is_constant or (first.shape, first.encoding) != (y.shape, None)
        if node.op is Op.ElementWiseSubtract and differs:
            depths[y] = depths[last] + 1
        elif node.op in (*MAY_VANISH, Op.Convert):
            depths[y] = depths[first]
        turns = node.op is Op.ElementWiseAdd and depths[first] > depths[last]
        nodes.append(with_inputs(node, [last, first]) if turns else node)
    return Graph(graph.inputs, graph.outputs, nodes)


@graph_rule(
    when=on_htp,
    quirk="In `x * scalar + constant`, a constant of one value throughout does not broadcast `x`.",
)
def uniform_addend(graph: Graph, target: Target) -> Graph:
    """With the constant as the first operand, the sum is right."""

    def turned(node: Node) -> Node:
        x, addend = node.inputs[0], node.inputs[-1]
        widens = node.op is Op.ElementWiseAdd and x.size < node.output.size
        return with_inputs(node, [addend, x]) if widens and is_uniform(addend) else node

    return Graph(graph.inputs, graph.outputs, [turned(node) for node in graph.nodes])


@keeps_apart(
    Op.ElementWiseMultiply,
    quirk="The outer product of a tensor with itself is computed as its square.",
)
def outer_square(node: Node, producers: Producers) -> Iterator[int]:
    x, other = node.inputs
    widens = x.size == other.size < node.output.size
    if widens and source_of(x, producers) is source_of(other, producers):
        yield 0


@keeps_apart(
    Op.ElementWiseAdd, Op.ElementWiseDivide, Op.ElementWiseMaximum, Op.ElementWiseMinimum,
    Op.ElementWiseMultiply, Op.ElementWiseSubtract,
    quirk="A sum of exactly 8 rows is wrong, or fails, if the next op broadcasts it, or if it is "
    "multiplied and then joined.",
)  # fmt: skip
def sum_of_8_rows(node: Node, producers: Producers) -> Iterator[int]:
    y = node.output
    for place, x in enumerate(node.inputs if (1, 1, *y.shape)[-3:-1] == (1, 8) else ()):
        is_sum = (maker := maker_of(x, producers)) and maker.op is Op.ElementWiseAdd
        if is_sum and (node.op is Op.ElementWiseMultiply or x.size < y.size):
            yield place


@keeps_apart(
    Op.Softmax,
    quirk="A quantized Softmax takes in the scalar product before it, and loses its saturation.",
)
def clamp_before_softmax(node: Node, producers: Producers) -> Iterator[int]:
    """That matters where the product stands for a Relu."""
    x = node.inputs[0]
    maker = maker_of(x, producers) if x.encoding else None
    if maker and maker.op is Op.ElementWiseMultiply and Grid.of(x).bounds[0] == 0:
        yield 0


@graph_rule(
    when=on_htp,
    quirk="A norm of [batch, rows, width] is wrong, or crashes, if 4 divides the rows and an "
    "operand on the way to it is broadcast over the batch, as position embeddings are.",
)
def broadcast_before_norm(graph: Graph, target: Target) -> Graph:
    """That operand is repeated instead."""
    normalized: set[Tensor] = set()
    for node in reversed(graph.nodes):
        passes_on = node.op.layout is Layout.ELEMENTWISE or node.op in MAY_VANISH
        if node.op in _NORMS or (passes_on and node.output in normalized):
            normalized.update(node.inputs)
    batched = {y for y in normalized if y.rank >= 3 and y.shape[-3] > 1 and y.shape[-2] % 4 == 0}

    def step(b: Emitter, node: Node) -> Sequence[Tensor] | None:
        if node.op.layout is not Layout.ELEMENTWISE or node.output not in batched:
            return None
        batch, rows, _ = node.output.shape[-3:]
        inputs = [
            _repeated(b, x, batch) if (1, 1, 1, *x.shape)[-3:-1] == (1, rows) else x
            for x in node.inputs
        ]
        return b.emit_into(node.op, inputs, node.outputs, **node.params)

    return rewrite(graph, target, step) if batched else graph


def _repeated(b: Emitter, x: Tensor, batch: int) -> Tensor:
    shape = *x.shape[:-3], batch, *x.shape[-2:]
    if x.is_constant:
        return replace(x, shape=shape, data=np.broadcast_to(x.value, shape), quantized=None)
    return b.broadcast_to(x, shape)
