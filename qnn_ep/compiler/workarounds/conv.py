"""Convolutions that a backend rejects or miscomputes."""

from __future__ import annotations

from math import prod

import numpy as np

from qnn_ep.compiler.rule import FINAL, Editor, Outputs, on_cpu, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor, require
from qnn_ep.compiler.toolkit.maths import add, padded, padded_on, resized, total
from qnn_ep.compiler.toolkit.taps import spread_out
from qnn_ep.compiler.toolkit.window import span
from qnn_ep.compiler.workarounds.barriers import behind_barriers
from qnn_ep.ir import constants
from qnn_ep.ir.chips import TILE_DEPTH, TILE_HEIGHT
from qnn_ep.ir.graph import Node
from qnn_ep.ir.ops import CONVOLUTIONS, PADS

_MOST_USABLE_MB = 8  # With 16 MB of VTCM, a strided row goes wrong as early as with 8.
_MOST_CHANNELS = 256  # HTP cuts a depthwise convolution into parts of this many.


def _dilations(node: Node) -> tuple[int, ...]:
    return tuple(node.params.get("dilation", (1,) * (node.output.rank - 2)))


def _spans(node: Node) -> list[int]:
    return [span(k, d) for k, d in zip(node.inputs[1].shape, _dilations(node), strict=False)]


@rule(
    Op.Conv2d, when=on_htp,
    fault="A float convolution of height 1 whose output width is a multiple of 8 is wrong when "
    "its padding on each side exceeds an eighth of that width, as with a wide dilation.",
)  # fmt: skip
def dilated_conv(b: Editor, node: Node) -> Outputs:
    """One more output column, which is then dropped, keeps HTP off the faulty path.

    Less padding does not make a node safe, because HTP merges a Pad before it into it.
    """
    (x, w, *_), y, params = node.inputs, node.output, node.params
    if not x.is_float or (x.shape[1], w.shape[0], y.shape[1], params["stride"][1]) != (1, 1, 1, 1):
        return None
    width, (rows, (before, after)) = y.shape[2], params["pad_amount"]
    halo = _spans(node)[1] // 2
    if width % TILE_HEIGHT or halo <= width // TILE_HEIGHT or max(before, after) > halo:
        return None
    wider = {**params, "pad_amount": (rows, (before, after + 1))}
    y = b.emit(node.op, *node.inputs, shape=resized(y.shape, 2, width + 1), **wider)
    return b.slice(y, 2, 0, width)


@rule(
    Op.Conv2d, when=on_htp,
    fault="A convolution with one filter is wrong, or fails to finalize, when padding enlarges a "
    "line of pixels that is no longer than the kernel. Declined.",
)  # fmt: skip
def conv_of_short_line(b: Editor, node: Node) -> None:
    sizes, (*output, filters) = node.inputs[0].shape[1:3], node.output.shape[1:]
    is_short = min(sizes) == 1 and max(sizes) <= max(_spans(node))
    grows = any(new > old for new, old in zip(output, sizes, strict=True))
    require(not (filters == 1 and is_short and grows), "HTP miscomputes so small a convolution")


@rule(
    *CONVOLUTIONS, when=on_htp,
    fault="A convolution can return garbage where its window lies wholly in the padding.",
)  # fmt: skip
def conv_window_in_padding(b: Editor, node: Node) -> Outputs:
    """Only the windows that reach the input are computed. The others hold just the bias."""
    (x, w, *bias), y, params = node.inputs, node.output, node.params
    spans = _spans(node)
    if all(max(pair) < reach for pair, reach in zip(params["pad_amount"], spans, strict=True)):
        return None
    require(x.is_float, "HTP has no correct quantized form of a window that is all padding")
    pads, margins, sizes = [], [], []
    for axis, (reach, stride) in enumerate(zip(spans, params["stride"], strict=True), 1):
        starts = np.arange(y.shape[axis]) * stride - params["pad_amount"][axis - 1][0]
        live = np.flatnonzero((starts > -reach) & (starts < x.shape[axis]))
        require(live.size, "every window lies in the padding")
        first, end = int(starts[live[0]]), int(starts[live[-1]]) + reach
        pads.append((max(0, -first), max(0, end - x.shape[axis])))
        margins.append((int(live[0]), y.shape[axis] - 1 - int(live[-1])))
        sizes.append(live.size)
        x = b.slice(x, axis, max(0, first), None)
    shape = y.shape[0], *sizes, y.shape[-1]
    core = b.emit(node.op, x, w, shape=shape, **{**params, "pad_amount": pads})
    return add(b, padded(b, core, [(0, 0), *margins, (0, 0)]), next(iter(bias), None))


