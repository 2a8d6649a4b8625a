"""Pads, slices, Tiles and Reshapes that HTP's compiler merges wrongly into a neighbour."""

from __future__ import annotations

from collections.abc import Iterator

from qnn_ep.lowering import Op, Tensor
from qnn_ep.lowering.taps import CONSTANT
from qnn_ep.passes.apart import Producers, is_pad, is_uniform, keeps_apart, maker_of
from qnn_ep.qnn.encodings import real
from qnn_ep.qnn.graph import Node
from qnn_ep.qnn.tensor import MAX_RANK

_CONVOLUTIONS = (Op.Conv2d, Op.Conv3d, Op.DepthWiseConv2d)
_WINDOWS = (
    *_CONVOLUTIONS, Op.L2Pool2d, Op.PoolAvg2d, Op.PoolAvg3d, Op.PoolMax2d, Op.PoolMax3d,
    Op.TransposeConv2d, Op.TransposeConv3d,
)  # fmt: skip
_REDUCTIONS = (Op.ReduceMax, Op.ReduceMean, Op.ReduceMin, Op.ReduceSum)
_SLICES = (Op.Gather, Op.Split, Op.StridedSlice)


def _filling(node: Node) -> float | None:
    """The number that a node pads with, if it does. A Concat with one number becomes a Pad."""
    if node.op is Op.Concat:
        return next((float(real(x).flat[0]) for x in node.inputs if is_uniform(x)), None)
    if is_pad(node) and node.params["scheme"] == CONSTANT:
        return float(node.params.get("pad_constant_value", 0))
    return None


def _padded_axes(node: Node) -> set[int]:
    """Where a node puts something before its input, or a window moves along it."""
    if node.op is Op.Concat:
        return {node.params["axis"]} if any(map(is_uniform, node.inputs)) else set()
    if is_pad(node):
        return {axis for axis, (before, _) in enumerate(node.params["pad_amount"]) if before}
    return set(range(1, node.output.rank - 1))


def _cropped_axes(node: Node) -> set[int]:
    """Where a node drops the start of its input."""
    if node.op is Op.StridedSlice:
        return {axis for axis, (start, _, _) in enumerate(node.params["ranges"]) if start}
    picks = node.op is Op.Gather and node.inputs[1].is_constant and node.inputs[1].size == 1
    return {node.params["axis"]} if picks or node.op is Op.Split else set()


@keeps_apart(
    Op.ElementWiseAdd, Op.ElementWiseDivide, Op.ElementWiseMultiply, Op.ElementWiseSubtract,
    quirk="Arithmetic drops a Tile of a last axis of 1, even if its other operand lacks that axis.",
)  # fmt: skip
def tiled_operand(node: Node, producers: Producers) -> Iterator[int]:
    def is_spread(x: Tensor) -> bool:
        tile = maker_of(x, producers)
        return bool(tile and tile.op is Op.Tile and tile.inputs[0].shape[-1] == 1)

    for place, (x, other) in enumerate((node.inputs, node.inputs[::-1])):
        if is_spread(x) and (other.shape != node.output.shape or is_spread(other)):
            yield place


@keeps_apart(
    Op.Concat, Op.Pad, *_WINDOWS,
    quirk="After a slice that drops the start of an axis, a Pad, a convolution or a pool can read "
    "what was dropped, or crash. So can a Pad after any slice of the last axis.",
)  # fmt: skip
def offset_slice(node: Node, producers: Producers) -> Iterator[int]:
    for place, x in enumerate(node.inputs):
        maker = maker_of(x, producers)
        if not maker or maker.op not in _SLICES:
            continue
        whole, cropped, padded = maker.inputs[0], _cropped_axes(maker), _padded_axes(node)
        has_same_axes = x in maker.outputs and x.rank == whole.rank
        meets = cropped & padded if has_same_axes else cropped and padded
        is_shorter = maker.op is Op.StridedSlice and maker.output.shape[-1] < whole.shape[-1]
        if meets or (is_shorter and is_pad(node)):
            yield place


@keeps_apart(Op.Reshape, quirk="A matrix product can crash if its result gets five axes.")
def product_on_five_axes(node: Node, producers: Producers) -> Iterator[int]:
    maker = maker_of(node.inputs[0], producers) if node.output.rank == MAX_RANK else None
    if maker and maker.op is Op.ElementWiseAdd:  # A bias.
        maker = maker_of(min(maker.inputs, key=lambda x: x.is_constant), producers)
    if maker and maker.op in (Op.FullyConnected, Op.MatMul):
        yield 0


