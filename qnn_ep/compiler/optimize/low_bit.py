"""Hands weights of a few bits to HTP as they are, where it has a form for them.

Lowering expands such weights, which is right on any chip. This puts the small form back.
Only a convolution takes every such form, so a matrix product becomes one.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, rule
from qnn_ep.compiler.toolkit import Op, Tensor, require
from qnn_ep.ir import constants
from qnn_ep.ir.chips import TILE_DEPTH, chip
from qnn_ep.ir.encodings import INT8, Grid, bias_constant, centred, real
from qnn_ep.ir.graph import Node
from qnn_ep.ir.ops import POINTWISE
from qnn_ep.ir.tensor import FLOAT16, HALF_MAX, Array, Blocks, BlockScales, Encoding

MANY_WEIGHTS = 1 << 16  # Fewer are read in too few cycles to matter.
_BLOCK_SIZES = (16, 32, 64)
_LARGEST_MULTIPLE = 16  # In LPBQ, a block's scale is up to this many times its channel's.
_FLOAT_BLOCKS_SINCE = (2, 36, 0)  # The API of SDK 2.47.
# With more rows, expanding float blocks on the chip takes longer than reading half precision.
_FEW_ROWS = 64


@rule(
    Op.FullyConnected, Op.Conv2d, stage=OPTIMIZE, tuned=True,
    condition="From 64 Ki weights, and a chip that has a form for them: see "
    "[Low-bit weights](#low-bit-weights).",
)  # fmt: skip
def low_bit_weights(b: Editor, node: Node) -> Outputs:
    """Keeps weights of 2, 4 or 8 bits small, with a scale for each channel or block."""
    x, w, *bias = node.inputs
    if w.size < MANY_WEIGHTS or not all(c.is_constant for c in (w, *bias)):
        return None
    if node.op is Op.Conv2d:
        small = _in_4_bits(w) if x.encoding else None
        return small and b.reemit(node, [x, small, *_rescaled(x, small, bias)])
    if x.encoding and (small := _in_4_bits(w) or _as_lpbq(w.blocks, b.target.rounds_block_scales)):
        return _convolved(b, x, small, _rescaled(x, small, bias), node.output)
    if not chip(b.target.soc).has_half:
        return None
    if w.blocks and b.target.api_version >= _FLOAT_BLOCKS_SINCE:
        is_wanted = b.target.weight_goal == "smallest" or x.shape[0] <= _FEW_ROWS
        small = _as_float_blocks(w.blocks) if is_wanted else None
    else:
        small = _by_channel(w.quantized) if w.quantized and x.is_float else None
    return small and _in_half(b, node, small)


def _convolved(b: Editor, x: Tensor, w: Tensor, bias: list[Tensor], like: Tensor) -> Tensor:
    kernel = w if w.rank == 4 else b.with_rank(b.transpose(w, (1, 0)), 4)
    inputs = [b.with_rank(x, 4), kernel, *bias]
    (y,) = b.emit_into(Op.Conv2d, inputs, [like.like((1, 1, *like.shape))], **POINTWISE)
    return b.reshape(y, like.shape)


def _in_half(b: Editor, node: Node, w: Tensor) -> Tensor:
    """The product in half precision, whatever its activations are."""
    (x, _, *bias), y = node.inputs, node.output
    if x.encoding:
        require(max(Grid.of(x).reach, Grid.of(y).reach) <= HALF_MAX, "it needs more range")
        x = b.reshape(b.emit(Op.Dequantize, _in_tiles(b, x), dtype=FLOAT16), x.shape)
    bias = [b.constant(real(c), FLOAT16) for c in bias]
    product = _convolved(b, b.cast(x, FLOAT16), w, bias, Tensor(y.shape, FLOAT16))
    if y.encoding:
        tiles = _in_tiles(b, product)
        return b.reshape(b.emit_into(Op.Quantize, [tiles], [y.like(tiles.shape)])[0], y.shape)
    return b.cast(product, y.dtype)


def _in_tiles(b: Editor, x: Tensor) -> Tensor:
    """A single row converts 16 times faster when it is folded to fill HTP's tiles."""
    is_row = x.shape[0] == 1 and x.size % (2 * TILE_DEPTH) == 0
    return b.reshape(x, (1, -1, 2, TILE_DEPTH)) if is_row else x


def _rescaled(x: Tensor, w: Tensor, bias: list[Tensor]) -> list[Tensor]:
    assert w.encoding
    scales = Grid.of(x).scale * np.array(w.encoding.scales)
    steps = [c for c in (bias_constant(each, scales) for each in bias) if c]
    require(len(steps) == len(bias), "the bias does not fit int32")
    return steps


def _by_channel(w: Tensor) -> Tensor | None:
    """A matrix of signed bytes with a scale for each row, in 4 bits if they fit."""
    encoding = w.encoding
    if not encoding or encoding.axis != 0 or w.dtype.itemsize > 1:
        return None
    if small := _in_4_bits(w):
        return small
    return w if w.dtype == INT8 and not any(encoding.zero_points) else None


