"""Pads, slices, Tiles and Reshapes that HTP's compiler merges wrongly into a neighbour."""

from __future__ import annotations

from qnn_ep.compiler.rule import FINAL, Editor, Outputs, Pattern, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor
from qnn_ep.compiler.toolkit.taps import CONSTANT
from qnn_ep.compiler.workarounds.barriers import (
    ARITHMETIC,
    MAY_VANISH,
    behind_barriers,
    fusion_barrier,
    is_uniform,
    made_by,
    maker_of,
)
from qnn_ep.ir.encodings import real
from qnn_ep.ir.graph import Node
from qnn_ep.ir.ops import CONVOLUTIONS, PADS, WINDOWS
from qnn_ep.ir.tensor import BOOL, FLOAT16, MAX_RANK

_REDUCTIONS = (Op.ReduceMax, Op.ReduceMean, Op.ReduceMin, Op.ReduceSum)
_SLICES = (Op.Gather, Op.Split, Op.StridedSlice)


def _filling(node: Node) -> float | None:
    """The number that a node pads with, if it does. A Concat with one number becomes a Pad."""
    if node.op is Op.Concat:
        return next((float(real(x).flat[0]) for x in node.inputs if is_uniform(x)), None)
    if node.op in PADS and node.params["scheme"] == CONSTANT:
        return float(node.params.get("pad_constant_value", 0))
    return None


def _padded_axes(node: Node) -> set[int]:
    """Where a node puts something before its input, or a window moves along it."""
    if node.op is Op.Concat:
        return {node.params["axis"]} if any(map(is_uniform, node.inputs)) else set()
    if node.op in PADS:
        return {axis for axis, (before, _) in enumerate(node.params["pad_amount"]) if before}
    return set(range(1, node.output.rank - 1))


def _cropped_axes(node: Node) -> set[int]:
    """Where a node drops the start of its input."""
    if node.op is Op.StridedSlice:
        return {axis for axis, (start, _, _) in enumerate(node.params["ranges"]) if start}
    picks = node.op is Op.Gather and node.inputs[1].is_constant and node.inputs[1].size == 1
    return {node.params["axis"]} if picks or node.op is Op.Split else set()


@rule(
    *ARITHMETIC, stage=FINAL, when=on_htp,
    fault="Arithmetic drops a Tile of a last axis of 1, even if its other operand lacks that axis.",
)  # fmt: skip
def tiled_operand(b: Editor, node: Node) -> Outputs:
    def is_spread(x: Tensor) -> bool:
        tile = made_by(b, x, Op.Tile)
        return tile is not None and tile.inputs[0].shape[-1] == 1

    places = [
        place
        for place, (x, other) in enumerate((node.inputs, node.inputs[::-1]))
        if is_spread(x) and (other.shape != node.output.shape or is_spread(other))
    ]
    return behind_barriers(b, node, places)


@rule(
    Op.Concat, *PADS, *WINDOWS, stage=FINAL, when=on_htp,
    fault="After a slice that drops the start of an axis, a Pad, a convolution or a pool can read "
    "what was dropped, or crash. So can a Pad after any slice of the last axis.",
)  # fmt: skip
def offset_slice(b: Editor, node: Node) -> Outputs:
    def is_faulty(x: Tensor) -> bool:
        if not (maker := made_by(b, x, *_SLICES)):
            return False
        whole, cropped, padded = maker.inputs[0], _cropped_axes(maker), _padded_axes(node)
        has_same_axes = x in maker.outputs and x.rank == whole.rank
        meets = cropped & padded if has_same_axes else cropped and padded
        is_shorter = maker.op is Op.StridedSlice and maker.output.shape[-1] < whole.shape[-1]
        return bool(meets) or (is_shorter and node.op in PADS)

    return behind_barriers(b, node, [i for i, x in enumerate(node.inputs) if is_faulty(x)])


@rule(
    Op.Reshape, stage=FINAL, when=on_htp, where=lambda node: node.output.rank == MAX_RANK,
    fault="A matrix product can crash if its result gets five axes.",
)  # fmt: skip
def product_on_five_axes(b: Editor, node: Node) -> Outputs:
    x = node.inputs[0]
    if bias := made_by(b, x, Op.ElementWiseAdd):
        x = bias.inputs[1] if bias.inputs[0].is_constant else bias.inputs[0]
    return behind_barriers(b, node) if made_by(b, x, Op.FullyConnected, Op.MatMul) else None


@rule(
    Op.Reshape, stage=FINAL, when=on_htp, where=lambda node: node.inputs[0].rank == MAX_RANK,
    fault="A Reshape of five axes that end in 2 and 1 can fail to finalize if it keeps the 1, as "
    "for an operand that is broadcast.",
)  # fmt: skip
def pairs_on_five_axes(b: Editor, node: Node) -> Outputs:
    x = node.inputs[0]
    if x.shape[-2:] != (2, 1) or node.output.shape[-1:] != (1,) or x.dtype == BOOL:
        return None
    return b.reemit(node, [fusion_barrier(b, b.reshape(x, (-1,)))])


@rule(
    Op.Concat, *PADS, *_REDUCTIONS, *_SLICES, *WINDOWS, stage=FINAL, when=on_htp,
    fault="A Pad is merged into the pool, reduction, transposed convolution, Concat or Pad after "
    "it, which is then wrong or crashes. So is a convolution, unless the padding is zeros.",
)  # fmt: skip
def merged_pad(b: Editor, node: Node) -> Outputs:
    """The merge also reaches through a slice of the batch."""
    if node.op in _SLICES and (node.output.rank < 4 or 0 not in _cropped_axes(node)):
        return None

    def is_faulty(x: Tensor) -> bool:
        if not (maker := maker_of(b, x)) or (filling := _filling(maker)) is None:
            return False
        return not (node.op in CONVOLUTIONS and maker.op in PADS and filling == 0)

    return behind_barriers(b, node, [i for i, x in enumerate(node.inputs) if is_faulty(x)])


