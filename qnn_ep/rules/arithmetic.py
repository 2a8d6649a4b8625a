"""Faults in the backends' elementwise arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from qnn_ep.lowering import Emitter, Op, Tensor
from qnn_ep.lowering.calc import Calc
from qnn_ep.passes.apart import MAY_VANISH
from qnn_ep.passes.legalize import graph_rule, is_plain, on_cpu, on_htp, rule
from qnn_ep.passes.rewrite import rewrite, with_inputs
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.ops import HARD_SIGMOID
from qnn_ep.qnn.target import Target

# Both a number in this range and its reciprocal are normal in half precision.
_LEAST, _MOST = 2.0**-14, 2.0**14
# Past these, exp is 0 or too large for half precision.
_EXP_RANGE = (-20, 12)
# No number of half precision has a power of up to this that underflows float32.
_SAFE_EXPONENT = 5
_SHORT_ROW = 32
# What HTP may run on its matrix unit, which then applies an activation from a coarse table.
_ON_MATRIX_UNIT = (
    Op.Batchnorm, Op.Conv2d, Op.Conv3d, Op.DepthWiseConv2d, Op.ElementWiseAdd,
    Op.ElementWiseSubtract, Op.FullyConnected, Op.MatMul, Op.TransposeConv2d, Op.TransposeConv3d,
)  # fmt: skip
# Tanh and Sigmoid are flat beyond this.
_SATURATED = 20
# Kept apart, the Swish after each convolution of a network costs half as many cycles again.
_LARGE_SWISH = 1 << 14


def _on_floats(node: Node) -> bool:
    return node.output.is_float and is_plain(node)


@rule(Op.ElementWiseExp, when=on_htp, quirk="Exp of a number below -88 can be 131008.")
def exp_underflow(b: Emitter, node: Node) -> Tensor | None:
    if not _on_floats(node):
        return None
    return b.emit(Op.BoundedExp, Calc(b).clip(node.inputs[0], *_EXP_RANGE))


@rule(
    Op.ElementWisePower, when=on_htp,
    quirk="A power that underflows float32 can be 131008, and 0 to the power 0 is 0.",
)  # fmt: skip
def power_underflow(b: Emitter, node: Node) -> Tensor | None:
    c, (x, y) = Calc(b), node.inputs
    if not _on_floats(node):
        return None
    if y.is_constant and y.value.all() and np.abs(y.value).max() <= _SAFE_EXPONENT:
        return None
    logarithm = c.mul(c.log(c.max(c.abs(x), 2.0**-24)), c.clip(y, -2048, 2048))
    result = c.where(c.less(logarithm, _EXP_RANGE[0]), 0, b.emit(Op.BoundedPower, x, y))
    return c.where(c.equal(y, 0), 1, result)


@rule(
    Op.BoundedPower, Op.ElementWisePower, when=on_htp,
    quirk="A power of rows of up to 32 numbers is wrong if they were padded at their start.",
)  # fmt: skip
def power_of_short_rows(b: Emitter, node: Node) -> Tensor | None:
    """Padding carries through any elementwise ops, so every such power is done on a column."""
    y = node.output
    if not _on_floats(node) or not 1 < y.stored_shape[-1] <= _SHORT_ROW:
        return None
    operands = [x if x.size == 1 else b.broadcast_to(x, y.shape) for x in node.inputs]
    return b.reshape(b.emit(node.op, *(b.reshape(x, (-1, 1)) for x in operands)), y.shape)


@rule(Op.ElementWiseAtan, when=on_htp, quirk="Atan of a number beyond 32768 is 131008.")
def atan_overflow(b: Emitter, node: Node) -> Tensor | None:
    if not _on_floats(node):
        return None
    return b.emit(Op.BoundedAtan, Calc(b).clip(node.inputs[0], -_MOST, _MOST))


@rule(
    Op.ElementWiseCos, Op.ElementWiseSin, when=on_htp,
    quirk="The error of Sin and Cos grows with the angle, to 0.2 at 355.",
)  # fmt: skip
def large_angles(b: Emitter, node: Node) -> Tensor | None:
    if not _on_floats(node):
        return None
    angle, _ = Calc(b).without_periods(node.inputs[0], math.tau)
    return b.emit(Op.BoundedSin if node.op is Op.ElementWiseSin else Op.BoundedCos, angle)


@rule(
    Op.ElementWiseDivide, when=on_htp,
    quirk="Division by more than 16384 gives 0, and by less than 0.000015 too little.",
)  # fmt: skip
def divisor_range(b: Emitter, node: Node) -> Tensor | None:
    """Scales the divisor, and then the quotient, by a power of two."""
    c, (x, y) = Calc(b), node.inputs
    if not _on_floats(node):
        return None
    if y.is_constant:
        sizes = np.abs(y.value.astype(np.float64))
        if ((sizes == 0) | ((sizes >= _LEAST) & (sizes <= _MOST))).all():
            return None
        with np.errstate(divide="ignore"):
            root = np.minimum(sizes**-0.5, _MOST)
        return c.mul(c.mul(x, root), np.copysign(root, y.value))
    size = c.abs(y)
    one = b.scalar(1, like=y)
    scale = c.where(c.less(size, _LEAST), 1024, c.where(c.less(size, _MOST), one, 1 / 8))
    return c.mul(c.bounded_div(x, c.mul(y, scale)), scale)


@rule(
    Op.ElementWiseDivide, when=on_htp,
    quirk="Integer division by a constant power of two rounds down, not towards zero.",
)  # fmt: skip
def division_as_shift(b: Emitter, node: Node) -> Tensor | None:
    c, (x, y) = Calc(b), node.inputs
    if x.dtype.kind != "i" or not is_plain(node) or not y.is_constant or y.size > 1:
        return None
    divisor = y.value.item()
    return c.sub(0, c.div(x, -y.value)) if divisor > 1 and divisor.bit_count() == 1 else None


@graph_rule(
    when=on_htp,
    quirk="In `(x + constant) * scalar`, the constant's first element is added to all of `x`.",
)
def scaled_sum(graph: Graph, target: Target) -> Graph:
    """With the constant as the first operand, the sum is right."""
    scaled: set[Tensor] = set()
    nodes = []
    for node in reversed(graph.nodes):
        by_scalar = any(x.is_constant and x.size == 1 for x in node.inputs)
        passes_on = node.output in scaled and node.op in MAY_VANISH
        if passes_on or (node.op is Op.ElementWiseMultiply and by_scalar):
            scaled.update(node.inputs)
        elif node.output in scaled and node.op is Op.ElementWiseAdd and _on_floats(node):
            addend = node.inputs[1]
            if addend.is_constant and addend.size > 1:
                node = with_inputs(node, node.inputs[::-1])
        nodes.append(node)
    return Graph(graph.inputs, graph.outputs, nodes[::-1])


@graph_rule(
    when=on_htp,
    quirk="Straight after a product or a sum, Tanh is off by up to 0.008 and Sigmoid by 0.004. "
    "In a large `x * Sigmoid(x)` this is accepted, for speed.",
)
def fused_activation(graph: Graph, target: Target) -> Graph:
    """A clip that changes nothing keeps the two apart."""
    fusable: set[Tensor] = set()
    products = {frozenset(n.inputs) for n in graph.nodes if n.op is Op.ElementWiseMultiply}

    def step(b: Emitter, node: Node) -> Sequence[Tensor] | None:
        follows = not fusable.isdisjoint(node.inputs)
        scales = node.op is Op.ElementWiseMultiply and any(x.is_constant for x in node.inputs)
        if node.op in _ON_MATRIX_UNIT or (follows and (scales or node.op in MAY_VANISH)):
            fusable.add(node.output)
        if not (follows and node.op in (Op.Sigmoid, Op.Tanh) and _on_floats(node)):
            return None
        is_swish = node.op is Op.Sigmoid and frozenset((*node.inputs, node.output)) in products
        if is_swish and node.output.size >= _LARGE_SWISH:
            return None
        clipped = Calc(b).clip(node.inputs[0], -_SATURATED, _SATURATED)
        return b.emit_into(node.op, [clipped], node.outputs)

    return rewrite(graph, target, step)


@rule(
    Op.ElementWiseMaximum, when=on_htp,
    quirk="`max(min(x, high), low)` is wrong, or fails at run time, unless low is less than high "
    "and, if it is quantized, zero lies between them.",
)  # fmt: skip
def empty_clamp(b: Emitter, node: Node) -> Sequence[Tensor] | None:
    """With the constant as the first operand, HTP does not fuse the two."""
    x, y = node.inputs
    if x.is_constant or not (y.is_constant and y.size == 1):
        return None
    return b.emit_into(node.op, [y, x], node.outputs)


@rule(
    Op.ElementWiseMultiply, when=on_htp,
    quirk="The product of [n, 1, w, c] and [n, 1, 1, c] reaches a reduction or a matrix product "
    "with its elements mixed up.",
)  # fmt: skip
def product_of_lines(b: Emitter, node: Node) -> Tensor | None:
    """The images become the rows of one."""
    y = node.output
    if y.rank != 4 or y.shape[1] > 1 or 1 in (y.shape[0], y.shape[2]):
        return None
    shapes = [(1,) * (4 - x.rank) + x.shape for x in node.inputs]
    if all(shape[0] == 1 or shape[2] > 1 for shape in shapes):
        return None
    inputs = [b.reshape(x, (1, s[0], *s[2:])) for x, s in zip(node.inputs, shapes, strict=True)]
    rows = y.like((1, y.shape[0], *y.shape[2:]))
    return b.reshape(b.emit_into(node.op, inputs, [rows])[0], y.shape)


@rule(
    Op.ElementWiseNeuron, when=on_htp,
    quirk="A float HardSigmoid of more than 8 rows can mix up elements, as it does after a Pad.",
)  # fmt: skip
def tall_hard_sigmoid(b: Emitter, node: Node) -> Tensor | None:
    c, x, params = Calc(b), node.inputs[0], node.params
    if not _on_floats(node) or params["operation"] != HARD_SIGMOID or x.size in x.shape[-1:]:
        return None
    return c.clip(c.add(c.mul(x, params["alpha"]), params["beta"]), 0, 1)


@rule(Op.ElementWiseMod, when=on_cpu, quirk="Mod rounds integers to float32.")
def integer_modulo(b: Emitter, node: Node) -> Tensor | None:
    c, (x, y) = Calc(b), node.inputs
    if x.is_float or not is_plain(node):
        return None
    rest = c.sub(x, c.mul(c.div(x, y), y))
    return c.where(c.less(c.mul(c.sign(rest), c.sign(y)), 0), c.add(rest, y), rest)


@rule(
    Op.Prelu,
    when=on_cpu,
    quirk="Prelu broadcasts its slopes only if they vary on the last axis alone.",
)
def prelu_broadcast(b: Emitter, node: Node) -> Tensor | None:
    c, (x, slope) = Calc(b), node.inputs
    if slope.size == 1 or slope.shape == x.shape or slope.size == slope.shape[-1]:
        return None
    if not is_plain(node):
        return b.emit_into(Op.Prelu, [x, b.broadcast_to(slope, x.shape)], node.outputs)[0]
    return c.add(c.max(x, 0), c.mul(c.min(x, 0), slope))
