"""Pads and resizes that a backend rejects or miscomputes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qnn_ep.lowering import Emitter, Op, Tensor, require
from qnn_ep.lowering.sampling import Axis, interpolation
from qnn_ep.lowering.taps import CONSTANT, EDGE, REFLECT, padded_by_gather, weighted_taps
from qnn_ep.passes.apart import is_pad, is_uniform
from qnn_ep.passes.legalize import graph_rule, on_cpu, on_htp, rule
from qnn_ep.passes.rewrite import rewrite
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.target import Target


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


@graph_rule(
    when=on_htp,
    quirk="A constant Pad that pads the last axis only at its end can leave wrong values there. "
    "So can a quantized Concat with one number.",
)
def pad_at_end_of_last_axis(graph: Graph, target: Target) -> Graph:
    """The padding is joined on as a constant instead.

    This waits for the layout pass, after which most images have their channels last.
    """

    def step(b: Emitter, node: Node) -> Tensor | None:
        x, y = node.inputs[0], node.output
        if node.op is Op.Concat and node.params["axis"] == y.rank - 1 and y.encoding:
            return _joined(b, node.inputs, y) if is_uniform(node.inputs[-1]) else None
        if not is_pad(node) or node.params["scheme"] != CONSTANT:
            return None
        *others, (before, after) = node.params["pad_amount"]
        if before or not after:
            return None
        if any(map(any, others)):
            params = {**node.params, "pad_amount": [*others, (0, 0)]}
            (x,) = b.emit_into(node.op, [x], [y.like((*y.shape[:-1], x.shape[-1]))], **params)
        value = np.array(node.params.get("pad_constant_value", 0))
        stored = y.encoding.quantize(value, y.dtype) if y.encoding else value.astype(y.dtype)
        shape = *y.shape[:-1], after
        return _joined(b, [x, Tensor(shape, y.dtype, y.encoding, np.full(shape, stored))], y)

    return rewrite(graph, target, step)


def _joined(b: Emitter, parts: Sequence[Tensor], y: Tensor) -> Tensor:
    """On the last axis. If quantized, the last part goes first, and a Gather moves it back."""
    axis = y.rank - 1
    if not y.encoding:
        return b.emit_into(Op.Concat, parts, [y], axis=axis)[0]
    (turned,) = b.emit_into(Op.Concat, [parts[-1], *parts[:-1]], [y.like()], axis=axis)
    order = np.roll(np.arange(y.shape[-1]), -parts[-1].shape[-1])
    columns = b.take(b.reshape(turned, (-1, y.shape[-1], 1)), order, 1)  # See long_byte_gather.
    return b.emit_into(Op.Reshape, [columns], [y])[0]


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
