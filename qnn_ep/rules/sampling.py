"""Pads and resizes that a backend rejects or miscomputes."""

from __future__ import annotations

from qnn_ep.lowering import Emitter, Op, Tensor, require
from qnn_ep.lowering.sampling import Axis, interpolation
from qnn_ep.lowering.taps import CONSTANT, EDGE, REFLECT, padded_by_gather, weighted_taps
from qnn_ep.passes.legalize import on_cpu, on_htp, rule
from qnn_ep.qnn.graph import Node


def _gathered(b: Emitter, node: Node, mode: str) -> Tensor:
    x = node.inputs[0]
    require(x.encoding == node.output.encoding, "the padding would have to requantize")
    return padded_by_gather(b, x, node.params["pad_amount"], mode)


@rule(
    Op.Pad,
    when=on_htp,
    quirk="Pad in edge mode puts garbage in the padding, or fails to finalize, at every rank.",
)
def edge_pad(b: Emitter, node: Node) -> Tensor | None:
    return _gathered(b, node, "edge") if node.params["scheme"] == EDGE else None


@rule(
    Op.Pad,
    when=on_cpu,
    quirk="Pad in reflect mode is wrong unless it pads only the height and width of an image.",
)
def reflect_pad(b: Emitter, node: Node) -> Tensor | None:
    return _gathered(b, node, "reflect") if node.params["scheme"] == REFLECT else None


@rule(Op.Pad, when=on_htp)
def reflect_pad_of_five_axes(b: Emitter, node: Node) -> Tensor | None:
    rejected = node.params["scheme"] == REFLECT and node.output.rank > 4
    return _gathered(b, node, "reflect") if rejected else None


@rule(
    Op.Pad,
    when=on_htp,
    quirk="A constant Pad of several axes writes wrong values if it pads the last axis only at "
    "its end.",
)
def pad_at_end_of_last_axis(b: Emitter, node: Node) -> Tensor | None:
    """An image is padded with its channels last. Otherwise the value is gathered from the start."""
    (x,), y, pairs = node.inputs, node.output, list(node.params["pad_amount"])
    before, after = pairs[-1]
    if node.params["scheme"] != CONSTANT or before or not after or not any(map(any, pairs[:-1])):
        return None

    def padded(source: Tensor, amounts: list[tuple[int, int]]) -> Tensor:
        shape = tuple(n + sum(pair) for n, pair in zip(source.shape, amounts, strict=True))
        params = {**node.params, "pad_amount": amounts}
        return b.emit_into(node.op, [source], [y.like(shape)], **params)[0]

    if y.rank == 4 and pairs[1] == (0, 0) and y.shape[1] > 1:
        return b.moveaxis(padded(b.moveaxis(x, 1, 3), [pairs[i] for i in (0, 2, 3, 1)]), 3, 1)
    order = [*range(1, x.shape[-1] + 1), *[0] * after]
    return b.take(padded(x, [*pairs[:-1], (1, 0)]), order, -1)


@rule(
    Op.ResizeBilinear,
    when=on_cpu,
    quirk="A half-pixel ResizeBilinear to a size of 1 takes the first element, not the middle.",
)
def resize_to_one(b: Emitter, node: Node) -> Tensor | None:
    x, shape = node.inputs[0], node.output.shape
    collapses = any(shape[axis] == 1 < x.shape[axis] for axis in (1, 2))
    if not collapses or not node.params.get("half_pixel_centers"):
        return None
    require(x.is_float, "the CPU backend has no correct quantized form of this resize")
    for axis in (1, 2):
        size, count = x.shape[axis], shape[axis]
        where = Axis(size, count, count / size).coordinates("half_pixel")
        x = weighted_taps(b, x, axis, *interpolation(where, size, None, 1, exclude_outside=False))
    return x