@rule(
    Op.DepthWiseConv2d, when=on_htp,
    fault="A depthwise convolution is wrong for more than 8 taps with a dilation of 2.",
)  # fmt: skip
def long_dilated_depthwise(b: Editor, node: Node) -> Outputs:
    """The dilation goes into the kernel, as zeros."""
    (x, w, *bias), dilations = node.inputs, _dilations(node)
    if 2 not in dilations or max(w.shape[:2]) <= 8:
        return None
    require(x.is_float, "HTP has no correct quantized form of this depthwise convolution")
    for axis, dilation in enumerate(dilations):
        w = spread_out(b, w, axis, dilation)
    return b.reemit(node, [x, w, *bias], dilation=(1, 1))


@rule(
    Op.DepthWiseConv2d, when=on_htp,
    fault="An 8-bit depthwise convolution of a few channels can be wrong if its kernel is shorter "
    "than 3 or longer than 7.",
)  # fmt: skip
def narrow_depthwise(b: Editor, node: Node) -> None:
    x, w = node.inputs[:2]
    safe = x.dtype.itemsize > 1 or x.shape[3] >= 8 or 3 <= max(w.shape[:2]) <= 7
    require(safe, "HTP has no correct 8-bit form of this depthwise convolution")


@rule(
    Op.Conv2d, Op.DepthWiseConv2d, when=on_htp,
    fault="A 1x1 convolution with a stride can be wrong if it is depthwise, or its height is 1.",
)  # fmt: skip
def strided_pointwise(b: Editor, node: Node) -> Outputs:
    """The stride becomes a slice."""
    (x, w, *bias), params = node.inputs, node.params
    is_faulty = node.op is Op.DepthWiseConv2d or x.shape[1] == 1
    if not is_faulty or w.shape[:2] != (1, 1) or max(params["stride"]) == 1:
        return None
    for axis, step in enumerate(params["stride"], 1):
        x = b.slice(x, axis, 0, None, step)
    return b.reemit(node, [x, w, *bias], stride=(1, 1))


@rule(
    Op.Conv2d, when=on_htp,
    fault="A convolution that makes one pixel ignores its padding, if its kernel is the size of "
    "the image.",
)  # fmt: skip
def whole_image_kernel(b: Editor, node: Node) -> Outputs:
    """The taps that meet only padding are dropped."""
    (x, w, *bias), pads = node.inputs, node.params["pad_amount"]
    if node.output.shape[1:3] != (1, 1) or not any(before for before, _ in pads):
        return None
    for axis, ((before, _), gap) in enumerate(zip(pads, _dilations(node), strict=True)):
        pixels = np.arange(w.shape[axis]) * gap - before
        taps = np.flatnonzero((pixels >= 0) & (pixels < x.shape[1 + axis])).tolist()
        require(taps, "every window lies in the padding")
        x = b.slice(x, 1 + axis, int(pixels[taps[0]]), int(pixels[taps[-1]]) + 1, gap)
        w = b.slice(w, axis, taps[0], taps[-1] + 1)
    plain = {"stride": (1, 1), "dilation": (1, 1), "pad_amount": ((0, 0), (0, 0))}
    return b.reemit(node, [x, w, *bias], **plain)


@rule(
    Op.DepthWiseConv2d, when=on_htp,
    fault="A depthwise convolution is wrong in float if it has just one or two channels more than "
    "a multiple of 256. A 16-bit 1x1 one, as for a BatchNormalization, crashes the compiler past "
    "256 channels.",
)  # fmt: skip
def deep_depthwise(b: Editor, node: Node) -> Outputs:
    """It is computed in groups of channels."""
    (x, *operands), y, depth = node.inputs, node.output, node.inputs[0].shape[3]
    is_pointwise = operands[0].shape[:2] == (1, 1)
    if x.is_float:
        is_faulty = not is_pointwise and depth % _MOST_CHANNELS in (1, 2)
    else:
        is_faulty = is_pointwise and x.dtype.itemsize == 2
    if not is_faulty or depth <= _MOST_CHANNELS or depth != y.shape[3]:
        return None
    parts, size = [], _MOST_CHANNELS - TILE_DEPTH if x.is_float else _MOST_CHANNELS
    for start in range(0, depth, size):
        inputs = [_channels_of(b, each, start, start + size) for each in (x, *operands)]
        parts.append(b.remake(node, inputs, y.like(resized(y.shape, 3, inputs[0].shape[3]))))
    return b.concat(parts, 3)


