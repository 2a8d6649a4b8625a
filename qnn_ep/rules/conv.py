"""Convolutions that a backend rejects or miscomputes."""

from __future__ import annotations

from qnn_ep.lowering import Emitter, Op, Tensor
from qnn_ep.lowering.maths import resized
from qnn_ep.lowering.window import span
from qnn_ep.passes.legalize import on_htp, rule
from qnn_ep.qnn.graph import Node

_TILE_ROWS = 8


@rule(
    Op.Conv2d,
    when=on_htp,
    quirk="A float convolution of height 1 whose output width is a multiple of 8 is wrong when "
    "its padding on each side exceeds an eighth of that width, as with a wide dilation.",
)
def dilated_conv(b: Emitter, node: Node) -> Tensor | None:
    """One more output column, which is then dropped, keeps HTP off the faulty path.

    Less padding does not make a node safe, because HTP merges a Pad before it into it.
    """
    (x, w, *_), y, params = node.inputs, node.output, node.params
    if not x.is_float or (x.shape[1], w.shape[0], y.shape[1], params["stride"][1]) != (1, 1, 1, 1):
        return None
    width, (rows, (before, after)) = y.shape[2], params["pad_amount"]
    halo = span(w.shape[1], params.get("dilation", (1, 1))[1]) // 2
    if width % _TILE_ROWS or halo <= width // _TILE_ROWS or max(before, after) > halo:
        return None
    wider = {**params, "pad_amount": (rows, (before, after + 1))}
    return b.slice(
        b.emit(node.op, *node.inputs, shape=resized(y.shape, 2, width + 1), **wider), 2, 0, width
    )
