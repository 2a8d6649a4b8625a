"""A Pad that a convolution can do by itself, as in exports of TensorFlow's SAME padding."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, rule
from qnn_ep.compiler.toolkit import Op
from qnn_ep.compiler.toolkit.taps import CONSTANT
from qnn_ep.ir.graph import Node, is_move
from qnn_ep.ir.ops import PADS


@rule(
    Op.Conv2d, Op.DepthWiseConv2d, stage=OPTIMIZE, tuned=True,
    condition="It pads height and width with zeros, by less than the kernel's size.",
)  # fmt: skip
def pad_in_convolution(b: Editor, node: Node) -> Outputs:
    """Moves a Pad into the convolution after it, where it needs no workaround."""
    pad, move = b.sole_producer(node.inputs[0]), None
    if pad and pad.op is Op.Transpose and is_move(pad):
        pad, move = b.sole_producer(pad.inputs[0]), pad
    if not pad or pad.op not in PADS or pad.inputs[0].encoding != pad.output.encoding:
        return None
    if pad.params["scheme"] != CONSTANT or pad.params.get("pad_constant_value", 0):
        return None
    order = move.params["perm"] if move else range(pad.output.rank)
    amounts = np.array(pad.params["pad_amount"])[list(order)]
    both = amounts[1:3] + node.params["pad_amount"]
    if amounts[[0, 3]].any() or (both.max(1) >= node.inputs[1].shape[:2]).any():
        return None
    inputs = [b.transpose(pad.inputs[0], order), *node.inputs[1:]]
    return b.reemit(node, inputs, pad_amount=both.tolist())
