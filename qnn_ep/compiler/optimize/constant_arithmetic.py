"""Arithmetic with a constant that need not be done at run time."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, rule
from qnn_ep.compiler.toolkit import Op
from qnn_ep.ir import constants
from qnn_ep.ir.encodings import Grid, real
from qnn_ep.ir.graph import Graph, Node, is_move
from qnn_ep.ir.ops import ROUNDINGS
from qnn_ep.ir.tensor import HALF_MAX, HALF_MIN_NORMAL, Tensor

_SCALINGS = (Op.ElementWiseMultiply, Op.ElementWiseDivide)
_WEIGHTED = (Op.FullyConnected, Op.Conv2d, Op.DepthWiseConv2d, Op.TransposeConv2d)
# A smaller factor could push the operand of a product among half precision's subnormal numbers.
_LEAST_FACTOR = 2.0**-5
_LONGEST_PATH = 8  # In nodes. From attention's scale back to the weights of its queries is fewer.
_SAMPLES = 4096  # Enough weights to tell their size, without reading them all.
# On fewer elements, a division costs too little to be worth a second rounding.
_MANY_ELEMENTS = 1024
_STEPWISE = (
    *ROUNDINGS, Op.ElementWiseSign, Op.ElementWiseFloorDiv, Op.ElementWiseMod, Op.ElementWiseFmod,
    Op.Cast,
)  # fmt: skip
_MIXING = (*_WEIGHTED, Op.MatMul, Op.Softmax, Op.LayerNorm, Op.RmsNorm)


def with_constant(node: Node) -> tuple[Tensor, Tensor] | None:
    """The run-time operand and the constant one, where the former is not broadcast."""
    x, c = node.inputs
    if x.is_constant and node.op is not Op.ElementWiseDivide:
        x, c = c, x
    is_real = bool(x.is_float or (x.encoding and c.encoding and node.output.encoding))
    if is_real and c.is_constant and not x.is_constant and x.shape == node.output.shape:
        return x, c
    return None


@rule(
    *_SCALINGS, Op.ElementWiseAdd, stage=OPTIMIZE,
    condition="The result has the operand's shape and encoding.",
)  # fmt: skip
def drop_neutral(b: Editor, node: Node) -> Outputs:
    """Drops the adding of zeros, and multiplying or dividing by ones."""
    if not (operands := with_constant(node)):
        return None
    (x, c), y = operands, node.output
    if (x.dtype, x.encoding) != (y.dtype, y.encoding):
        return None
    neutral = 0 if node.op is Op.ElementWiseAdd else 1
    return x if (real(c) == neutral).all() else None


@rule(
    *_SCALINGS, stage=OPTIMIZE,
    condition="Only moves, conversions and matrix products lie between. In float the factor is "
    "at most 1, and from 1/32 to pass a product, and the weights stay normal in half precision; "
    "quantized, the step changes nothing but the scale.",
)  # fmt: skip
def fold_scales(b: Editor, node: Node) -> Outputs:
    """Moves a scalar factor or divisor into the weights that the operand comes from."""
    operands = with_constant(node)
    if not operands or operands[1].size != 1 or not (number := real(operands[1]).item()) > 0:
        return None
    x, y = operands[0], node.output
    factor = 1 / number if node.op is Op.ElementWiseDivide else number
    if x.is_float:
        return _scaled(b, x, factor, _LONGEST_PATH) if factor <= 1 else None
    # The step is redundant if it would hand the same integers on.
    old, new = Grid.of(x), Grid.of(y)
    drift = abs(old.scale * factor / new.scale - 1) * old.reach / old.scale
    if (old.dtype, old.zero_point) != (new.dtype, new.zero_point) or drift > 0.25:
        return None
    return _scaled(b, x, new.scale / old.scale, _LONGEST_PATH, y)


def _scaled(
    b: Editor, x: Tensor, factor: float, reach: int, like: Tensor | None = None
) -> Tensor | None:
    """`x` times `factor`, by making it anew from scaled weights."""
    node = b.sole_producer(x)
    if node is None or not reach:
        return None
    like = like or (_relabelled(x, factor) if x.encoding else x)
    inputs = list(node.inputs)
    if any((operand.encoding is None) != (x.encoding is None) for operand in inputs):
        return None
    if node.op in _WEIGHTED or (node.op is Op.MatMul and inputs[1].is_constant):
        if not all(c.is_constant for c in inputs[1:]) or would_vanish(inputs[1], factor):
            return None
        return b.remake(node, [inputs[0], *(_times(c, factor) for c in inputs[1:])], like)
    if is_move(node):
        source = _scaled(b, inputs[0], factor, reach - 1, like.like(inputs[0].shape))
        return source and b.remake(node, [source], like)
    if x.is_float and factor < _LEAST_FACTOR:
        return None
    if node.op is Op.Convert or (node.op is Op.MatMul and len(inputs) == 2):
        for index, operand in enumerate(inputs):
            mark = len(b.nodes)
            if source := _scaled(b, operand, factor, reach - 1):
                return b.remake(node, [*inputs[:index], source, *inputs[index + 1 :]], like)
            del b.nodes[mark:]
    return None


def _relabelled(x: Tensor, factor: float) -> Tensor:
    assert x.encoding
    scales = (np.array(x.encoding.scales) * factor).astype(np.float32)
    return replace(x, encoding=replace(x.encoding, scales=tuple(scales.tolist())))


def _times(c: Tensor, factor: float) -> Tensor:
    if c.encoding:
        return _relabelled(c, factor)
    return constants.deferred(c.shape, c.dtype, lambda: c.value * c.dtype.type(factor), c)


def would_vanish(weights: Tensor, factor: float) -> bool:
    if weights.encoding:
        return False
    sample = weights.value.flat[:: (weights.size // _SAMPLES) | 1]
    return bool(np.abs(sample, dtype=np.float32).mean() * factor < 4 * HALF_MIN_NORMAL)


@rule(
    Op.ElementWiseDivide, stage=OPTIMIZE,
    condition="At least 1,024 elements, a reciprocal that is normal in half precision, and no "
    "rounding or comparison of the result.",
)  # fmt: skip
def reciprocals(b: Editor, node: Node) -> Outputs:
    """Multiplies instead of dividing by a constant."""
    operands, y = with_constant(node), node.output
    if not operands or y.size < _MANY_ELEMENTS or y in b.analysis(_feeding_a_step):
        return None
    x, c = operands
    sizes = np.abs(real(c), dtype=np.float64)
    if not (sizes.min() >= 1 / HALF_MAX and sizes.max() <= 1 / HALF_MIN_NORMAL):
        return None
    inverse = b.constant(1 / real(c))
    if c.encoding:
        if c.size != 1 or (number := inverse.value.item()) < 0:
            return None
        unsigned = Grid.of(x).unsigned().dtype
        scale = float(np.float32(number / np.iinfo(unsigned).max))
        inverse = Grid(unsigned, scale, 0).constant(inverse)
    return b.emit_into(Op.ElementWiseMultiply, [x, inverse], [y.like()])[0]


def _feeding_a_step(graph: Graph) -> set[Tensor]:
    """The tensors whose last bit may decide a rounding or a comparison: 6 / 3 must stay 2."""

    def is_step(node: Node) -> bool:
        stays_float = node.op is Op.Cast and node.output.is_float
        return node.op.predicate or (node.op in _STEPWISE and not stays_float)

    return graph.leading_to(is_step, lambda node: node.op not in _MIXING)
