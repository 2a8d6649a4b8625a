"""Lookups in large tables.

Given a matrix of 16-bit elements, HTP streams all of it through on-chip memory to find a few rows.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qnn_ep.compiler.quantize.conversions import convert
from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, rule
from qnn_ep.compiler.toolkit import Op
from qnn_ep.ir import constants
from qnn_ep.ir.chips import TILE_DEPTH
from qnn_ep.ir.encodings import UINT8, UINT16, Grid
from qnn_ep.ir.graph import Node
from qnn_ep.ir.tensor import Array, Tensor

# In elements. On smaller tables the compiler's cycle estimate shows no gain.
_LARGE_QUANTIZED, _LARGE_FLOAT = 1 << 19, 1 << 23
_PIECE = 2 * TILE_DEPTH


@rule(
    Op.Gather, stage=OPTIMIZE, tuned=True,
    condition="A constant matrix from 8 Mi floats or 512 Ki 16-bit elements, of which a quarter "
    "or less is read. Floats are read in pieces of 64, and 16-bit elements byte by byte.",
)  # fmt: skip
def table_lookups(b: Editor, node: Node) -> Outputs:
    """Reads only the wanted rows of an embedding table."""
    (table, indices), y = node.inputs, node.output
    if not table.is_constant or table.rank != 2 or node.params["axis"] or y.size > table.size / 4:
        return None
    if table.is_float and table.size >= _LARGE_FLOAT and table.shape[1] % _PIECE == 0:
        pieces = b.reshape(table, (table.shape[0], -1, _PIECE))
        rows = b.remake(node, [pieces, indices], y.like((*indices.shape, *pieces.shape[1:])))
        return b.reshape(rows, y.shape)
    is_wide = table.dtype == y.dtype == UINT16 and y.encoding and table.encoding == y.encoding
    return _by_bytes(b, node) if is_wide and table.size >= _LARGE_QUANTIZED else None


def _by_bytes(b: Editor, node: Node) -> Tensor:
    """Look up the high and the low bytes in tables of their own, and add them."""
    (table, indices), y = node.inputs, node.output
    _, scale, zero_point = Grid.of(table)

    def part(shift: int) -> Tensor:
        zero = (zero_point >> shift) & 0xFF
        narrow = Grid(UINT8, scale * 2**shift, zero)
        plane = constants.deferred(table.shape, UINT8, lambda: _byte(table, shift))
        inputs = [replace(plane, encoding=narrow.encoding), indices]
        rows = b.remake(node, inputs, narrow.tensor(y.shape))
        return convert(b, rows, Grid(UINT16, scale, zero << shift))

    return b.emit_into(Op.ElementWiseAdd, [part(8), part(0)], [y.like()])[0]


def _byte(table: Tensor, shift: int) -> Array:
    pairs = np.ascontiguousarray(table.value, "<u2").view(UINT8)
    return pairs[:, shift // 8 :: 2]
