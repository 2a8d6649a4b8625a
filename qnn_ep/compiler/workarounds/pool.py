"""Pools that HTP miscomputes."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.rule import Editor, Outputs, on_htp, rule
from qnn_ep.compiler.toolkit import Op, require
from qnn_ep.compiler.toolkit.maths import multiply, resized
from qnn_ep.compiler.toolkit.taps import weighted_taps
from qnn_ep.compiler.toolkit.window import Window
from qnn_ep.ir.chips import TILE_HEIGHT
from qnn_ep.ir.graph import Node

_WIDE = TILE_HEIGHT  # Windows as wide as one of HTP's tiles take other code paths.


def _window(node: Node) -> Window:
    params, sizes, output = node.params, node.inputs[0].shape[1:3], node.output.shape[1:3]
    return Window(
        sizes, params["filter_size"], params["stride"], (1, 1), params["pad_amount"], output
    )


def _is_padded(win: Window) -> bool:
    return any(map(any, win.pad_pairs))


def _is_global(win: Window) -> bool:
    return win.kernel == win.sizes and not _is_padded(win)


def _averages_correctly(win: Window, channels: int, *, quantized: bool) -> bool:
    if _is_global(win):
        return True
    if max(win.kernel) >= _WIDE:
        return False
    if not quantized:
        return not _is_padded(win) and min(win.strides) > 1 and win.output[1] > 2
    side = win.kernel[0]
    centred = win.kernel == (side, side) and side % 2 and set(win.pad_pairs) == {(side // 2,) * 2}
    fits = min(win.sizes) >= side and channels > 1
    return not _is_padded(win) or bool(centred and fits and win.strides == (1, 1))


@rule(
    Op.PoolAvg2d, Op.PoolMax2d, when=on_htp,
    fault="A pool that makes one pixel can read the whole image, although its window is smaller.",
)  # fmt: skip
def single_window(b: Editor, node: Node) -> Outputs:
    x, win = node.inputs[0], _window(node)
    if win.output != (1, 1) or _is_padded(win):
        return None
    for axis, side in enumerate(win.kernel, 1):
        x = b.slice(x, axis, 0, side)
    return None if x.shape == node.inputs[0].shape else b.reemit(node, [x])


@rule(
    Op.PoolAvg2d, when=on_htp,
    fault="PoolAvg2d is wrong, or crashes, for many windows that have padding, a stride of 1 or a "
    "side of 8 and more.",
)  # fmt: skip
def average_pool(b: Editor, node: Node) -> Outputs:
    x, win = node.inputs[0], _window(node)
    if _averages_correctly(win, x.shape[3], quantized=not x.is_float):
        return None
    require(x.is_float, "HTP has no correct quantized form of this average pool")
    counts_padding = node.params.get("count_pad_for_edges", False)
    counts = [(win.inside(axis) | counts_padding).sum(axis=1) for axis in (0, 1)]
    if max(win.kernel) >= _WIDE:
        for axis in (0, 1):
            weights = win.inside(axis) / counts[axis][:, None]
            x = weighted_taps(b, x, 1 + axis, win.positions(axis), weights)
        return x
    area = win.kernel[0] * win.kernel[1]
    y = b.emit(
        Op.DepthWiseConv2d if x.shape[3] > 1 else Op.Conv2d,
        x,
        b.full((*win.kernel, 1, x.shape[3]), 1 / area, x.dtype),
        shape=node.output.shape,
        stride=win.strides,
        pad_amount=win.pad_pairs,
    )
    correction = area / np.outer(*counts)
    return y if np.all(correction == 1) else multiply(b, y, correction[None, ..., None])


@rule(
    Op.PoolMax2d, when=on_htp,
    fault="A float PoolMax2d with strides of 2 is wrong, or crashes, for sides other than 2 and 3 "
    "or windows half in the padding; a quantized one, for strides of 8 and more.",
)  # fmt: skip
def wide_max_pool(b: Editor, node: Node) -> Outputs:
    x, win = node.inputs[0], _window(node)
    if _is_global(win):
        return None
    require(
        x.is_float or max(win.strides) < _WIDE, "HTP has no correct quantized form of this pool"
    )
    ordinary = all(
        2 * pad < k and k in (2, 3) for k, (pad, _) in zip(win.kernel, win.pad_pairs, strict=True)
    )
    if not x.is_float or win.strides != (2, 2) or ordinary:
        return None
    for axis in (0, 1):
        x = b.emit(
            node.op,
            x,
            shape=resized(x.shape, 1 + axis, win.output[axis]),
            filter_size=resized((1, 1), axis, win.kernel[axis]),
            stride=resized((1, 1), axis, 2),
            pad_amount=[win.pad_pairs[i] if i == axis else (0, 0) for i in (0, 1)],
        )
    return x
