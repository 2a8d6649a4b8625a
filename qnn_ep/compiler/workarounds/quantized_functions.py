"""HTP's limits and faults in quantized ops other than products."""

from __future__ import annotations

from math import prod

import numpy as np

from qnn_ep.compiler.quantize.conversions import convert
from qnn_ep.compiler.quantize.raw import rescaled
from qnn_ep.compiler.quantize.tables import look_up
from qnn_ep.compiler.rule import Editor, Outputs, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor, require
from qnn_ep.ir.chips import TILE_HEIGHT
from qnn_ep.ir.encodings import UINT8, UINT16, Grid, real
from qnn_ep.ir.folding import FOLDS
from qnn_ep.ir.graph import Node
from qnn_ep.ir.ops import HARD_SIGMOID, ROUNDINGS
from qnn_ep.ir.tensor import FLOAT32

_ALWAYS_TABULATED = (*ROUNDINGS, Op.ElementWiseAtan, Op.ElementWiseLog)
_APPROXIMATED = (Op.ElementWiseSin, Op.Elu, Op.Gelu, Op.Sigmoid, Op.Tanh)
_FINEST_STEP = 2.0**-18  # HTP's 16-bit approximations resolve no less.
_NEGLIGIBLE_STEP = 1 / 64
_UINT16_MAX = 65535
_UNIT_GRID = Grid(UINT16, 2.0**-16, 0)
_TANH_GRID = Grid(UINT16, 2.0**-15, 1 << 15)


def _by_way_of(b: Editor, node: Node, grid: Grid) -> Tensor:
    """Compute the node into `grid`, and convert that to the node's own."""
    (x, *rest), own = node.inputs, Grid.of(node.output)
    x = convert(b, x, Grid.of(x).widened()) if grid.is_wide else x
    y = b.emit_into(node.op, [x, *rest], [grid.tensor(node.output.shape)], **node.params)[0]
    return convert(b, y, own)


def _quantized(node: Node) -> bool:
    return bool(node.output.encoding and node.inputs[0].encoding)


def _in_8_bits(node: Node) -> bool:
    return _quantized(node) and not Grid.of(node.output).is_wide


def _in_16_bits(node: Node) -> bool:
    return _quantized(node) and Grid.of(node.output).is_wide


@rule(
    Op.Softmax, when=on_htp, where=_in_8_bits,
    fault="An 8-bit Softmax ignores the zero point of its output, and is many steps off when "
    "those steps are much finer than 1/256.",
)  # fmt: skip
def softmax_encoding(b: Editor, node: Node) -> Outputs:
    grid = Grid.of(node.output)
    if grid.scale < 0.75 / 256:
        return _by_way_of(b, node, grid.widened())
    unsigned = grid.unsigned()
    return _by_way_of(b, node, unsigned._replace(zero_point=0)) if unsigned.zero_point else None


@rule(
    *_ALWAYS_TABULATED, *_APPROXIMATED, when=on_htp, where=_in_16_bits,
    fault="In 16 bits, Log and the rounding ops wrap around at the ends of their range, Atan "
    "is wrong at some sizes, and other functions are far off when the steps of their output are "
    "finer than 2^-18.",
)  # fmt: skip
def wide_functions(b: Editor, node: Node) -> Outputs:
    grid = Grid.of(node.output)
    if node.op in _APPROXIMATED and grid.scale >= _FINEST_STEP:
        return None
    return look_up(b, node.inputs[0], lambda x: FOLDS[node.op](x, **node.params), grid)


@rule(
    Op.ReluMinMax, when=on_htp, where=_quantized,
    fault="A quantized clamp to a range that lacks zero can ignore the bound that is nearer zero.",
)  # fmt: skip
def clamp_without_zero(b: Editor, node: Node) -> Outputs:
    grid, low, high = Grid.of(node.output), node.params["min_value"], node.params["max_value"]
    if low <= 0 <= high:
        return None
    x = convert(b, node.inputs[0], grid)
    for op, bound in ((Op.ElementWiseMaximum, low), (Op.ElementWiseMinimum, high)):
        x = b.emit(op, x, convert(b, b.constant(bound, FLOAT32), grid))
    return x


@rule(
    Op.CumulativeSum, when=on_htp,
    fault="A quantized running sum carries on from its own rounded and saturated output.",
)  # fmt: skip
def quantized_running_sum(b: Editor, node: Node) -> None:
    require(not node.output.encoding, "a running sum cannot be quantized")


@rule(
    Op.ElementWiseNeuron, when=on_htp, where=_in_16_bits,
    fault="A 16-bit HardSigmoid ignores its output encoding, and always covers 0 to 1.",
)  # fmt: skip
def wide_hard_sigmoid(b: Editor, node: Node) -> Outputs:
    grid = Grid.of(node.output)
    if node.params["operation"] != HARD_SIGMOID:
        return None
    fits = grid.unsigned().zero_point == 0 and abs(grid.scale / _UNIT_GRID.scale - 1) < 2**-15
    return None if fits else _by_way_of(b, node, _UNIT_GRID)


@rule(
    Op.L2Norm,
    when=on_htp,
    where=_in_16_bits,
    fault="A 16-bit L2Norm wraps around instead of saturating.",
)
def wide_l2_norm(b: Editor, node: Node) -> Outputs:
    low, high = Grid.of(node.output).bounds
    if low < -1.001 and high > 1.001:
        return None
    return _by_way_of(b, node, Grid.covering(-1.01, 1.01))