@keeps_apart(
    Op.Concat, Op.Pad, *_REDUCTIONS, *_SLICES, *_WINDOWS,
    quirk="A Pad is merged into the pool, reduction, transposed convolution, Concat or Pad after "
    "it, which is then wrong or crashes. So is a convolution, unless the padding is zeros.",
)  # fmt: skip
def merged_pad(node: Node, producers: Producers) -> Iterator[int]:
    """The merge also reaches through a slice of the batch."""
    if node.op in _SLICES and (node.output.rank < 4 or 0 not in _cropped_axes(node)):
        return
    for place, x in enumerate(node.inputs):
        if (maker := maker_of(x, producers)) and (filling := _filling(maker)) is not None:
            is_safe = node.op in _CONVOLUTIONS and is_pad(maker) and filling == 0
            if not is_safe:
                yield place


@keeps_apart(
    Op.Reshape, *_CONVOLUTIONS,
    quirk="A convolution that makes one row or column of pixels is wrong if a Reshape then turns "
    "that line, or cuts it up when it is quantized. With uneven padding, as in a causal one, it is "
    "wrong before any such Reshape, and before another convolution.",
)  # fmt: skip
def reshaped_line(node: Node, producers: Producers) -> Iterator[int]:
    maker = maker_of(node.inputs[0], producers)
    if maker and maker.op is Op.Conv2d and maker.inputs[1].shape[:2] != (1, 1):
        shorter, longer = sorted(maker.output.shape[1:3])
        if shorter == 1 < longer and not _reads_line_correctly(node, maker):
            yield 0


def _reads_line_correctly(reader: Node, convolution: Node) -> bool:
    _, height, width, depth = convolution.output.shape
    before, after = convolution.params["pad_amount"][1]
    is_strided = convolution.params["stride"][1] > 1
    if reader.op is not Op.Reshape:
        return bool(height > 1 or is_strided or before == after)
    rows, columns = (1, *reader.output.stored_shape)[-2:]
    if height > 1 or (rows, columns) == (1, depth):
        return False
    folds_well = not is_strided and before == after and convolution.output.is_float
    return bool(folds_well or (columns == depth and (is_strided or rows % width == 0)))


@keeps_apart(
    Op.ElementWiseAdd, Op.ElementWiseMaximum, Op.ElementWiseMinimum,
    quirk="The sum of two slices, Pads or Tiles can be wrong. So can the sum, maximum or minimum "
    "of a tensor and itself.",
)  # fmt: skip
def like_operands(node: Node, producers: Producers) -> Iterator[int]:
    def is_moved(x: Tensor) -> bool:
        if not (maker := maker_of(x, producers)):
            return False
        cropped = _cropped_axes(maker) - {maker.inputs[0].rank - 1}
        if maker.op is Op.Tile or is_pad(maker) or cropped:
            return True
        return maker.op is Op.StridedSlice and is_moved(maker.inputs[0])

    x, other = node.inputs
    if x is other or (node.op is Op.ElementWiseAdd and is_moved(x) and is_moved(other)):
        yield 0


@keeps_apart(
    Op.Concat,
    quirk="A Concat does not requantize a Pad, a Tile or a HardSigmoid, nor an input of the graph "
    "that it gets by way of a Reshape or Transpose.",
)
def joined_input(node: Node, producers: Producers) -> Iterator[int]:
    for place, x in enumerate(node.inputs):
        is_missed = x in producers
        if maker := maker_of(x, producers):
            is_missed = is_pad(maker) or maker.op in (Op.Tile, Op.ElementWiseNeuron)
        if is_missed and x.encoding != node.output.encoding:
            yield place


@keeps_apart(
    *_WINDOWS,
    quirk="A convolution can be wrong, or crash, on images that were joined along their height.",
)
def stacked_images(node: Node, producers: Producers) -> Iterator[int]:
    maker = maker_of(node.inputs[0], producers)
    stacks = maker and maker.op is Op.Concat and maker.params["axis"] == maker.output.rank - 3
    if maker and stacks and any(part.shape[-3] > 1 for part in maker.inputs):
        yield 0


@keeps_apart(Op.Prelu, quirk="A Prelu can take the wrong slopes straight after a Reshape.")
def reshaped_slopes(node: Node, producers: Producers) -> Iterator[int]:
    x, slope = node.inputs
    maker = producers.get(x)
    if maker and maker.op is Op.Reshape and slope.size > 1:
        keeps_channels = slope.shape[-1:] == maker.inputs[0].shape[-1:] == (slope.size,)
        if not keeps_channels:
            yield 0
