"""Pads and resizes that a backend rejects or miscomputes."""

from __future__ import annotations

from qnn_ep.lowering import Emitter, Op, Tensor, require
from qnn_ep.lowering.sampling import Axis, interpolation
from qnn_ep.lowering.taps import CONSTANT, EDGE, REFLECT, padded_by_gather, weighted_taps
from qnn_ep.passes.legalize import graph_rule, on_cpu, on_htp, rule
from qnn_ep.passes.rewrite import rewrite
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.target import Target
from qnn_ep.qnn.tensor import INT32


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
    quirk="A constant Pad of several axes writes wrong values if it pads the last axis only at "
    "its end.",
)
def pad_at_end_of_last_axis(graph: Graph, target: Target) -> Graph:
    """The axis is padded at its start instead, and a Gather moves that value to the end.

    This waits for the layout pass, after which most images have their channels last.
    """

    def step(b: Emitter, node: Node) -> Tensor | None:
        # A quantized Pad has a definition of its own, for the type of its value.
        if node.op.name != Op.Pad.name or node.params["scheme"] != CONSTANT:
            return None
        y, (*others, (before, after)) = node.output, node.params["pad_amount"]
        if before or not after or not any(map(any, others)):
            return None
        size = y.shape[-1] - after
        shifted = y.like((*y.shape[:-1], 1 + size))
        params = {**node.params, "pad_amount": [*others, (1, 0)]}
        b.emit_into(node.op, node.inputs, [shifted], **params)
        order = b.constant([*range(1, 1 + size), *[0] * after], INT32)
        return b.emit_into(Op.Gather, [shifted, order], [y], axis=y.rank - 1)[0]

    return rewrite(graph, target, step)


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
