"""Transposes whose result has a short last axis, which leaves most of each tile empty."""

from __future__ import annotations

from math import gcd, prod

import numpy as np

from qnn_ep.compiler.optimize.columns import times_matrix
from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, rule
from qnn_ep.compiler.toolkit.merge_axes import fewest_axes
from qnn_ep.ir.chips import TILE_DEPTH, TILE_HEIGHT
from qnn_ep.ir.graph import Node, on_floats
from qnn_ep.ir.ops import Op

_LARGEST_BLOCK = 128  # Its matrix grows with the square.


@rule(
    Op.Transpose, stage=OPTIMIZE, tuned=True,
    condition="From 16 bits, and the result's last axis is under 32. A product takes floats, in "
    "blocks of up to 128.",
)  # fmt: skip
def narrow_transposes(b: Editor, node: Node) -> Outputs:
    """Merges the axes that a Transpose keeps together, or permutes small blocks by a product."""
    x, y = node.inputs[0], node.output
    sizes, perm = fewest_axes(node)
    if y.shape[-1] >= TILE_DEPTH or len(sizes) < 2 or y.dtype.itemsize == 1:
        return None
    if perm[0] == 0 and (block := prod(sizes[1:])) <= _LARGEST_BLOCK and on_floats(node):
        order = np.arange(block).reshape(1, *sizes[1:]).transpose(perm).ravel()
        rows = b.reshape(x, (1, gcd(sizes[0], TILE_HEIGHT), -1, block))
        return b.reshape(times_matrix(b, rows, np.eye(block)[:, order]), y.shape)
    if sizes[perm[-1]] <= y.shape[-1]:
        return None
    return b.reshape(b.transpose(b.reshape(x, sizes), perm), y.shape)