@rule(
    Op.Reshape, *CONVOLUTIONS, stage=FINAL, when=on_htp,
    fault="A convolution that makes one row or column of pixels is wrong if a Reshape then turns "
    "that line, or cuts it up when it is quantized. With uneven padding, as in a causal one, it is "
    "wrong before any such Reshape, and before another convolution. One that makes a single pixel "
    "of a row is wrong before a Reshape, if it has as many filters as the row has pixels.",
)  # fmt: skip
def reshaped_line(b: Editor, node: Node) -> Outputs:
    maker = made_by(b, node.inputs[0], Op.Conv2d)
    if maker and maker.inputs[1].shape[:2] != (1, 1):
        shorter, longer = sorted(maker.output.shape[1:3])
        if shorter == 1 < longer and not _reads_line_correctly(node, maker):
            return behind_barriers(b, node)
        sides, filters = sorted(maker.inputs[0].shape[1:3]), maker.output.shape[3]
        if longer == 1 and node.op is Op.Reshape and sides == [1, filters]:
            return behind_barriers(b, node)
    return None


def _reads_line_correctly(reader: Node, convolution: Node) -> bool:
    _, height, width, depth = convolution.output.shape
    before, after = convolution.params["pad_amount"][1]
    is_strided = convolution.params["stride"][1] > 1
    if reader.op is not Op.Reshape:
        return bool(height > 1 or is_strided or before == after)
    rows, columns = reader.output.width, reader.output.stored_shape[-1]
    if height > 1 or (rows, columns) == (1, depth):
        return False
    folds_well = not is_strided and before == after and convolution.output.is_float
    return bool(folds_well or (columns == depth and (is_strided or rows % width == 0)))


@rule(
    Op.ElementWiseAdd, Op.ElementWiseMaximum, Op.ElementWiseMinimum, stage=FINAL, when=on_htp,
    fault="The sum of two slices, Pads or Tiles can be wrong. So can the sum, maximum or minimum "
    "of a tensor and itself.",
)  # fmt: skip
def like_operands(b: Editor, node: Node) -> Outputs:
    def is_moved(x: Tensor) -> bool:
        if not (maker := maker_of(b, x)):
            return False
        cropped = _cropped_axes(maker) - {maker.inputs[0].rank - 1}
        if maker.op in (Op.Tile, *PADS) or cropped:
            return True
        return maker.op is Op.StridedSlice and is_moved(maker.inputs[0])

    x, other = node.inputs
    if x is other or (node.op is Op.ElementWiseAdd and is_moved(x) and is_moved(other)):
        return behind_barriers(b, node)
    return None


@rule(
    Op.Concat, stage=FINAL, when=on_htp,
    fault="A Concat does not requantize a Pad, a Tile or a HardSigmoid, nor an input of the graph "
    "that it gets by way of a Reshape or Transpose.",
)  # fmt: skip
def joined_input(b: Editor, node: Node) -> Outputs:
    def is_faulty(x: Tensor) -> bool:
        maker = maker_of(b, x)
        is_missed = (
            maker.op in (*PADS, Op.Tile, Op.ElementWiseNeuron) if maker else x in b.producers
        )
        return is_missed and x.encoding != node.output.encoding

    return behind_barriers(b, node, [i for i, x in enumerate(node.inputs) if is_faulty(x)])


@rule(
    *WINDOWS, stage=FINAL, when=on_htp,
    fault="A convolution can be wrong, or crash, on images that were joined along their height, "
    "or that were sliced and then tiled.",
)  # fmt: skip
def stacked_images(b: Editor, node: Node) -> Outputs:
    x = node.inputs[0]
    if (maker := made_by(b, x, Op.Concat)) and maker.params["axis"] == maker.output.rank - 3:
        return behind_barriers(b, node) if any(part.height > 1 for part in maker.inputs) else None
    tile = made_by(b, x, Op.Tile)
    return behind_barriers(b, node) if tile and made_by(b, tile.inputs[0], *_SLICES) else None


@rule(
    Op.Gather, stage=FINAL, when=on_htp,
    fault="In half precision, a Gather of columns fails to finalize after a Transpose from NHWC "
    "to NCHW.",
)  # fmt: skip
def transposed_columns(b: Editor, node: Node) -> Outputs:
    x = node.inputs[0]
    if x.dtype != FLOAT16 or node.params["axis"] != 3:
        return None
    while (maker := b.producers.get(x)) and maker.op in (*MAY_VANISH, Op.Relu):
        if maker.params.get("perm") == (0, 3, 1, 2):
            return behind_barriers(b, node)
        x = maker.inputs[0]
    return None


@rule(
    Pattern(Op.Prelu, Pattern(Op.Reshape, "before"), "slope"), stage=FINAL, when=on_htp,
    fault="A Prelu can take the wrong slopes straight after a Reshape.",
)  # fmt: skip
def reshaped_slopes(b: Editor, node: Node, before: Tensor, slope: Tensor) -> Outputs:
    keeps_channels = slope.shape[-1:] == before.shape[-1:] == (slope.size,)
    return None if slope.size == 1 or keeps_channels else behind_barriers(b, node)
