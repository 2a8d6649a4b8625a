"""Short groups of channels, such as a detector's bins, computed side by side in whole tiles."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from qnn_ep.compiler.optimize.columns import times_matrix
from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, rule
from qnn_ep.compiler.toolkit import Op, Tensor
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.ir.chips import TILE_DEPTH, TILE_HEIGHT
from qnn_ep.ir.graph import Node, is_move, on_floats

_MANY_ROWS, _WIDEST = 1024, 128
_NEGLIGIBLE_GAP = 32  # Its exponential is 0 in half precision. See the workaround `exp_underflow`.


class _Packed(NamedTuple):
    """A tensor whose last axis is a group, as it was before `moves` took the groups apart."""

    rows: Tensor  # [1, height, width, groups * size]
    groups: int
    moves: list[Node]  # The Reshape, and perhaps a Transpose.

    def unpacked(self, b: Editor, rows: Tensor) -> Tensor:
        y = b.reshape(rows, (*self.moves[0].output.shape[:-1], -1))
        return b.transpose(y, self.moves[1].params["perm"]) if self.moves[1:] else y


def _packed(b: Editor, x: Tensor) -> _Packed | None:
    moves, maker = list[Node](), b.producers.get(x)
    if maker and maker.op is Op.Transpose and maker.params["perm"][-1] == x.rank - 1:
        moves, maker = [maker], b.producers.get(maker.inputs[0])
    if not maker or maker.op is not Op.Reshape or not is_move(maker) or maker.output.rank < 2:
        return None
    source, (groups, size) = maker.inputs[0], maker.output.shape[-2:]
    count, width = x.size // (groups * size), groups * size
    if source.shape[-1:] != (width,) or size >= TILE_DEPTH or width > _WIDEST or groups == 1:
        return None
    if count < _MANY_ROWS:
        return None
    height = int(np.gcd(count, TILE_HEIGHT))
    return _Packed(b.reshape(source, (1, height, -1, width)), groups, [maker, *moves])


@rule(
    Op.Softmax, stage=OPTIMIZE, where=on_floats, tuned=True,
    condition="Float, from 1,024 rows of up to 128 channels, in groups of fewer than 32.",
)  # fmt: skip
def packed_groups(b: Editor, node: Node) -> Outputs:
    """Runs a Softmax of short groups, and a product after it, on all groups side by side."""
    x, size = node.inputs[0], node.output.shape[-1]
    if node.params["axis"] != x.rank - 1 or node.params.get("beta", 1) != 1:
        return None
    if not (found := _packed(b, x)):
        return None
    largest, groups = found.rows, np.eye(found.groups)
    for shift in 2 ** np.arange((size - 1).bit_length()):
        turned = times_matrix(b, largest, np.kron(groups, np.roll(np.eye(size), shift, 0)))
        largest = b.emit(Op.ElementWiseMaximum, largest, turned)
    gaps = b.emit(Op.ElementWiseSubtract, found.rows, largest)
    powers = b.emit(Op.BoundedExp, Calc(b).clip(gaps, -_NEGLIGIBLE_GAP, 0))
    sums = times_matrix(b, powers, np.kron(groups, np.ones((size, size))))
    return found.unpacked(b, Calc(b).bounded_div(powers, sums))


@rule(Op.Conv2d, stage=OPTIMIZE, where=on_floats, part_of="packed_groups")
def product_of_groups(b: Editor, node: Node) -> Outputs:
    x, w, *bias = node.inputs
    is_pointwise = prod(w.shape[:2]) == 1 and node.output.shape[:3] == x.shape[:3]
    if not is_pointwise or w.shape[2] != x.shape[3] or w.shape[3] > w.shape[2]:
        return None
    if not all(c.is_constant for c in (w, *bias)) or not (found := _packed(b, x)):
        return None
    matrix = np.kron(np.eye(found.groups), w.value[0, 0])
    biases = (b.constant(np.tile(c.value, found.groups), c.dtype) for c in bias)
    return found.unpacked(b, times_matrix(b, found.rows, matrix, *biases))


@rule(
    Op.StridedSlice, stage=OPTIMIZE, where=on_floats, tuned=True,
    condition="Float; it takes whole operands of a Concat of channels.",
)  # fmt: skip
def unjoined_channels(b: Editor, node: Node) -> Outputs:
    """Takes a slice of channels from where they were, before they were joined to others."""
    x = node.inputs[0]
    *others, channels = (range(*triple) for triple in node.params["ranges"])
    if others != list(map(range, x.shape[:-1])) or channels.step != 1:
        return None
    return _channels(b, x, channels)


def _channels(b: Editor, x: Tensor, wanted: range) -> Tensor | None:
    """Through the Reshapes and Concats that leave the last axis alone."""
    maker = b.producers.get(x)
    if maker and maker.op is Op.Reshape and maker.inputs[0].shape[-1:] == x.shape[-1:]:
        part = _channels(b, maker.inputs[0], wanted) if is_move(maker) else None
        return part and b.reshape(part, (*x.shape[:-1], -1))
    if not maker or maker.op is not Op.Concat:
        return None
    if maker.params["axis"] != x.rank - 1:
        parts = [part for each in maker.inputs if (part := _channels(b, each, wanted))]
        return b.concat(parts, maker.params["axis"]) if len(parts) == len(maker.inputs) else None
    stops = np.cumsum([each.shape[-1] for each in maker.inputs])
    spans = {
        range(n - each.shape[-1], n): each for each, n in zip(maker.inputs, stops, strict=True)
    }
    return spans.get(wanted)


@rule(Op.Sigmoid, Op.Tanh, stage=OPTIMIZE, where=on_floats, part_of="unjoined_channels")
def activation_of_images(b: Editor, node: Node) -> Outputs:
    """Images fill HTP's tiles, and the one long sequence into which they are joined does not."""
    x, join = node.inputs[0], b.producers.get(node.inputs[0])
    if not join or join.op is not Op.Concat or len(b.readers(x)) > 1 or x.height > 1:
        return None
    moves = [m for part in join.inputs if (m := b.producers.get(part)) and m.op is Op.Reshape]
    if len(moves) < len(join.inputs) or not all(
        is_move(m) and m.inputs[0].height > 1 for m in moves
    ):
        return None
    parts = [b.reshape(b.emit(node.op, m.inputs[0]), m.output.shape) for m in moves]
    return b.concat(parts, join.params["axis"])
