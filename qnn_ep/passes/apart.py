"""Keeps two ops from being neighbours, where HTP's compiler would merge them wrongly."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import TypeAlias

import numpy as np

from qnn_ep.lowering import Emitter, Op
from qnn_ep.passes.legalize import graph_rule, on_htp
from qnn_ep.passes.rewrite import rewrite
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.ops import OpDef
from qnn_ep.qnn.target import Target
from qnn_ep.qnn.tensor import BOOL, HALF_MAX, INT32, MAX_RANK, Tensor

Producers: TypeAlias = Mapping[Tensor, Node]
Faulty: TypeAlias = Callable[[Node, Producers], Iterable[int]]

# HTP's compiler drops these where they change nothing, which makes other nodes neighbours.
MAY_VANISH = (Op.Cast, Op.Reshape, Op.Transpose)


def source_of(x: Tensor, producers: Producers) -> Tensor:
    """The tensor that HTP may see in place of `x`. It moves a Relu past other ops."""
    while (node := producers.get(x)) and node.op in (*MAY_VANISH, Op.Convert, Op.Relu):
        x = node.inputs[0]
    return x


def maker_of(x: Tensor, producers: Producers) -> Node | None:
    return producers.get(source_of(x, producers))


def is_pad(node: Node) -> bool:
    """A quantized Pad has a definition of its own, for the type of its value."""
    return node.op.name == Op.Pad.name


def is_uniform(x: Tensor) -> bool:
    """HTP's compiler takes a constant of one value throughout for a scalar."""
    return x.is_constant and bool((x.value == x.value.flat[0]).all())


def recomputed(b: Emitter, x: Tensor) -> Tensor:
    """The same numbers, out of an op that HTP's compiler does not remove."""
    if x.is_float:
        return b.emit(Op.ReluMinMax, x, min_value=-HALF_MAX, max_value=HALF_MAX)
    if x.rank == MAX_RANK:
        return b.reshape(recomputed(b, b.reshape(x, (-1,))), x.shape)
    if x.encoding:
        least = Tensor((1,), x.dtype, x.encoding, np.full(1, np.iinfo(x.dtype).min, x.dtype))
        return b.emit(Op.ElementWiseMaximum, x, least, shape=x.shape)
    return b.emit(Op.ElementWiseMaximum, x, b.constant(-(2**31), INT32))


def keeps_apart(*ops: OpDef, quirk: str) -> Callable[[Faulty], Faulty]:
    """Register a workaround for HTP, for these ops.

    The function numbers the inputs that a node must not read straight from their maker.
    """
    names = {op.name for op in ops}

    def register(faulty: Faulty) -> Faulty:
        @wraps(faulty)
        def apply(graph: Graph, target: Target) -> Graph:
            readers = [node for node in graph.nodes if node.op.name in names]
            producers = graph.producers() if readers else {}
            found = {n.output: places for n in readers if (places := set(faulty(n, producers)))}
            return _separated(graph, target, found) if found else graph

        graph_rule(when=on_htp, quirk=quirk)(apply)
        return faulty

    return register


def _separated(graph: Graph, target: Target, places: Mapping[Tensor, set[int]]) -> Graph:
    copies: dict[Tensor, Tensor] = {}

    def step(b: Emitter, node: Node) -> Sequence[Tensor] | None:
        if node.output not in places:
            return None
        inputs = list(node.inputs)
        for place, x in enumerate(node.inputs):
            if place in places[node.output] and x.dtype != BOOL:
                inputs[place] = copies[x] = copies.get(x) or recomputed(b, x)
        return b.emit_into(node.op, inputs, node.outputs, **node.params)

    return rewrite(graph, target, step)
