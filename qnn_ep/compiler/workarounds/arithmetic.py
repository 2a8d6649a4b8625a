"""Faults in the backends' elementwise arithmetic."""

from __future__ import annotations

import math

import numpy as np

from qnn_ep.compiler.rule import FINAL, Editor, Outputs, on_cpu, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.workarounds.barriers import MAY_VANISH, behind_barriers, made_by
from qnn_ep.ir.chips import TILE_DEPTH
from qnn_ep.ir.graph import Graph, Node, is_unquantized, on_floats
from qnn_ep.ir.ops import CONTRACTIONS, HARD_SIGMOID
from qnn_ep.ir.tensor import HALF_MIN_NORMAL

# Both a number in this range and its reciprocal are normal in half precision.
_LEAST, _MOST = HALF_MIN_NORMAL, 1 / HALF_MIN_NORMAL
# Past these, exp is 0 or too large for half precision.
_EXP_RANGE = (-20, 12)
# No number of half precision has a power of up to this that underflows float32.
_SAFE_EXPONENT = 5
# What HTP may run on its matrix unit, which then applies an activation from a coarse table.
_ON_MATRIX_UNIT = (*CONTRACTIONS, Op.Batchnorm, Op.ElementWiseAdd, Op.ElementWiseSubtract)
# Kept apart, the Swish after each convolution of a network costs half as many cycles again.
_LARGE_SWISH = 1 << 14


@rule(
    Op.ElementWiseExp, when=on_htp, where=on_floats,
    fault="Exp of a number below -88 can be 131008.",
)  # fmt: skip
def exp_underflow(b: Editor, node: Node) -> Outputs:
    return b.emit(Op.BoundedExp, Calc(b).clip(node.inputs[0], *_EXP_RANGE))


@rule(
    Op.ElementWisePower, when=on_htp, where=on_floats,
    fault="A power that underflows float32 can be 131008, and 0 to the power 0 is 0.",
)  # fmt: skip
def power_underflow(b: Editor, node: Node) -> Outputs:
    c, (x, y) = Calc(b), node.inputs
    if y.is_constant and y.value.all() and np.abs(y.value).max() <= _SAFE_EXPONENT:
        return None
    logarithm = c.mul(c.log(c.max(c.abs(x), 2.0**-24)), c.clip(y, -2048, 2048))
    result = c.where(c.less(logarithm, _EXP_RANGE[0]), 0, b.emit(Op.BoundedPower, x, y))
    return c.where(c.equal(y, 0), 1, result)


@rule(
    Op.BoundedPower, Op.ElementWisePower, when=on_htp,
    fault="A power of rows of up to 32 numbers is wrong if they were padded at their start.",
)  # fmt: skip
def power_of_short_rows(b: Editor, node: Node) -> Outputs:
    """Padding carries through any elementwise ops, so every such power is done on other rows.

    Rows are joined until they are long enough. A column is right too, but far slower.
    """
    y = node.output
    if not on_floats(node) or not 1 < y.stored_shape[-1] <= TILE_DEPTH:
        return None
    operands = [x if x.size == 1 else b.broadcast_to(x, y.shape) for x in node.inputs]
    lengths = (math.prod(y.shape[axis:]) for axis in reversed(range(y.rank)))
    rows = -1, next((length for length in lengths if length > TILE_DEPTH), 1)
    operands = [b.reshape(x, (1, 1) if x.size == 1 else rows) for x in operands]
    return b.reshape(b.emit(node.op, *operands), y.shape)


@rule(
    Op.ElementWiseAtan, when=on_htp, where=on_floats,
    fault="Atan of a number beyond 32768 is 131008.",
)  # fmt: skip
def atan_overflow(b: Editor, node: Node) -> Outputs:
    return b.emit(Op.BoundedAtan, Calc(b).clip(node.inputs[0], -_MOST, _MOST))


