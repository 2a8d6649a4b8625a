"""Cuts and shuffles of channels, which a matrix product does at less cost than slices do."""

from __future__ import annotations

from math import prod

import numpy as np

from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, Pattern, rule
from qnn_ep.compiler.toolkit import Op, Tensor
from qnn_ep.ir import constants
from qnn_ep.ir.chips import TILE_DEPTH
from qnn_ep.ir.graph import Node, is_move, on_floats
from qnn_ep.ir.ops import POINTWISE
from qnn_ep.ir.tensor import Array

_WIDEST_SHUFFLE = 128  # The product's cost grows with the square of the channels.
_MANY_ROWS = 64
_PROJECTION = Pattern(Op.FullyConnected, name="projection", only_use=True)


@rule(
    Pattern(Op.StridedSlice, Pattern(Op.Reshape, _PROJECTION, where=is_move)),
    stage=OPTIMIZE, tuned=True,
    condition="Only slices of its columns are read: of several axes that they are reshaped into, "
    "or from 64 rows, multiples of 32 columns.",
)  # fmt: skip
def split_projections(b: Editor, node: Node, projection: Node) -> Outputs:
    """Gives the parts of one product, such as queries and keys or a gate, a product each."""
    packed, y, (x, *parameters) = node.inputs[0], node.output, projection.inputs
    columns = projection.output.shape[-1]
    first = next((a for a in range(packed.rank) if prod(packed.shape[a:]) == columns), None)
    if first is None or y.encoding != packed.encoding:
        return None
    if columns == packed.shape[-1] and (x.shape[0] < _MANY_ROWS or y.shape[-1] % TILE_DEPTH):
        return None
    readers = b.readers(packed)
    only_sliced = all(
        reader.op is Op.StridedSlice and reader.output.shape[:first] == packed.shape[:first]
        for reader in readers
    )
    if not (readers and only_sliced and all(p.is_constant for p in parameters)):
        return None
    if sum(r.output.size for r in readers) > packed.size or packed in b.graph.outputs.values():
        return None
    ranges = [range(*triple) for triple in node.params["ranges"]]
    if any(kept.step != 1 for kept in ranges[:first]):
        return None
    picks = np.arange(columns).reshape(packed.shape[first:])[np.ix_(*ranges[first:])].reshape(-1)
    b.origin = projection.origin
    inputs = [x, *(constants.taken(p, picks, 0) for p in parameters)]
    return b.reshape(b.remake(projection, inputs, y.like((x.shape[0], picks.size))), y.shape)


@rule(
    Op.Concat, stage=OPTIMIZE, where=on_floats, tuned=True,
    condition="Float, and up to 128 channels that all come from one tensor.",
)  # fmt: skip
def shuffle_channels(b: Editor, node: Node) -> Outputs:
    """Swaps and negates channels with one product, as in a rotary embedding."""
    y = node.output
    if node.params["axis"] != y.rank - 1 or y.rank > 4 or y.shape[-1] > _WIDEST_SHUFFLE:
        return None
    sources, blocks = zip(*(_selection(b, part) for part in node.inputs), strict=True)
    x = sources[0]
    if len(set(sources)) > 1 or x.is_constant:
        return None
    return b.reshape(times_matrix(b, b.with_rank(x, 4), np.hstack(blocks)), y.shape)


def times_matrix(b: Editor, x: Tensor, matrix: Array, *bias: Tensor) -> Tensor:
    """The channels of an image, times a constant matrix."""
    kernel = b.constant(matrix[None, None], x.dtype)
    return b.emit(Op.Conv2d, x, kernel, *bias, shape=(*x.shape[:3], matrix.shape[1]), **POINTWISE)


def _selection(b: Editor, x: Tensor) -> tuple[Tensor, Array]:
    """A tensor and a matrix of zeros and signs, whose product is `x`."""
    maker = b.producers.get(x)
    if maker and on_floats(maker) and maker.op is Op.ElementWiseNeg:
        source, matrix = _selection(b, maker.inputs[0])
        return source, -matrix
    if maker and on_floats(maker) and maker.op is Op.StridedSlice:
        *others, channels = (range(*triple) for triple in maker.params["ranges"])
        *sizes, depth = maker.inputs[0].shape
        if others == list(map(range, sizes)) and depth <= _WIDEST_SHUFFLE:
            source, matrix = _selection(b, maker.inputs[0])
            return source, matrix[:, list(channels)]
    return x, np.eye(x.shape[-1], dtype=np.float32)
