"""Operators that read neighbours. Past the true end, they must see what they would at an edge."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qnn_ep.compiler.padding.host import FLOAT64, INT64
from qnn_ep.compiler.padding.layouts import Layout, Layouts, Scaled
from qnn_ep.compiler.padding.padder import Padded, Padder
from qnn_ep.compiler.padding.rules.table import optional, packed, pads, repeating, replaced
from qnn_ep.compiler.registry import require
from qnn_ep.ir.source import SourceNode
from qnn_ep.ir.tensor import INT32

_SHIFTS_WITH_NO_SIZE = ("asymmetric", "half_pixel", "pytorch_half_pixel")


class _Window(NamedTuple):
    axis: int
    span: int  # From the first tap to the last.
    stride: int
    before: int
    after: int


def _windows(p: Padder, node: SourceNode) -> Iterator[_Window]:
    """Along the axes whose size changes."""
    flags, layouts = node.attributes, p.layouts(node.inputs[0])
    kernel = flags.get("kernel_shape") or p.bucket.shape(p.layouts(node.inputs[1])[2:])
    count, auto_pad = len(kernel), flags.get("auto_pad", "NOTSET")
    for index, taps in enumerate(kernel):
        if isinstance(layouts[index + 2], int):
            continue
        span = (taps - 1) * flags.get("dilations", [1] * count)[index] + 1
        stride = flags.get("strides", [1] * count)[index]
        widths = flags.get("pads", [0] * 2 * count)[index::count]
        if auto_pad.startswith("SAME"):
            require(stride == 1 and node.op != "ConvTranspose", "its pads change with the size")
            widths = ((span - 1) // 2, span // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1]
        require(not flags.get("ceil_mode") or stride == 1, "its pads change with the size")
        yield _Window(index + 2, span, stride, *widths)


def _keep(p: Padder, node: SourceNode, x: Padded, changed: dict[int, Layout]) -> None:
    sizes = p.symbols.histories(node.outputs[0])
    known = {0: x.layouts[0], **changed}
    layouts = tuple(known.get(axis, history[-1]) for axis, history in enumerate(sizes))
    require(isinstance(x.layouts[1], int), "the number of channels changes")
    y = p.keep(node, [x, *p.unpadded(node.inputs[1:])], layouts)
    p.results[node.outputs[0]] = y._replace(has_copies=y.has_copies and not changed)


def _scaled(layout: Layout, times: int, plus: int, over: int) -> Layout:
    return layout if (times, plus, over) == (1, 0, 1) else Scaled(layout, times, plus, over)


@pads("AveragePool Conv MaxPool")
def sliding(p: Padder, node: SourceNode) -> None:
    name, windows = node.inputs[0], list(_windows(p, node))
    require(not any(node.outputs[1:]), "its indices count the padding")
    mixing = [w.axis for w in windows if (w.span, w.stride, w.before, w.after) != (1, 1, 0, 0)]
    past_the_end = [w.axis for w in windows if w.after and w.axis in p.padded_axes(name)]
    if node.op == "MaxPool" and past_the_end:
        require(max(node.attributes.get("dilations", [1])) == 1, "it has gaps at a changing edge")
        x = repeating(p, name, mixing)
    else:
        x = p.filled(packed(p, name, mixing), past_the_end)
    changed = {
        w.axis: _scaled(x.layouts[w.axis], 1, w.before + w.after - w.span + w.stride, w.stride)
        for w in windows
    }
    _keep(p, node, x, changed)
    if node.op == "AveragePool" and past_the_end and not node.attributes.get("count_include_pad"):
        require(max(node.attributes.get("dilations", [1])) == 1, "it has gaps at a changing edge")
        y = p.results[node.outputs[0]]
        for window in (w for w in windows if w.axis in past_the_end):
            y = _without_counting_padding(p, y, x.layouts[window.axis], window)
        p.results[node.outputs[0]] = y


def _without_counting_padding(p: Padder, y: Padded, old: Layout, window: _Window) -> Padded:
    """Each mean, times the elements that its window counted over those that are true."""
    host, new, capacity = p.host, y.layouts[window.axis], p.bucket.capacity(old)
    starts = np.arange(p.bucket.capacity(new), dtype=INT64) * window.stride - window.before
    layouts = replaced((1,) * len(y.layouts), window.axis, new)

    def counted(size: str) -> str:
        inside = host.Sub(host.smaller(starts + window.span, size), starts.clip(0))
        return host.cast(host.Where(host.Less(inside, 1), 1, inside), FLOAT64)

    ratios = host.Div(counted(host.constant(capacity)), counted(host.size(old)))
    fed = p.feed(host.Reshape(ratios, list(p.bucket.shape(layouts))), layouts, p.dtype(y.name))
    return p.emit("Mul", [y, fed], y.layouts)


@pads("ConvTranspose")
def spreading(p: Padder, node: SourceNode) -> None:
    windows = list(_windows(p, node))
    require(not windows or "output_shape" not in node.attributes, "its pads change with the size")
    axes, extra = [w.axis for w in windows], node.attributes.get("output_padding", [0] * 3)
    x = p.filled(packed(p, node.inputs[0], axes), axes)
    changed = {
        w.axis: _scaled(
            x.layouts[w.axis],
            w.stride,
            w.span - w.stride - w.before - w.after + extra[w.axis - 2],
            1,
        )
        for w in windows
    }
    _keep(p, node, x, changed)


@pads("Resize Upsample")
def resize(p: Padder, node: SourceNode) -> None:
    """By whole factors, a changing axis is sampled at the same places whatever its size."""
    name, flags, sizes = node.inputs[0], node.attributes, optional(node, 3)
    own, histories = p.layouts(name), p.symbols.histories(node.outputs[0])
    is_plain = "axes" not in flags and flags.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    require(is_plain, "it chooses its axes or keeps their ratio")
    factors = {
        axis: max(histories[axis]) // max(p.symbols.history_of(layout))
        for axis, layout in enumerate(own)
        if not isinstance(layout, int)
    }
    stretched = [axis for axis, factor in factors.items() if factor != 1]
    mode = flags.get("coordinate_transformation_mode", "half_pixel")
    is_local = mode in _SHIFTS_WITH_NO_SIZE and flags.get("mode") != "cubic"
    require(not stretched or is_local, "where it samples depends on the size")
    for axis, factor in factors.items():
        is_whole = p.symbols.history_of(Scaled(own[axis], factor)) == histories[axis]
        require(is_whole, "it resizes a changing axis by a factor that is not whole")
    x = repeating(p, name, stretched)
    layouts: Layouts = tuple(
        _scaled(n, factors[axis], 0, 1) if axis in factors else histories[axis][-1]
        for axis, n in enumerate(x.layouts)
    )
    others = p.unpadded(node.inputs[1:3])
    if sizes:
        for entry, layout in zip(p.entries(sizes), layouts, strict=True):
            p.equate(p.layout_for(entry) if len(set(entry)) == 1 else layout, layout)
        p.expect(sizes, layouts)
        others.append(p.capacities(layouts))
    else:
        scales = flags.get("scales") or p.fixed(node.reads[-1])
        require(all(scales[a] == n for a, n in factors.items()), "its factor is not whole")
    p.keep(node, [x, *others], layouts)


@pads("GridSample")
def grid_sample(p: Padder, node: SourceNode) -> None:
    image = p.operand(node.inputs[0])
    batch, channels, *sides = image.layouts
    require(not any(map(p.bucket.is_padded, sides)), "where it samples depends on the size")
    grid = p.operand(node.inputs[1], replaced(p.layouts(node.inputs[1]), 0, batch))
    p.keep(node, [image, grid], (batch, channels, *grid.layouts[1:-1]))


@pads("GRU LSTM RNN")
def recurrent(p: Padder, node: SourceNode) -> None:
    """They can be told the length of each sequence."""
    require(not node.attributes.get("layout"), "the batch comes first")
    x = packed(p, node.inputs[0], [0])
    steps, batch, _ = x.layouts
    lengths = p.operand(node.inputs[4], (batch,)) if optional(node, 4) else None
    if p.bucket.is_padded(steps):
        host, size = p.host, p.host.size(steps)
        if lengths:
            is_beyond = host.Greater(host.cast(p.on_host(node.inputs[4]), INT64), size)
            host.check(host.Not(is_beyond), f"a length is beyond the input of '{node.label}'")
        else:
            lengths = p.feed(host.Expand(size, [p.bucket.capacity(batch)]), (batch,), INT32)
    directions, _, width = (history[-1] for history in p.symbols.histories(node.inputs[2]))
    state = directions, batch, width
    weights = p.unpadded(optional(node, place) for place in (1, 2, 3))
    initial = [p.operand(name, state) if name else None for name in node.inputs[5:7]]
    operands = [x, *weights, lengths, *initial, *p.unpadded(node.inputs[7:])]
    y = p.keep(node, operands, (steps, *state), state)
    if node.outputs[0]:
        p.results[node.outputs[0]] = y._replace(has_copies=False)
