"""Convolutions that work on blocks of positions, with a block's phases among the channels.

Each is an ordinary convolution whose kernel has the old taps in new places, and zeros elsewhere.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qnn_ep.compiler.optimize.views import View
from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, graph_pass, rule
from qnn_ep.compiler.toolkit import Op, require
from qnn_ep.ir import constants
from qnn_ep.ir.chips import TILE_DEPTH
from qnn_ep.ir.graph import Graph, Node, is_move
from qnn_ep.ir.ops import Layout
from qnn_ep.ir.tensor import Array, Shape, Tensor

_NATIVE_TAPS = 7  # HTP convolves up to this many adjacent taps in one pass.
# On more channels, or on smaller images and signals, the compiler's cycle estimate shows no gain.
_IMAGE_CHANNELS, _IMAGE_SIDE, _LONG = 4, 32, 1024
_SIGNAL_CHANNELS = 16
_PHASES = 4  # The steps of a signal that are put side by side.


class _Axis(NamedTuple):
    """`taps[j, p, q]` is the old tap from phase p of block j to the output's phase q, or -1."""

    taps: Array
    padding: tuple[int, int]
    dilation: int


def _axis(
    offset: Callable[[Array, Array], Array],
    blocks: tuple[int, int],
    lengths: tuple[int, int],
    taps: int,
    dilation: int,
    reach: int,
) -> _Axis:
    """`offset(i, o)` is how far into the kernel input i lies for output o.

    `blocks` and `lengths` are the input's and the output's: the size of a block, and their number.
    No tap reads more than `reach` blocks away.
    """
    shifts, phases_in, phases_out = np.ogrid[-reach : reach + 1, : blocks[0], : blocks[1]]
    tap, between = np.divmod(offset(shifts * blocks[0] + phases_in, phases_out), dilation)
    table = np.where((between == 0) & (tap >= 0) & (tap < taps), tap, -1)
    used = np.flatnonzero((table >= 0).any((1, 2)))
    first, last = int(used[0]), int(used[-1])
    step = int(np.gcd.reduce(used - first)) if last - first >= _NATIVE_TAPS else 1
    padding = reach - first, lengths[1] + last - reach - lengths[0]
    require(min(padding) >= 0, "the kernel skips part of the input")
    return _Axis(table[first : last + 1 : step], padding, step)


def _forward(node: Node, axis: int, block: int) -> _Axis:
    """One axis of a convolution, whose output comes in blocks of this size."""
    x, taps = node.inputs[0], node.inputs[1].shape[axis]
    stride, before = node.params["stride"][axis], node.params["pad_amount"][axis][0]
    dilation = node.params.get("dilation", (1, 1))[axis]
    lengths = x.shape[axis + 1] // (block * stride), node.output.shape[axis + 1] // block
    blocks, reach = (block * stride, block), taps * dilation + before + 1
    return _axis(lambda i, o: i - o * stride + before, blocks, lengths, taps, dilation, reach)


def _convolve(b: Editor, node: Node, x: Tensor, down: _Axis, across: _Axis, shape: Shape) -> Tensor:
    """`node` on `x`, whose channels hold blocks."""
    _, w, *bias = node.inputs
    (height, rows_in, _), (width, columns_in, copies) = down.taps.shape, across.taps.shape
    zero = w.encoding.zero_points[0] if w.encoding else 0
    require(not w.encoding or len(set(w.encoding.zero_points)) == 1, "zero points differ")

    def arrange() -> Array:
        with_zeros = np.pad(w.value, ((0, 1), (0, 1), (0, 0), (0, 0)), constant_values=zero)
        picked = with_zeros[down.taps[:, None, :, None], across.taps[None, :, None]]
        return np.asarray(picked.swapaxes(4, 5))

    sizes = height, width, rows_in * columns_in * w.shape[2], copies * w.shape[3]
    operands = [_for_each_phase(w, constants.deferred(sizes, w.dtype, arrange), copies)]
    operands += [_for_each_phase(c, b.constant(np.tile(c.value, copies)), copies) for c in bias]
    return b.emit_into(
        Op.Conv2d,
        [x, *operands],
        [node.output.like(shape)],
        stride=(1, 1),
        dilation=(down.dilation, across.dilation),
        pad_amount=(down.padding, across.padding),
        group=1,
    )[0]