def _in_4_bits(w: Tensor) -> Tensor | None:
    """The same values, if each filter's are multiples of one number, from -8 to 7 times."""
    axis = 0 if w.rank == 2 else w.rank - 1
    if not w.encoding or w.dtype.itemsize > 1 or w.encoding.axis not in (None, axis):
        return None
    if np.unique(w.value.take(0, axis)).size > 16:  # This settles it for most weights.
        return None
    steps = np.moveaxis(centred(w), axis, 0).reshape(w.shape[axis], -1)
    units = np.maximum(np.gcd.reduce(steps, axis=1), 1)
    if (steps.min(1) < -8 * units).any() or (steps.max(1) > 7 * units).any():
        return None
    scales = (np.array(w.encoding.scales) * units).astype(np.float32)
    divisors = units.reshape([-1 if i == axis else 1 for i in range(w.rank)])
    small = constants.deferred(w.shape, INT8, lambda: centred(w) // divisors, w)
    return replace(small, encoding=Encoding(tuple(scales.tolist()), (0,) * scales.size, axis, 4))


def _fitting_bits(blocks: Blocks | None) -> int | None:
    """The width of the stored integers, if HTP takes blocks that lie as these do."""
    if not blocks or blocks.axis != 1 or blocks.size not in _BLOCK_SIZES:
        return None
    steps = blocks.steps
    if steps.shape[1] % blocks.size or steps.dtype.itemsize > 1:
        return None
    stored = steps.value
    low, high = int(stored.min()), int(stored.max())
    needed = 1 + max(high, -1 - low).bit_length() if steps.dtype == INT8 else high.bit_length()
    return next(bits for bits in (2, 4, 8) if bits >= needed)


def _middle(blocks: Blocks, bits: int) -> int:
    """What is taken from the stored integers to make them signed."""
    return 0 if blocks.steps.dtype == INT8 else 1 << (bits - 1)


def _kernel(steps: Tensor, middle: int, encoding: Encoding) -> Tensor:
    def signed() -> Array:
        return np.asarray(steps.value - steps.dtype.type(middle)).view(INT8).T

    shape = 1, 1, *steps.shape[::-1]
    return replace(constants.deferred(shape, INT8, signed, steps), encoding=encoding)


def _as_float_blocks(blocks: Blocks) -> Tensor | None:
    if not (bits := _fitting_bits(blocks)):
        return None
    middle = _middle(blocks, bits)
    offsets = middle - np.broadcast_to(blocks.zero_points, blocks.scales.shape).astype(np.float32)
    table = BlockScales(blocks.size, np.stack([blocks.scales, offsets], -1))
    return _kernel(blocks.steps, middle, Encoding((1.0,), (0,), bits=bits, blocks=table))


def _as_lpbq(blocks: Blocks | None, may_round: bool) -> Tensor | None:
    """In low-power block quantization, a block's scale is a small multiple of its channel's."""
    if not blocks or _fitting_bits(blocks) != 4:
        return None
    steps, middle, scales = blocks.steps, _middle(blocks, 4), blocks.scales
    if (blocks.zero_points != middle).any():
        return None
    units = _common_units(scales)
    if units is not None:
        multiples = np.rint(scales / units)
    elif may_round:
        units = np.abs(scales).max(1, keepdims=True) / _LARGEST_MULTIPLE
        units[units == 0] = 1
        multiples = np.ceil(np.abs(scales) / units).clip(1, _LARGEST_MULTIPLE)
        steps, middle = _rounded(blocks, middle, scales / (units * multiples)), 0
    else:
        return None
    table = BlockScales(blocks.size, multiples.astype(np.uint8))
    encoding = Encoding(tuple(units.ravel().tolist()), (0,) * units.size, 3, 4, table)
    return _kernel(steps, middle, encoding)


def _common_units(scales: Array) -> Array | None:
    """For each row, the number that all its scales are small multiples of, if all have one."""
    if not (scales > 0).all():
        return None
    largest = scales.max(1, keepdims=True)
    units = np.zeros_like(largest)
    for count in range(1, _LARGEST_MULTIPLE + 1):  # The finest unit wins, as it loses the least.
        multiples = scales * count / largest
        is_whole = np.abs(multiples / np.rint(multiples).clip(1) - 1) < 1e-5
        units = np.where(is_whole.all(1, keepdims=True), largest / count, units)
    return units if units.all() else None


def _rounded(blocks: Blocks, middle: int, factors: Array) -> Tensor:
    steps = blocks.steps

    def compute() -> Array:
        scaled = (steps.value.astype(np.float32) - middle) * factors.repeat(blocks.size, 1)
        return np.asarray(np.rint(scaled).clip(-8, 7))

    return constants.deferred(steps.shape, INT8, compute, steps)
