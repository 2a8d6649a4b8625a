"""Faults in the backends' gathers, scatters, sums and searches."""

from __future__ import annotations

from math import prod

import numpy as np

from qnn_ep.compiler.rule import FINAL, Editor, Outputs, on_htp, rule
from qnn_ep.compiler.toolkit import Op, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.toolkit.positions import element_positions, gather_at
from qnn_ep.compiler.workarounds.barriers import is_uniform
from qnn_ep.ir.graph import Node, on_integers

_SHORT_INDEX = 2**15  # HTP keeps some indices in a signed 16-bit integer.
# Up to this length, a running sum in half precision is good enough.
_FLOAT_RUN = 64


@rule(
    Op.Gather, when=on_htp,
    fault="Gather of floats on the last axis but one can misread run-time indices.",
)  # fmt: skip
def gather_on_width(b: Editor, node: Node) -> Outputs:
    (x, indices), axis, y = node.inputs, node.params["axis"], node.output
    if indices.is_constant or x.is_integer or axis != x.rank - 2 or axis == 0:
        return None
    outer, (size, inner) = prod(x.shape[:axis]), x.shape[axis:]
    inputs = [b.reshape(x, (outer, size, 1, inner)), b.reshape(indices, (-1,))]
    picked = b.emit_into(Op.Gather, inputs, [y.like((outer, indices.size, 1, inner))], axis=1)
    return b.reshape(picked[0], y.shape)


@rule(
    Op.Gather, when=on_htp,
    fault="Gather on the last axis is wrong, or crashes, for many indices that have several axes.",
)  # fmt: skip
def gather_by_matrix(b: Editor, node: Node) -> Outputs:
    (x, indices), axis, y = node.inputs, node.params["axis"], node.output
    if axis != x.rank - 1 or indices.rank < 2:
        return None
    # One table is read correctly for one plane of indices, and by the Cast that `look_up` makes.
    maker = b.producers.get(indices)
    is_look_up = maker and maker.op is Op.Cast and maker.inputs[0].encoding
    is_safe = is_look_up or indices.size == prod(indices.shape[-2:])
    if x.size == x.shape[-1] and is_safe:
        return None
    listed = y.like((*x.shape[:-1], indices.size))
    return b.reshape(b.remake(node, [x, b.reshape(indices, (-1,))], listed), y.shape)


@rule(
    Op.Gather, when=on_htp,
    fault="Gather of many integer or quantized rows of 8, 16 or 32 bytes gets some wrong.",
)  # fmt: skip
def gather_of_short_rows(b: Editor, node: Node) -> Outputs:
    (x, indices), axis = node.inputs, node.params["axis"]
    inner = prod(x.shape[axis + 1 :])
    if x.is_float or inner * x.stored_dtype.itemsize not in (8, 16, 32):
        return None
    require(x.encoding == node.output.encoding, "a gather cannot change the encoding")
    columns = b.transpose(b.reshape(x, (-1, x.shape[axis], inner)), (0, 2, 1))
    picked = gather_at(b, b.reshape(columns, (-1, x.shape[axis])), b.reshape(indices, (-1,)), 1)
    rows = b.transpose(b.reshape(picked, (-1, inner, indices.size)), (0, 2, 1))
    return b.reshape(rows, node.output.shape)


@rule(
    Op.Gather, when=on_htp,
    fault="An 8-bit Gather on a last axis of more than 256 elements picks wrong ones.",
)  # fmt: skip
def long_byte_gather(b: Editor, node: Node) -> Outputs:
    (x, indices), y = node.inputs, node.output
    if node.params["axis"] != x.rank - 1 or x.stored_dtype.itemsize > 1 or x.shape[-1] <= 256:
        return None
    inputs = [b.reshape(x, (-1, x.shape[-1], 1)), b.reshape(indices, (-1,))]
    picked = y.like((inputs[0].shape[0], indices.size, 1))
    return b.reshape(b.emit_into(Op.Gather, inputs, [picked], axis=1)[0], y.shape)


@rule(Op.StridedSlice, when=on_htp, fault="A slice of integers with a step can fail to finalize.")
def stepped_integers(b: Editor, node: Node) -> Outputs:
    x, ranges = node.inputs[0], [range(*triple) for triple in node.params["ranges"]]
    if not x.is_integer or all(kept.step <= 1 for kept in ranges):
        return None
    for axis, kept in enumerate(ranges):
        if kept.step > 1:
            x, ranges[axis] = b.take(x, np.array(kept), axis), range(len(kept))
    return b.select_ranges(x, ranges)


