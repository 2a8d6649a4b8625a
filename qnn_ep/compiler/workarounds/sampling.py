"""Pads and resizes that a backend rejects or miscomputes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qnn_ep.compiler.rule import FINAL, Editor, Outputs, on_cpu, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor, require
from qnn_ep.compiler.toolkit.sampling import Axis, interpolation
from qnn_ep.compiler.toolkit.taps import CONSTANT, EDGE, REFLECT, padded_by_gather, weighted_taps
from qnn_ep.compiler.workarounds.barriers import is_uniform
from qnn_ep.ir.graph import Node
from qnn_ep.ir.ops import PADS


def _gathered(b: Editor, node: Node, mode: str) -> Tensor:
    x = node.inputs[0]
    require(x.encoding == node.output.encoding, "the padding would have to requantize")
    return padded_by_gather(b, x, node.params["pad_amount"], mode)


@rule(
    Op.Pad, when=on_htp,
    fault="Pad in edge mode puts garbage in the padding, or fails to finalize, at every rank.",
)  # fmt: skip
def edge_pad(b: Editor, node: Node) -> Outputs:
    return _gathered(b, node, "edge") if node.params["scheme"] == EDGE else None


@rule(
    Op.Pad, when=on_cpu,
    fault="Pad in reflect mode is wrong unless it pads only the height and width of an image.",
)  # fmt: skip
def reflect_pad(b: Editor, node: Node) -> Outputs:
    return _gathered(b, node, "reflect") if node.params["scheme"] == REFLECT else None


@rule(Op.Pad, when=on_htp)
def reflect_pad_of_five_axes(b: Editor, node: Node) -> Outputs:
    rejected = node.params["scheme"] == REFLECT and node.output.rank > 4
    return _gathered(b, node, "reflect") if rejected else None


@rule(
    Op.Concat, *PADS, stage=FINAL, when=on_htp,
    fault="A constant Pad that pads the last axis only at its end can leave wrong values there. "
    "So can a quantized Concat with one number.",
)  # fmt: skip
def pad_at_end_of_last_axis(b: Editor, node: Node) -> Outputs:
    """The padding is joined on as a constant instead.

    This waits for the layout pass, after which most images have their channels last.
    """
    x, y = node.inputs[0], node.output
    if node.op is Op.Concat:
        is_pad = node.params["axis"] == y.rank - 1 and is_uniform(node.inputs[-1])
        return _joined(b, node.inputs, y) if y.encoding and is_pad else None
    if node.params["scheme"] != CONSTANT:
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


def _joined(b: Editor, parts: Sequence[Tensor], y: Tensor) -> Tensor:
    """On the last axis. If quantized, the last part goes first, and a Gather moves it back."""
    axis = y.rank - 1
    if not y.encoding:
        return b.emit_into(Op.Concat, parts, [y], axis=axis)[0]
    (turned,) = b.emit_into(Op.Concat, [parts[-1], *parts[:-1]], [y.like()], axis=axis)
    order = np.roll(np.arange(y.shape[-1]), -parts[-1].shape[-1])
    columns = b.take(b.reshape(turned, (-1, y.shape[-1], 1)), order, 1)  # See long_byte_gather.
    return b.emit_into(Op.Reshape, [columns], [y])[0]


@rule(
    Op.ResizeBilinear, when=on_cpu,
    fault="A half-pixel ResizeBilinear to a size of 1 takes the first element, not the middle.",
)  # fmt: skip
def resize_to_one(b: Editor, node: Node) -> Outputs:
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
