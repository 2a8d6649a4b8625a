"""Functions of one quantized tensor, as a table with an entry for each of its integers.

That is exact, however many ops spell the function out. In 8 bits it costs what one op does.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from qnn_ep.compiler.quantize.raw import raw_integers
from qnn_ep.compiler.toolkit import Emitter, Op
from qnn_ep.ir.encodings import Grid
from qnn_ep.ir.folding import FOLDS
from qnn_ep.ir.graph import Node
from qnn_ep.ir.ops import Layout, OpDef
from qnn_ep.ir.tensor import Array, Tensor

_MAX_OPS = 100  # It bounds the search. A spelled-out activation has a few dozen at most.


class Function(NamedTuple):
    argument: Tensor
    ops: tuple[OpDef, ...]  # Those that compute something.
    evaluate: Callable[[Array], Array]


def find_function(y: Tensor, producers: Mapping[Tensor, Node]) -> Function | None:
    """`y`, if each element is the same function of one element of a dequantized tensor."""
    arguments: dict[tuple[Tensor, ...], Tensor] = {}
    nodes: dict[Node, None] = {}  # Each comes after those that it reads.

    def visit(x: Tensor) -> bool:
        node = producers.get(x)
        if node is None:
            return x.is_constant and x.size == 1
        if node in nodes:
            return True
        if node.op is Op.Dequantize:
            arguments[node.inputs] = x
        elif len(nodes) > _MAX_OPS or not _is_pointwise(node) or not all(map(visit, node.inputs)):
            return False
        nodes[node] = None
        return x.size == y.size

    if not visit(y) or len(arguments) != 1:
        return None

    def evaluate(points: Array) -> Array:
        values: dict[Tensor, Array] = {}
        for node in nodes:
            if node.op is Op.Dequantize:
                values[node.output] = points
                continue
            inputs = [x.value.reshape(()) if x.is_constant else values[x] for x in node.inputs]
            values[node.output] = FOLDS.get(node.op, np.asarray)(*inputs, **node.params)
        return values[y]

    ops = (node.op for node in nodes if node.op not in (Op.Cast, Op.Dequantize, Op.Reshape))
    return Function(next(iter(arguments.values())), tuple(ops), evaluate)


def _is_pointwise(node: Node) -> bool:
    if node.op is Op.Cast:
        return node.output.is_float
    if node.op in (Op.Reshape, Op.Prelu):
        return True
    return node.op in FOLDS and node.op.layout is Layout.ELEMENTWISE


def look_up(b: Emitter, x: Tensor, function: Callable[[Array], Array], grid: Grid) -> Tensor:
    """`function` of the real values of the unsigned `x`, rounded to `grid`."""
    points = Grid.of(x).levels()
    with np.errstate(all="ignore"):
        values = np.nan_to_num(np.asarray(function(points), np.float32), nan=-np.inf)
    table = grid.constant(b.constant(values))
    wide = Grid.of(x).is_wide
    # With 16 bits on either side, HTP jumbles indices that have the shape of an image.
    keys = b.reshape(x, (-1,)) if wide or grid.is_wide else x
    # A Cast of 8 bits gives the stored integers, and HTP merges it into the Gather.
    indices = b.cast(raw_integers(b, keys) if wide else keys, np.int32)
    return b.reshape(b.emit(Op.Gather, table, indices, shape=indices.shape, axis=0), x.shape)