def _for_each_phase(old: Tensor, new: Tensor, copies: int) -> Tensor:
    """`new` with the encoding of `old`, whose output channels it repeats."""
    encoding = old.encoding
    if encoding and encoding.axis is not None:
        require(encoding.axis == old.rank - 1, "the scales are not by output channel")
        scales, zero_points = encoding.scales * copies, encoding.zero_points * copies
        encoding = replace(encoding, scales=scales, zero_points=zero_points)
    return replace(new, encoding=encoding)


def _is_ungrouped_and_constant(node: Node) -> bool:
    return node.params.get("group", 1) == 1 and all(c.is_constant for c in node.inputs[1:])


def _is_one_dimensional(node: Node) -> bool:
    heights = node.inputs[0].shape[1], node.inputs[1].shape[0], node.output.shape[1]
    return (
        heights == (1, 1, 1)
        and _is_ungrouped_and_constant(node)
        and not any(node.params["pad_amount"][0])
    )


_FLAT = _Axis(np.zeros((1, 1, 1), int), (0, 0), 1)


@rule(
    Op.Conv2d, stage=OPTIMIZE, tuned=True,
    condition="Up to 4 input channels, even sides from 32, and a kernel from 3 by 3.",
)  # fmt: skip
def space_to_depth(b: Editor, node: Node) -> Outputs:
    """Runs a convolution of stride 2 with stride 1, on blocks of 2 by 2 pixels."""
    x, w = node.inputs[:2]
    batch, height, width, channels = x.shape
    is_even = height % 2 == width % 2 == 0
    if not (node.params["stride"] == (2, 2) and is_even and _is_ungrouped_and_constant(node)):
        return None
    if channels > _IMAGE_CHANNELS or min(w.shape[:2]) < 3 or min(height, width) < _IMAGE_SIDE:
        return None
    shape = batch, height // 2, width // 2, channels * 4
    blocks = b.emit(Op.SpaceToDepth, x, shape=shape, block_size=(2, 2), mode=0)
    down, across = _forward(node, 0, 1), _forward(node, 1, 1)
    return _convolve(b, node, blocks, down, across, node.output.shape)