def _channels_of(b: Editor, x: Tensor, start: int, stop: int) -> Tensor:
    if x.is_constant:
        return constants.taken(x, np.arange(x.shape[-1])[start:stop], x.rank - 1)
    return b.slice(x, -1, start, stop)


@rule(
    Op.Conv2d, Op.DepthWiseConv2d, stage=FINAL, when=on_htp,
    fault="A convolution with a stride is wrong along a row that outgrows VTCM, as in raw audio.",
)  # fmt: skip
def long_strided_row(b: Editor, node: Node) -> Outputs:
    """It is computed stretch by stretch. The fault starts when a row fills most of the memory."""
    (x, *operands), y, reach = node.inputs, node.output, _spans(node)[1]
    stride, (rows, (before, _)) = node.params["stride"][1], node.params["pad_amount"]
    tiles = min(-(-x.shape[1] // TILE_HEIGHT), 2) * -(-x.shape[3] // TILE_DEPTH)
    column_bytes = tiles * TILE_HEIGHT * TILE_DEPTH * min(x.dtype.itemsize, 2)
    fitting = (min(b.target.vtcm_mb, _MOST_USABLE_MB) << 20) // 2 // column_bytes
    if max(node.params["stride"]) == 1 or x.shape[2] <= fitting or y.shape[2] == 1:
        return None
    count, parts = max(1, (fitting - reach) // stride), []
    for outputs in np.array_split(np.arange(y.shape[2]), max(2, -(-y.shape[2] // count))):
        start, stop = int(outputs[0]) * stride - before, int(outputs[-1]) * stride - before + reach
        pads = rows, (max(0, -start), max(0, stop - x.shape[2]))
        stretch = b.slice(x, 2, max(0, start), stop)
        like = y.like(resized(y.shape, 2, outputs.size))
        parts.append(b.remake(node, [stretch, *operands], like, pad_amount=pads))
    return b.concat(parts, 2)


@rule(
    *CONVOLUTIONS, stage=FINAL, when=on_htp,
    fault="HTP merges a Pad into the convolution after it, which is then wrong, or crashes, "
    "if a window lies wholly in the padding.",
)  # fmt: skip
def wide_pad_before_conv(b: Editor, node: Node) -> Outputs:
    x = node.inputs[0]
    source, order = b.producers.get(x), list(range(x.rank))
    pads = np.array([(0, 0), *node.params["pad_amount"], (0, 0)])
    while source and source.op in (Op.Transpose, *PADS):
        if source.op in PADS:
            pads += [source.params["pad_amount"][axis] for axis in order]
        else:
            order = [source.params["perm"][axis] for axis in order]
        source = b.producers.get(source.inputs[0])
    return None if np.all(pads[1:-1].max(axis=1) < _spans(node)) else behind_barriers(b, node)


@rule(Op.DepthWiseConv2d, when=on_htp)
def strided_dilated_depthwise(b: Editor, node: Node) -> Outputs:
    """HTP takes a stride or a dilation, but not both. The stride becomes a slice."""
    x, y, params = node.inputs[0], node.output, node.params
    if max(params["stride"]) == 1 or max(_dilations(node)) == 1:
        return None
    sizes = [x.shape[1 + i] + sum(params["pad_amount"][i]) - _spans(node)[i] + 1 for i in (0, 1)]
    dense = y.like((y.shape[0], *sizes, y.shape[3]))
    b.emit_into(node.op, node.inputs, [dense], **{**params, "stride": (1, 1)})
    steps = 1, *params["stride"], 1
    return b.select_ranges(dense, [range(0, n, s) for n, s in zip(dense.shape, steps, strict=True)])


@rule(Op.DepthWiseConv2d, when=on_cpu, fault="A context binary leaves out every DepthWiseConv2d.")
def depthwise_as_groups(b: Editor, node: Node) -> Outputs:
    """A Conv2d with a group for each channel takes the same weights."""
    channels = node.inputs[0].shape[3]
    return b.emit_into(Op.Conv2d, node.inputs, node.outputs, **node.params, group=channels)


def _as_planes(b: Editor, node: Node) -> Tensor:
    """A 3-D convolution as a sum of 2-D ones, one for each tap in depth."""
    (x, w, *bias), y, params = node.inputs, node.output, node.params
    require(x.is_float, "HTP has no correct quantized form of this 3-D convolution")
    (step, *stride), (gap, *dilation) = params["stride"], _dilations(node)
    x = padded_on(b, x, 1, *params["pad_amount"][0])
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
def dilated_conv3d(b: Editor, node: Node) -> Outputs:
    """HTP rejects most dilations in three axes."""
    return _as_planes(b, node) if max(_dilations(node)) > 1 else None