@rule(
    Op.ElementWiseCos, Op.ElementWiseSin, when=on_htp, where=on_floats,
    fault="The error of Sin and Cos grows with the angle, to 0.2 at 355.",
)  # fmt: skip
def large_angles(b: Editor, node: Node) -> Outputs:
    angle, _ = Calc(b).without_periods(node.inputs[0], math.tau)
    return b.emit(Op.BoundedSin if node.op is Op.ElementWiseSin else Op.BoundedCos, angle)


@rule(
    Op.ElementWiseDivide, when=on_htp, where=on_floats,
    fault="Division by more than 16384 gives 0, and by less than 0.000015 too little.",
)  # fmt: skip
def divisor_range(b: Editor, node: Node) -> Outputs:
    """Scales the divisor, and then the quotient, by a power of two."""
    c, (x, y) = Calc(b), node.inputs
    if y.is_constant:
        sizes = np.abs(y.value.astype(np.float64))
        if ((sizes == 0) | ((sizes >= _LEAST) & (sizes <= _MOST))).all():
            return None
        require(sizes.all(), "a constant divisor has both zeros and numbers that need rescaling")
        root = sizes**-0.5  # In range, since `tiny_divisor` has declined the rest.
        return c.mul(c.mul(x, root), np.copysign(root, y.value))
    size = c.abs(y)
    one = b.scalar(1, like=y)
    scale = c.where(c.less(size, _LEAST), 1024, c.where(c.less(size, _MOST), one, 1 / 8))
    return c.mul(c.bounded_div(x, c.mul(y, scale)), scale)


@rule(
    Op.ElementWiseDivide, when=on_htp,
    fault="Integer division by a constant power of two rounds down, not towards zero.",
)  # fmt: skip
def division_as_shift(b: Editor, node: Node) -> Outputs:
    c, (x, y) = Calc(b), node.inputs
    if x.dtype.kind != "i" or not is_unquantized(node) or not y.is_constant or y.size > 1:
        return None
    divisor = y.value.item()
    return c.sub(0, c.div(x, -y.value)) if divisor > 1 and divisor.bit_count() == 1 else None


@rule(
    Op.ElementWiseAdd, stage=FINAL, when=on_htp, where=on_floats,
    fault="In `(x + constant) * scalar`, the constant's first element is added to all of `x`.",
)  # fmt: skip
def scaled_sum(b: Editor, node: Node) -> Outputs:
    """With the constant as the first operand, the sum is right."""
    x, addend = node.inputs
    if addend.is_constant and addend.size > 1 and node.output in b.analysis(_times_a_scalar):
        return b.reemit(node, [addend, x])
    return None


def _times_a_scalar(graph: Graph) -> set[Tensor]:
    def scales(node: Node) -> bool:
        has_scalar = any(x.is_constant and x.size == 1 for x in node.inputs)
        return node.op is Op.ElementWiseMultiply and has_scalar

    return graph.leading_to(scales, lambda node: node.op in MAY_VANISH)


@rule(
    Op.Sigmoid, Op.Tanh, Op.ElementWiseMultiply, stage=FINAL, where=on_floats,
    when=lambda target: target.is_htp and target.fuses_activations,
    fault="Straight after a convolution, a MatMul or a sum, Tanh is off by up to 0.008 and Sigmoid "
    "by 0.004. In a large `x * Sigmoid(x)` this is accepted, for speed.",
)  # fmt: skip
def fused_activation(b: Editor, node: Node) -> Outputs:
    x, y = node.inputs[0], node.output
    if node.op is Op.ElementWiseMultiply:
        # If both factors are behind one barrier, HTP still runs a Swish as one op.
        gates = (made_by(b, factor, Op.Sigmoid) for factor in node.inputs[::-1])
        parted = (b.barriers.get(factor) for factor in node.inputs)
        pairs = enumerate(zip(gates, parted, strict=True))
        return behind_barriers(b, node, [i for i, (g, z) in pairs if g and g.inputs[0] is z])
    if not _comes_from_matrix_unit(b, x):
        return None
    is_swish = node.op is Op.Sigmoid and any(
        reader.op is Op.ElementWiseMultiply and x in reader.inputs for reader in b.readers(y)
    )
    if is_swish and y.size >= _LARGE_SWISH:
        return None
    return behind_barriers(b, node)