@rule(
    Op.Concat, when=on_htp,
    fault="A Concat of integers with one number becomes a Pad, which can fail to finalize.",
)  # fmt: skip
def integer_filling(b: Editor, node: Node) -> Outputs:
    """A Gather leaves room for that part, and a Select fills it."""
    parts, axis, y = list(node.inputs), node.params["axis"], node.output
    place = next((i for i, x in enumerate(parts) if x.is_integer and is_uniform(x)), None)
    if place is None or len(parts) == 1:
        return None
    filling, start = parts.pop(place), sum(x.shape[axis] for x in parts[:place])
    size, rest = filling.shape[axis], b.concat(parts, axis)
    picks = np.insert(np.arange(rest.shape[axis]), start, np.full(size, -1))
    is_gap = b.constant((picks < 0).reshape(-1, *[1] * (y.rank - 1 - axis)))
    return Calc(b).where(is_gap, filling.value.flat[0].item(), b.take(rest, picks.clip(0), axis))


@rule(Op.GatherElements, when=on_htp, fault="GatherElements keeps only 16 bits of an index.")
def long_gather_elements(b: Editor, node: Node) -> Outputs:
    (x, indices), axis = node.inputs, node.params["axis"]
    if x.shape[axis] <= _SHORT_INDEX:
        return None
    require(x.encoding == node.output.encoding, "a gather cannot change the encoding")
    positions = b.reshape(element_positions(b, indices, x.shape, axis), (-1,))
    return b.reshape(gather_at(b, b.reshape(x, (-1, 1)), positions), indices.shape)


@rule(
    Op.Argmax, Op.Argmin, when=on_htp,
    fault="Argmax rounds integers to float32, and on a long axis it gives a wrong position. "
    "So does Argmin on an axis of 2.",
)  # fmt: skip
def arg_extreme(b: Editor, node: Node) -> Outputs:
    c, x, axis, y = Calc(b), node.inputs[0], node.params["axis"], node.output
    size = x.shape[axis]
    if size <= _SHORT_INDEX and not x.is_integer and (node.op, size) != (Op.Argmin, 2):
        return None
    extreme = c.reduce(Op.ReduceMax if node.op is Op.Argmax else Op.ReduceMin, x, axis)
    candidates = c.where(c.equal(x, extreme), c.iota(size, x.rank - 1 - axis), size - 1)
    return b.cast(b.reshape(c.reduce(Op.ReduceMin, candidates, axis), y.shape), y.dtype)


@rule(Op.ReduceSum, when=on_htp, where=on_integers, fault="ReduceSum rounds integers to float32.")
def integer_sum(b: Editor, node: Node) -> Outputs:
    x = node.inputs[0]
    return b.reshape(Calc(b).fold(Op.ElementWiseAdd, x, node.params["axes"]), node.output.shape)


@rule(
    Op.CumulativeSum, stage=FINAL, when=on_htp,
    fault="A running sum of floats is kept in half precision, and stalls. "
    "One of integers is rounded to float32.",
)  # fmt: skip
def long_running_sum(b: Editor, node: Node) -> Outputs:
    """It comes last, so that `running_counts` can find a cheaper form first."""
    x, axis = node.inputs[0], node.params["axis"]
    if x.shape[axis] <= _FLOAT_RUN and not x.is_integer:
        return None
    require(not x.encoding, "a partial sum has no encoding")
    plain = not (node.params.get("exclusive") or node.params.get("reverse"))
    require(plain, "HTP's exclusive and reverse sums are not exact")
    return Calc(b).scan(Op.ElementWiseAdd, x, axis, 0)


@rule(Op.ScatterNd, when=on_htp, fault="ScatterNd with a reduction rounds integers to float32.")
def integer_scatter(b: Editor, node: Node) -> Outputs:
    (x, indices, updates), reduction = node.inputs, node.params.get("reduction")
    if not reduction or not x.is_integer:
        return None
    require(x.rank == indices.rank == 2 and indices.shape[1] == 1, "it must scatter whole rows")
    positions = b.broadcast_to(indices, updates.shape)
    return b.emit(
        Op.ScatterElements, x, positions, updates, shape=x.shape, axis=0, reduction=reduction
    )
