"""TopK, whose indices the backends cut short and whose ties they leave in any order."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qnn_ep.compiler.rule import Editor, Outputs, on_htp, rule
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.ir.encodings import UINT16, Grid
from qnn_ep.ir.graph import Node
from qnn_ep.ir.tensor import INT32, Array

_LONGEST_AXIS = 2**15 - 1  # An index has 15 bits, and a key of `_chosen` has 16.
_EXACT_IN_HALF = 2048
_VECTOR = 64  # Elements of 16 bits.
# Comparing each element with each other takes this much memory.
_MOST_PAIRS, _MOST_INTEGER_PAIRS = 1 << 24, 1 << 22


@rule(Op.TopK, when=on_htp, fault="TopK keeps only 16 bits of an index.")
def long_top_k(b: Editor, node: Node) -> Outputs:
    """The best of each stretch go to a second round. They keep their order, and so do ties."""
    (x,), k, (values, indices) = node.inputs, node.params["k"], node.outputs
    if x.rank != 2 or x.shape[1] <= _LONGEST_AXIS:
        return None
    require(2 * k <= _LONGEST_AXIS, "TopK takes too many elements of a long axis")

    def best(rows: Tensor, count: int, like: Tensor) -> Sequence[Tensor]:
        outputs = [like.like((x.shape[0], count)), Tensor((x.shape[0], count), INT32)]
        return b.emit_into(Op.TopK, [rows], outputs, **{**node.params, "k": count})

    winners, places = [], []
    for stretch in np.array_split(np.arange(x.shape[1]), -(-x.shape[1] // _LONGEST_AXIS)):
        start = int(stretch[0])
        found, where = best(b.slice(x, 1, start, start + stretch.size), k, x)
        winners.append(found)
        places.append(Calc(b).add(where, start) if start else where)
    top, order = best(b.concat(winners, 1), k, values)
    picked = b.emit(Op.GatherElements, b.concat(places, 1), order, shape=order.shape, axis=1)
    return top, b.cast(picked, indices.dtype)


@rule(
    Op.TopK,
    fault="TopK returns equal elements in any order, and on HTP rounds integers to float32.",
)  # fmt: skip
def top_k_order(b: Editor, node: Node) -> Sequence[Tensor]:
    """Chooses by keys that are all different, and puts the chosen in order by counting."""
    c, x, k, largest = Calc(b), node.inputs[0], node.params["k"], node.params.get("largest", True)
    require(x.rank == 2, "TopK must be on the rows of a matrix")
    rows, size = x.shape
    if x.is_integer and b.target.is_htp:
        fits = x.size * size <= _MOST_INTEGER_PAIRS
        require(fits, "HTP rounds integers in TopK, and there are too many to count")
        order = b.slice(_sorted_by(c, x, b.broadcast_to(c.iota(size), x.shape), largest), 1, 0, k)
        values = _picked(b, x, order)
    else:
        require(rows * k * k <= _MOST_PAIRS, "TopK is too large to put equal elements in order")
        values, _ = _unordered(b, x, k, largest, node.output)
        chosen = _chosen(c, x, b.slice(values, 1, k - 1, k), k, largest)
        order = _sorted_by(c, _picked(b, x, chosen), chosen, largest)
    return values, b.cast(order, node.outputs[1].dtype)


@rule(
    Op.UnorderedTopK, when=on_htp, where=lambda node: node.output.encoding,
    fault="A quantized TopK of more than 64 elements is wrong after the first row, if 64 divides "
    "the rows' length.",
)  # fmt: skip
def aligned_top_k(b: Editor, node: Node) -> Outputs:
    """Each row starts with one more element, which is never better than another."""
    x, (values, indices) = node.inputs[0], node.outputs
    if x.shape[0] == 1 or x.shape[1] % _VECTOR or node.params["k"] <= _VECTOR:
        return None
    limits, shape = np.iinfo(x.dtype), (x.shape[0], 1)
    worst = np.full(shape, limits.min if node.params["largest"] else limits.max, x.dtype)
    longer = b.concat([Tensor(shape, x.dtype, x.encoding, worst), x], 1)
    found, places = b.emit_into(node.op, [longer], [values.like(), indices.like()], **node.params)
    return found, Calc(b).sub(places, 1)


def _unordered(b: Emitter, x: Tensor, k: int, largest: bool, like: Tensor) -> Sequence[Tensor]:
    outputs = [like.like((x.shape[0], k)), Tensor((x.shape[0], k), INT32)]
    return b.emit_into(Op.UnorderedTopK, [x], outputs, k=k, largest=largest)


def _picked(b: Editor, x: Tensor, positions: Tensor) -> Tensor:
    return b.emit(Op.GatherElements, x, positions, shape=positions.shape, axis=1)


def _chosen(c: Calc, x: Tensor, last: Tensor, k: int, largest: bool) -> Tensor:
    """The positions of all that beat the `last` value, then of the first that equal it."""
    b, size = c.b, x.shape[1]

    def keys(numbers: Array) -> Tensor:
        if not b.target.is_htp:
            return b.constant(numbers, INT32)
        # HTP's TopK of plain integers takes over 1,000 times the cycles.
        return Grid(UINT16, 1.0, 0).constant(b.constant(numbers, np.float32))

    falling = size - np.arange(size)[None]
    beats = c.greater(x, last) if largest else c.less(x, last)
    tied = c.where(c.equal(x, last), keys(falling), keys(np.zeros((1, 1))))
    ranks = c.where(beats, keys(size + falling), tied)
    return _unordered(b, ranks, k, True, ranks)[1]


def _sorted_by(c: Calc, x: Tensor, items: Tensor, largest: bool) -> Tensor:
    """`items` in the order of a stable sort of `x`. A place is the number of those before it."""
    b, size = c.b, x.shape[1]
    own, other = b.unsqueeze(x, 2), b.unsqueeze(x, 1)
    beaten = c.less(own, other) if largest else c.greater(own, other)
    earlier = b.constant(np.tri(size, k=-1, dtype=bool))
    ahead = c.either(beaten, c.both(c.equal(own, other), earlier))
    counts = b.cast(ahead, x.dtype if x.is_float and size <= _EXACT_IN_HALF else INT32)
    places = b.cast(b.reshape(c.reduce(Op.ReduceSum, counts, 2), x.shape), INT32)
    empty = b.full(x.shape, 0, INT32)
    return b.emit(Op.ScatterElements, empty, places, items, shape=x.shape, axis=1, reduction=0)