@rule(
    Op.RmsNorm, when=on_htp, where=_in_8_bits,
    fault="An 8-bit RmsNorm is wrong for many shapes, such as [1, 9, 2, 64].",
)  # fmt: skip
def narrow_rms_norm(b: Editor, node: Node) -> Outputs:
    return _by_way_of(b, node, Grid.of(node.output).widened())


@rule(
    Op.Prelu, when=on_htp,
    fault="Prelu with 16-bit slopes fails to finalize unless they vary on the last axis alone.",
)  # fmt: skip
def wide_slopes(b: Editor, node: Node) -> Outputs:
    x, slope = node.inputs
    if not (slope.encoding and Grid.of(slope).is_wide) or slope.size == prod(slope.shape[-1:]):
        return None
    require(slope.size in slope.shape, "16-bit slopes may vary on one axis only")
    axis = slope.shape.index(slope.size) - slope.rank
    moved = b.moveaxis(x, axis, -1)
    inputs = [moved, b.reshape(slope, (-1,))]
    return b.moveaxis(b.emit_into(Op.Prelu, inputs, [node.output.like(moved.shape)])[0], -1, axis)


@rule(
    Op.Softmax, when=on_htp, where=_in_16_bits,
    fault="A 16-bit Softmax is far off when the steps of its input are finer than 2^-18.",
)  # fmt: skip
def softmax_of_fine_steps(b: Editor, node: Node) -> Outputs:
    x = node.inputs[0]
    finest = _FINEST_STEP / abs(node.params.get("beta", 1.0) or 1.0)
    if Grid.of(x).scale >= finest:
        return None
    # By way of 8 bits, since HTP would merge a single step back into the Softmax.
    narrow = Grid(UINT8, 2 * finest * 256, 128)
    coarser = convert(b, convert(b, x, narrow), narrow.widened())
    return b.reemit(node, [coarser])


@rule(
    Op.ElementWiseAdd, Op.ElementWiseDivide, when=on_htp, where=_quantized,
    fault="Adding zeros or tiny numbers, or dividing by 1, is dropped even if the result has "
    "another encoding.",
)  # fmt: skip
def neutral_operand(b: Editor, node: Node) -> Outputs:
    (x, c), y = node.inputs, node.output
    if not c.is_constant or x.shape != y.shape or x.encoding == y.encoding:
        return None
    grid, values = Grid.of(y), real(c)
    change = values if node.op is Op.ElementWiseAdd else (values - 1) * grid.reach
    return convert(b, x, grid) if np.abs(change).max() < _NEGLIGIBLE_STEP * grid.scale else None


@rule(
    Op.ElementWiseAdd, when=on_htp, where=_in_8_bits,
    fault="In 8 bits, the scalar in (x + scalar) * y * constant can be lost, as in a spelled-out "
    "Gelu. It is kept when it comes first.",
)  # fmt: skip
def scalar_addend(b: Editor, node: Node) -> Outputs:
    x, c = node.inputs
    if x.is_constant or not (c.is_constant and c.size == 1):
        return None
    return b.reemit(node, [c, x])


@rule(
    Op.ElementWiseSubtract, when=on_htp, where=_in_16_bits,
    fault="In 16 bits, a negative scalar is taken wrongly from a tensor that is all negative.",
)  # fmt: skip
def negative_subtrahend(b: Editor, node: Node) -> Outputs:
    x, c = node.inputs
    if not (c.is_constant and c.size == 1 and real(c).item() < 0):
        return None
    size = Grid(UINT16, -real(c).item() / _UINT16_MAX, 0)
    addend = Tensor(c.shape, UINT16, size.encoding, np.full(c.shape, _UINT16_MAX, UINT16))
    return b.emit_into(Op.ElementWiseAdd, [x, addend], node.outputs)


@rule(Op.Tanh, when=on_htp, where=_in_16_bits)
def wide_tanh(b: Editor, node: Node) -> Outputs:
    """In 16 bits there is a kernel for just one output encoding."""
    return None if Grid.of(node.output) == _TANH_GRID else _by_way_of(b, node, _TANH_GRID)


@rule(Op.Tanh, when=on_htp, where=_in_16_bits, fault="A 16-bit Tanh of exactly 16 rows is wrong.")
def tanh_of_16_rows(b: Editor, node: Node) -> Outputs:
    x, y = node.inputs[0], node.output
    if (x.height, x.width) != (1, 2 * TILE_HEIGHT):
        return None
    folded = b.reshape(x, (-1, 2, TILE_HEIGHT, x.shape[-1]))
    return b.reshape(b.emit_into(Op.Tanh, [folded], [y.like(folded.shape)])[0], y.shape)


@rule(
    Op.Convert, when=on_htp, where=_in_16_bits,
    fault="After a Convert between two 16-bit scales, a per-channel convolution scales its bias "
    "wrongly.",
)  # fmt: skip
def wide_rescaling(b: Editor, node: Node) -> Outputs:
    x, grid = node.inputs[0], Grid.of(node.output)
    if not x.dtype == grid.dtype == UINT16 or Grid.of(x).scale == grid.scale:
        return None
    return rescaled(b, x, 1.0, grid)