def _comes_from_matrix_unit(b: Editor, x: Tensor) -> bool:
    """Also by way of moves, of constant factors, and of a Concat of rows."""
    while (maker := b.producers.get(x)) and maker.op in (*MAY_VANISH, Op.ElementWiseMultiply):
        varying = [operand for operand in maker.inputs if not operand.is_constant]
        if len(varying) != 1:
            return False
        x = varying[0]
    if maker and maker.op is Op.Concat and maker.params["axis"] < x.rank - 1:
        return any(_comes_from_matrix_unit(b, part) for part in maker.inputs)
    return maker is not None and maker.op in _ON_MATRIX_UNIT


@rule(
    Op.ElementWiseMaximum, when=on_htp,
    fault="`max(min(x, high), low)` is wrong, or fails at run time, unless low is less than high "
    "and, if it is quantized, zero lies between them.",
)  # fmt: skip
def empty_clamp(b: Editor, node: Node) -> Outputs:
    """With the constant as the first operand, HTP does not fuse the two."""
    x, y = node.inputs
    if x.is_constant or not (y.is_constant and y.size == 1):
        return None
    return b.reemit(node, [y, x])


@rule(
    Op.ElementWiseMultiply, when=on_htp,
    fault="The product of [n, 1, w, c] and [n, 1, 1, c] reaches a reduction or a matrix product "
    "with its elements mixed up.",
)  # fmt: skip
def product_of_lines(b: Editor, node: Node) -> Outputs:
    """The images become the rows of one."""
    y = node.output
    if y.rank != 4 or y.shape[1] > 1 or 1 in (y.shape[0], y.shape[2]):
        return None
    if not any(x.rank == 4 and x.shape[0] > 1 and x.width == 1 for x in node.inputs):
        return None
    shapes = [(1,) * (4 - x.rank) + x.shape for x in node.inputs]
    inputs = [b.reshape(x, (1, s[0], *s[2:])) for x, s in zip(node.inputs, shapes, strict=True)]
    rows = y.like((1, y.shape[0], *y.shape[2:]))
    return b.reshape(b.emit_into(node.op, inputs, [rows])[0], y.shape)


@rule(
    Op.ElementWiseNeuron, when=on_htp,
    fault="A float HardSigmoid of more than 8 rows can mix up elements, as it does after a Pad.",
)  # fmt: skip
def tall_hard_sigmoid(b: Editor, node: Node) -> Outputs:
    c, x, params = Calc(b), node.inputs[0], node.params
    is_one_row = x.rank and x.size == x.shape[-1]
    if not on_floats(node) or params["operation"] != HARD_SIGMOID or is_one_row:
        return None
    return c.clip(c.add(c.mul(x, params["alpha"]), params["beta"]), 0, 1)


@rule(Op.ElementWiseMod, when=on_cpu, fault="Mod rounds integers to float32.")
def integer_modulo(b: Editor, node: Node) -> Outputs:
    c, (x, y) = Calc(b), node.inputs
    if x.is_float or not is_unquantized(node):
        return None
    rest = c.sub(x, c.mul(c.div(x, y), y))
    return c.where(c.less(c.mul(c.sign(rest), c.sign(y)), 0), c.add(rest, y), rest)


@rule(
    Op.Prelu, when=on_cpu,
    fault="Prelu broadcasts its slopes only if they vary on the last axis alone.",
)  # fmt: skip
def prelu_broadcast(b: Editor, node: Node) -> Outputs:
    c, (x, slope) = Calc(b), node.inputs
    if slope.size == 1 or slope.shape == x.shape or slope.size == slope.shape[-1]:
        return None
    if not is_unquantized(node):
        return b.emit_into(Op.Prelu, [x, b.broadcast_to(slope, x.shape)], node.outputs)[0]
    return c.add(c.max(x, 0), c.mul(c.min(x, 0), slope))
