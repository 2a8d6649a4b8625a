"""Moving a quantized tensor from one grid to another, and cancelling moves that undo each other."""

from __future__ import annotations

from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, rule
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor
from qnn_ep.ir.encodings import Grid
from qnn_ep.ir.graph import Node


def convert(b: Emitter, x: Tensor, grid: Grid) -> Tensor:
    """The real values of the quantized `x`, rounded to `grid`."""
    if (x.dtype, x.encoding) == (grid.dtype, grid.encoding):
        return x
    if x.is_constant:
        return grid.constant(x)
    return b.emit_into(Op.Convert, [x], [grid.tensor(x.shape)])[0]


def _converts_grids(node: Node) -> bool:
    x, y = node.inputs[0], node.output
    return node.op is Op.Convert and not x.is_constant and bool(x.encoding and y.encoding)


@rule(Op.Convert, stage=OPTIMIZE, where=_converts_grids)
def cancel_conversions(b: Editor, node: Node) -> Outputs:
    """Each unit computes unsigned and converts at its edges; between units, that cancels."""
    source = node.inputs[0]
    while (earlier := b.producers.get(source)) and _converts_grids(earlier):
        if not Grid.of(source).holds(Grid.of(earlier.inputs[0])):
            break
        source = earlier.inputs[0]
    if Grid.of(source) == Grid.of(node.output):
        return source
    return None if source is node.inputs[0] else b.reemit(node, [source])
