"""Convolutions that a backend rejects or miscomputes."""

from __future__ import annotations

from math import prod

from qnn_ep.lowering import Emitter, Op, Tensor, require
from qnn_ep.lowering.maths import add, filled, resized, total
from qnn_ep.lowering.window import span
from qnn_ep.passes.legalize import on_htp, rule
from qnn_ep.qnn.graph import Node

_TILE_ROWS = 8


def _dilations(node: Node) -> tuple[int, ...]:
    return tuple(node.params.get("dilation", (1,) * (node.output.rank - 2)))


def _spans(node: Node) -> list[int]:
    return [span(k, d) for k, d in zip(node.inputs[1].shape, _dilations(node), strict=False)]


def _between_zeros(b: Emitter, x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Padding that HTP does not merge into the next op, as it would a Pad."""
    head, tail = (filled(b, resized(x.shape, axis, n), 0, like=x) for n in (before, after))
    return b.concat([head, x, tail], axis)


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
    halo = _spans(node)[1] // 2
    if width % _TILE_ROWS or halo <= width // _TILE_ROWS or max(before, after) > halo:
        return None
    wider = {**params, "pad_amount": (rows, (before, after + 1))}
    y = b.emit(node.op, *node.inputs, shape=resized(y.shape, 2, width + 1), **wider)
    return b.slice(y, 2, 0, width)


@rule(
    Op.Conv2d,
    Op.DepthWiseConv2d,
    when=on_htp,
    quirk="A float convolution can return garbage where its window lies wholly in the padding.",
)
def conv_window_in_padding(b: Emitter, node: Node) -> Tensor | None:
    (x, *weights), pads = node.inputs, list(node.params["pad_amount"])
    excessive = [axis for axis, reach in enumerate(_spans(node)) if max(pads[axis]) >= reach]
    if not excessive or not x.is_float:
        return None
    for axis in excessive:
        x, pads[axis] = _between_zeros(b, x, 1 + axis, *pads[axis]), (0, 0)
    params = {**node.params, "pad_amount": pads}
    return b.emit_into(node.op, [x, *weights], node.outputs, **params)[0]


@rule(Op.DepthWiseConv2d, when=on_htp)
def strided_dilated_depthwise(b: Emitter, node: Node) -> Tensor | None:
    """HTP takes a stride or a dilation, but not both. The stride becomes a slice."""
    x, y, params = node.inputs[0], node.output, node.params
    if max(params["stride"]) == 1 or max(_dilations(node)) == 1:
        return None
    sizes = [x.shape[1 + i] + sum(params["pad_amount"][i]) - _spans(node)[i] + 1 for i in (0, 1)]
    dense = y.like((y.shape[0], *sizes, y.shape[3]))
    b.emit_into(node.op, node.inputs, [dense], **{**params, "stride": (1, 1)})
    steps = 1, *params["stride"], 1
    return b.select_ranges(dense, [range(0, n, s) for n, s in zip(dense.shape, steps, strict=True)])


def _as_planes(b: Emitter, node: Node) -> Tensor:
    """A 3-D convolution as a sum of 2-D ones, one for each tap in depth."""
    (x, w, *bias), y, params = node.inputs, node.output, node.params
    require(x.is_float, "HTP has no correct quantized form of this 3-D convolution")
    (step, *stride), (gap, *dilation) = params["stride"], _dilations(node)
    x = _between_zeros(b, x, 1, *params["pad_amount"][0])
    batch, depth = y.shape[:2]

    def plane(tap: int) -> Tensor:
        images = b.slice(x, 1, tap * gap, tap * gap + (depth - 1) * step + 1, step)
        return b.emit(
            Op.Conv2d,
            b.reshape(images, (batch * depth, *x.shape[2:])),
            b.reshape(b.slice(w, 0, tap, tap + 1), w.shape[1:]),
            shape=(prod(y.shape[:2]), *y.shape[2:]),
            stride=stride,
            dilation=dilation,
            pad_amount=params["pad_amount"][1:],
            group=params.get("group", 1),
        )

    summed = total(b, map(plane, range(w.shape[0])))
    return b.reshape(add(b, summed, next(iter(bias), None)), y.shape)


@rule(Op.Conv3d, when=on_htp)
def dilated_conv3d(b: Emitter, node: Node) -> Tensor | None:
    """HTP rejects most dilations in three axes."""
    return _as_planes(b, node) if max(_dilations(node)) > 1 else None


@rule(
    Op.Conv3d,
    when=on_htp,
    quirk="A float 3-D convolution can return garbage where its window lies wholly in the padding.",
)
def conv3d_window_in_padding(b: Emitter, node: Node) -> Tensor | None:
    pairs = zip(node.params["pad_amount"], _spans(node), strict=True)
    excessive = any(max(pair) >= reach for pair, reach in pairs)
    return _as_planes(b, node) if excessive and node.inputs[0].is_float else None