@rule(
    Op.Conv2d, stage=OPTIMIZE, tuned=True,
    condition="A stride's worth of steps has up to 16 channels in all, as in raw audio.",
)  # fmt: skip
def strided_signal(b: Editor, node: Node) -> Outputs:
    """Runs a strided 1-D convolution with stride 1, on blocks of steps."""
    (x, w, *bias), y, stride = node.inputs, node.output, node.params["stride"][1]
    batch, _, length, channels = x.shape
    if not _is_one_dimensional(node) or stride == 1 or stride * channels > _SIGNAL_CHANNELS:
        return None
    reach = (w.shape[1] - 1) * node.params.get("dilation", (1, 1))[1] + 1
    read = min(length, (y.shape[2] - 1) * stride + reach - node.params["pad_amount"][1][0])
    whole = -(-read // stride) * stride
    flat = b.reshape(x, (batch, length * channels))
    flat = b.pad(b.slice(flat, 1, 0, whole * channels), 1, 0, max(0, whole - length) * channels)
    fitted = node.with_inputs([x.like((batch, 1, whole, channels)), w, *bias])
    blocks = b.reshape(flat, (batch, 1, -1, stride * channels))
    return _convolve(b, node, blocks, _FLAT, _forward(fitted, 1, 1), y.shape)


@rule(
    Op.Conv2d, stage=OPTIMIZE, tuned=True,
    condition="Stride 1, and the kernel spans up to 7 steps.",
)  # fmt: skip
def dense_taps(b: Editor, node: Node) -> Outputs:
    """Fills the gaps of a dilated 1-D kernel with zeros."""
    dilation, taps = node.params.get("dilation", (1, 1))[1], node.inputs[1].shape[1]
    if not _is_one_dimensional(node) or node.params["stride"][1] > 1:
        return None
    if not taps <= (taps - 1) * dilation < _NATIVE_TAPS:
        return None
    return _convolve(b, node, node.inputs[0], _FLAT, _forward(node, 1, 1), node.output.shape)


@rule(
    Op.TransposeConv2d, stage=OPTIMIZE, tuned=True,
    condition="The stride divides the output's length, the filters are a multiple of 32, and a "
    "phase has up to 7 taps.",
)  # fmt: skip
def polyphase(b: Editor, node: Node) -> Outputs:
    """Runs a 1-D transposed convolution as a plain one that makes all phases at once."""
    x, w = node.inputs[:2]
    batch, _, length, filters = node.output.shape
    stride, before = node.params["stride"][1], node.params["pad_amount"][1][0]
    if not _is_one_dimensional(node) or stride < 2 or length % stride or filters % TILE_DEPTH:
        return None
    taps, lengths = w.shape[1], (x.shape[2], length // stride)
    across = _axis(
        lambda i, o: o + before - i * stride, (1, stride), lengths, taps, 1, taps + before
    )
    if len(across.taps) > _NATIVE_TAPS:
        return None
    blocks = _convolve(b, node, x, _FLAT, across, (batch, 1, lengths[1], stride * filters))
    return b.reshape(blocks, node.output.shape)


@graph_pass(
    tuned=True,
    condition="Float, up to 32 channels, a length from 1,024 that 4 divides, and a kernel that "
    "spans more than 7 steps.",
)
def fold_time(graph: Graph, rewriter: Rewriter) -> Graph:
    """Puts 4 steps of a signal side by side as channels, through a run of 1-D convolutions."""
    return _Phases(graph, rewriter).run()


def _length(x: Tensor) -> int | None:
    """That of a long signal with few channels."""
    if x.is_constant or x.rank < 2 or x.size != x.shape[-2] * x.shape[-1]:
        return None
    length, channels = x.shape[-2:]
    return length if length >= _LONG and length % _PHASES == 0 and channels <= TILE_DEPTH else None


def _blocked(x: Tensor) -> Shape:
    return 1, 1, x.shape[-2] // _PHASES, x.shape[-1] * _PHASES


class _Phases(View):
    """[length, channels] as [1, 1, length / 4, 4 * channels]."""

    def is_seed(self, node: Node) -> bool:
        if node.op is not Op.Conv2d or not node.output.is_float:
            return False
        reach = (node.inputs[1].shape[1] - 1) * node.params.get("dilation", (1, 1))[1]
        return bool(reach >= _NATIVE_TAPS)

    def kind(self, node: Node) -> int | None:
        x, y = node.inputs[0], node.output
        if (length := _length(y)) is None:
            return None
        if node.op is Op.Conv2d:
            fits = _length(x) == length and _is_one_dimensional(node)
            fits = fits and node.params["stride"][1] == 1
        elif node.op is Op.Reshape:
            fits = is_move(node) and _length(x) == length
        else:
            fits = node.op.layout is Layout.ELEMENTWISE and all(
                z.size == 1 or (_length(z) == length and z.size == y.size) for z in node.inputs
            )
        return length if fits else None

    def emit(self, node: Node) -> list[Tensor]:
        x, shape = node.inputs[0], _blocked(node.output)
        if node.op is Op.Conv2d:
            across = _forward(node, 1, _PHASES)
            return [_convolve(self.b, node, self.stand_in(x), _FLAT, across, shape)]
        inputs = [self.real(z) if z.size == 1 else self.stand_in(z) for z in node.inputs]
        return [self.b.remake(node, inputs, node.output.like(shape))]

    def enter(self, x: Tensor) -> Tensor:
        return self.edge.reshape(x, _blocked(x))
