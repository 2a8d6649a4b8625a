"""Ops that a backend lacks for some type of element, and casts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qnn_ep.compiler.rule import FINAL, Editor, Outputs, on_cpu, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.workarounds.barriers import MAY_VANISH, behind_barriers, fusion_barrier
from qnn_ep.ir.graph import Node, is_unquantized, on_integers
from qnn_ep.ir.tensor import BOOL, FLOAT16, HALF_MAX, INT32, MAX_RANK, DType


def computed_in(b: Editor, node: Node, own: DType, wide: DType, start: int = 0) -> list[Tensor]:
    """The node with `wide` in place of `own`, in its inputs from `start` on and in its outputs."""
    inputs = [
        b.cast(x, wide) if i >= start and x.dtype == own else x for i, x in enumerate(node.inputs)
    ]
    outputs = [
        Tensor(y.shape, wide) if y.dtype == own and not node.op.predicate else y
        for y in node.outputs
    ]
    b.emit_into(node.op, inputs, outputs, **node.params)
    return [b.cast(new, old.dtype) for new, old in zip(outputs, node.outputs, strict=True)]


@rule(
    Op.ElementWiseEqual, Op.ElementWiseNotEqual, Op.ElementWiseSelect,
    Op.Gather, Op.GatherElements, Op.GatherNd, Op.StridedSlice,
)  # fmt: skip
def booleans_as_integers(b: Editor, node: Node) -> Outputs:
    start = int(node.op is Op.ElementWiseSelect)
    return computed_in(b, node, BOOL, INT32, start) if node.inputs[start].dtype == BOOL else None


@rule(Op.ElementWiseNeg, Op.ElementWiseSign, Op.Relu, where=on_integers)
def signs_of_integers(b: Editor, node: Node) -> Outputs:
    c, x = Calc(b), node.inputs[0]
    if node.op is Op.ElementWiseSign:
        return c.clip(x, 0 if x.dtype.kind == "u" else -1, 1)
    return c.max(x, 0) if node.op is Op.Relu else c.sub(0, x)


@rule(Op.ReduceMax, when=on_cpu, where=on_integers)
def integer_maximum_as_minimum(b: Editor, node: Node) -> Outputs:
    c, y = Calc(b), node.output
    flipped = c.sub(-1, b.cast(node.inputs[0], INT32))
    return b.cast(c.sub(-1, b.emit(Op.ReduceMin, flipped, shape=y.shape, **node.params)), y.dtype)


@rule(Op.ReduceProd)
def product_by_halves(b: Editor, node: Node) -> Outputs:
    c, x = Calc(b), node.inputs[0]
    if x.is_float and not b.target.is_htp:
        return None
    require(not x.encoding, "a partial product has no encoding")
    return b.reshape(c.fold(Op.ElementWiseMultiply, x, node.params["axes"]), node.output.shape)


@rule(Op.Cast)
def cast_within_stored_type(b: Editor, node: Node) -> Outputs:
    x, y = node.inputs[0], node.output
    narrow = y.is_integer and y.dtype.itemsize < 4 and not y.pinned and not x.encoding
    if narrow and not np.can_cast(x.dtype, y.dtype):
        return _wrapped(b, b.cast(x, INT32), y)
    if x.stored_dtype != y.stored_dtype or x.encoding != y.encoding:
        return None
    return b.emit_into(Op.Reshape, [x], [y])


def _wrapped(b: Editor, x: Tensor, y: Tensor) -> Sequence[Tensor]:
    c, period = Calc(b), 1 << 8 * y.dtype.itemsize
    if y.dtype.kind == "u":
        return b.emit_into(Op.Reshape, [c.mod(x, period)], [y])
    low = c.mod(x, period)
    signed = c.where(c.less(low, period // 2), low, c.sub(low, period))
    return b.emit_into(Op.Reshape, [signed], [y])


@rule(Op.Cast, when=on_htp, fault="A cast to bool gives false for every number below 1.")
def cast_to_bool(b: Editor, node: Node) -> Outputs:
    x = node.inputs[0]
    if node.output.dtype != BOOL or x.dtype == BOOL or not is_unquantized(node):
        return None
    return Calc(b).differ(x, 0)


@rule(
    Op.IsInf, Op.IsNan, when=on_htp,
    fault="In float32, NaN, infinity and all numbers beyond 65504 look the same. Declined.",
)  # fmt: skip
def non_finite_float32(b: Editor, node: Node) -> None:
    require(node.inputs[0].dtype == FLOAT16, "HTP cannot tell NaN from infinity in float32")


@rule(Op.IsInf, when=on_htp, fault="IsInf swaps its flags for the two signs.")
def infinity_by_sign(b: Editor, node: Node) -> Outputs:
    c, x = Calc(b), node.inputs[0]
    if node.params["detect_negative"] == node.params["detect_positive"]:
        return None
    return c.less(x, -HALF_MAX) if node.params["detect_negative"] else c.greater(x, HALF_MAX)


@rule(
    Op.Cast, stage=FINAL, when=on_htp,
    fault="A cast from float to integer is merged with the next cast: back to float it keeps the "
    "fraction, and on to int64 it rounds.",
)  # fmt: skip
def cast_round_trip(b: Editor, node: Node) -> Outputs:
    x = node.inputs[0]
    while x.is_integer and (maker := b.producers.get(x)) and maker.op in MAY_VANISH:
        x = maker.inputs[0]
        if x.is_float:
            return behind_barriers(b, node)
    return None


@rule(
    Op.Reshape, stage=FINAL, when=on_htp,
    fault="A Reshape from five axes to five rounds integers to float32.",
)  # fmt: skip
def integer_reshape(b: Editor, node: Node) -> Outputs:
    x, y = node.inputs[0], node.output
    if not x.is_integer or not x.rank == y.rank == MAX_RANK:
        return None
    return b.reemit(node, [fusion_barrier(b, b.reshape(x, (-1,)))])
