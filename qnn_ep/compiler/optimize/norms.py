"""Normalizations that exporters write in a form that is slow on HTP."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.quantize.operands import Needs, norm_operands
from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, Pattern, rule
from qnn_ep.compiler.toolkit import Op, Tensor
from qnn_ep.ir import constants
from qnn_ep.ir.chips import TILE_DEPTH
from qnn_ep.ir.encodings import UINT16, Grid, real
from qnn_ep.ir.graph import Node, is_move
from qnn_ep.ir.tensor import FLOAT32

_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_GROUPS = Pattern(
    Op.Transpose,
    Pattern(Op.Reshape, "x", where=is_move),
    where=lambda node: is_move(node) and node.params["perm"] == _TO_CHANNELS_LAST,
)


@rule(
    Pattern(Op.InstanceNorm, _GROUPS), stage=OPTIMIZE, tuned=True,
    condition="The Reshape puts whole channels together, and the gain and bias are constants.",
)  # fmt: skip
def group_norms(b: Editor, node: Node, x: Tensor) -> Outputs:
    """Runs PyTorch's Reshape, InstanceNormalization, Reshape as one GroupNorm."""
    y, parameters = node.output, node.inputs[1:]
    batch, height, width, groups = y.shape
    if x.rank < 3 or x.shape[0] != batch or x.shape[1] % groups or x.shape[1] == groups:
        return None
    if not all(p.is_constant for p in parameters):
        return None
    channels = x.shape[1]
    image = b.transpose(b.reshape(x, (batch, channels, -1, x.shape[-1])), _TO_CHANNELS_LAST)
    group_of = np.arange(channels) // (channels // groups)
    inputs = [image, *(constants.taken(p, group_of, 0) for p in parameters)]
    (normed,) = b.emit_into(
        Op.GroupNorm, inputs, [y.like(image.shape)], epsilon=node.params["epsilon"], group=groups
    )
    # These cancel with the moves that follow the InstanceNorm.
    grouped = b.reshape(b.transpose(normed, _TO_CHANNELS_FIRST), (batch, groups, height, width))
    return b.transpose(grouped, _TO_CHANNELS_LAST)


def _is_times_one(node: Node) -> bool:
    c = node.inputs[-1]
    return node.op is Op.ElementWiseMultiply and c.is_constant and np.allclose(real(c), 1)


_SHORT_ROW = range(64, 1025)  # A longer one hides behind the reading of its layer's weights.
_SQUARE = Pattern(Op.ElementWiseMultiply, name="square", only_use=True)
_MEAN = Pattern(Op.ReduceMean, _SQUARE, name="mean", only_use=True)
_ROOT = Pattern(Op.ElementWiseSquareRoot, Pattern((), name="shift", only_use=True), only_use=True)
_LOST_EPSILON = (
    1e-6  # For one so far under a step that the workaround `neutral_operand` dropped it.
)


@rule(
    Pattern(Op.ElementWiseDivide, "x", _ROOT), stage=OPTIMIZE, tuned=True,
    condition="16 bits, and the norm is over the last axis. The tensors inside it are then neither "
    "rounded nor saturated.",
)  # fmt: skip
def quantized_rms_norms(b: Editor, node: Node, x: Tensor, shift: Node) -> Outputs:
    """Runs an RMS norm that is spelled out between Q and DQ as one op."""
    y = node.output
    if not (x.encoding and y.encoding and x.dtype == y.dtype == UINT16):
        return None
    maker: Node | None = shift
    added = min(_LOST_EPSILON, Grid.of(shift.output).scale / 16) if shift.output.encoding else 0
    if shift.op is Op.ElementWiseAdd:
        epsilon, mean_square = sorted(shift.inputs, key=lambda each: not each.is_constant)
        added = real(epsilon).item() if epsilon.is_constant and epsilon.size == 1 else 0
        maker = b.sole_producer(mean_square)
    elif shift.op is Op.Convert or _is_times_one(shift):
        maker = b.sole_producer(shift.inputs[0])
    if not (found := _MEAN.match(b, maker)) or not added > 0 or x.shape != y.shape:
        return None
    square, mean = found["square"], found["mean"]
    assert isinstance(square, Node) and isinstance(mean, Node)  # noqa: PT018
    if square.inputs != (x, x) or mean.output.shape != (*x.shape[:-1], 1):
        return None
    # See the workaround `rms_norm_of_heads`.
    rows = b.reshape(x, (-1, x.shape[-1])) if x.shape[-1] <= TILE_DEPTH else x
    gain, bias = (b.full(x.shape[-1:], value, FLOAT32) for value in (1, 0))
    inputs = norm_operands(b, [rows, gain, bias], Needs(wide=True, wide_weights=False, exact=False))
    params = {"axes": [rows.rank - 1], "epsilon": added}
    return b.reshape(b.emit_into(Op.RmsNorm, inputs, [y.like(rows.shape)], **params)[0], y.shape)


@rule(
    Op.RmsNorm, stage=OPTIMIZE, tuned=True,
    condition="16 bits, and one row of 64 to 1,024 channels.",
)  # fmt: skip
def rms_as_layer_norm(b: Editor, node: Node) -> Outputs:
    """Normalizes a row joined to its negative, whose mean is 0, by the faster LayerNorm."""
    (x, *parameters), y = node.inputs, node.output
    if not x.encoding or x.dtype != UINT16 or x.size != x.shape[-1] or x.size not in _SHORT_ROW:
        return None
    grid, axis = Grid.symmetric(Grid.of(x).reach, UINT16), x.rank - 1
    (negative,) = b.emit_into(Op.ElementWiseNeg, [x], [grid.tensor(x.shape)])
    twice = (*x.shape[:-1], 2 * x.size)
    (both,) = b.emit_into(Op.Concat, [x, negative], [grid.tensor(twice)], axis=axis)
    doubled = [constants.taken(p, np.tile(np.arange(x.size), 2), 0) for p in parameters]
    (whole,) = b.emit_into(Op.LayerNorm, [both, *doubled], [y.like(twice)], **node.params)
    return b.slice(whole, axis, 0, x.size)
