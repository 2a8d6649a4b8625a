"""Operators that combine the elements of an axis. The padding gets a neutral value."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from qnn_ep.compiler.padding.host import FLOAT64
from qnn_ep.compiler.padding.layouts import Layout, Layouts, merged
from qnn_ep.compiler.padding.padder import Padded, Padder
from qnn_ep.compiler.padding.rules.table import aligned, listed, pads, repeating, replaced
from qnn_ep.compiler.registry import require
from qnn_ep.ir.source import SourceNode
from qnn_ep.ir.tensor import HALF_MAX

_NEUTRAL = {"ReduceProd": 1}


def _reduced(layouts: Layouts, axes: Sequence[int], keeps_axes: bool) -> Layouts:
    kept = (1 if axis in axes else layout for axis, layout in enumerate(layouts))
    return tuple(n for axis, n in enumerate(kept) if keeps_axes or axis not in axes)


@pads(
    "GlobalAveragePool GlobalMaxPool ReduceL1 ReduceL2 ReduceLogSum ReduceMax ReduceMean "
    "ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)
def reduction(p: Padder, node: SourceNode) -> None:
    name, rank = node.inputs[0], len(p.layouts(node.inputs[0]))
    every = range(0 if node.attributes.get("noop_with_empty_axes") else rank)
    given = range(2, rank) if node.op.startswith("Global") else listed(p, node, "axes", 1) or every
    axes, source = [axis % rank for axis in given], p.operand(name)
    if node.op in ("GlobalMaxPool", "ReduceMax", "ReduceMin"):
        x = repeating(p, name, axes)
    else:
        x = p.filled(source, axes, _NEUTRAL.get(node.op, 0))
    layouts = _reduced(x.layouts, axes, node.attributes.get("keepdims", 1))
    y = p.keep(node, [x, *p.unpadded(node.inputs[1:])], layouts)
    if node.op in ("GlobalAveragePool", "ReduceMean"):
        y = _true_mean(p, y, [x.layouts[axis] for axis in axes])
    p.results[node.outputs[0]] = y._replace(has_copies=source.is_plain)


def _true_mean(p: Padder, mean: Padded, over: Sequence[Layout]) -> Padded:
    """From a mean that counts the zeros of the padding. A sum could overflow half precision."""
    count, dtype = merged(over), p.dtype(mean.name)
    if not p.bucket.is_padded(count):
        return mean
    require(dtype.kind == "f", "it takes a mean of integers along an axis whose size changes")
    return p.emit("Mul", [mean, p.feed(_padded_over_true(p, count), (), dtype)], mean.layouts)


def _padded_over_true(p: Padder, layout: Layout) -> str:
    size = p.host.cast(p.host.scalar(p.host.size(layout)), FLOAT64)
    return p.host.Div(np.array(p.bucket.capacity(layout), FLOAT64), size)


@pads("InstanceNormalization")
def instance_norm(p: Padder, node: SourceNode) -> None:
    x, parameters = p.operand(node.inputs[0]), p.unpadded(node.inputs[1:])
    layouts, axes = x.layouts, range(2, len(x.layouts))
    if not any(map(p.bucket.is_padded, layouts[2:])):
        p.keep(node, [x, *parameters], layouts)
        return
    # With the true mean taken off, zeros in the padding leave the norm's own mean at 0. They
    # shrink its variance by their share, so the true elements are scaled up to make that good.
    column = _reduced(layouts, axes, keeps_axes=True)
    mean = _true_mean(p, p.emit("GlobalAveragePool", [p.filled(x, axes)], column), layouts[2:])
    centred = p.filled(p.emit("Sub", [x, mean], layouts), axes)
    count, dtype = merged(layouts[2:]), p.dtype(x.name)
    by_channel = (layouts[1], *[1] * len(axes))
    root = p.host.Sqrt(_padded_over_true(p, count))
    factor = p.feed(root, (), dtype)
    _, gain, shift = map(p.operand, node.inputs)
    no_shift = p.constant(np.zeros(p.bucket.shape(shift.layouts), dtype))
    y = p.keep(node, [p.emit("Mul", [centred, factor], layouts), gain, no_shift], layouts)
    shift = p.emit("Reshape", [shift, p.capacities(by_channel)], by_channel)
    y = p.emit("Mul", [y, p.feed(p.host.Div(np.array(1, FLOAT64), root), (), dtype)], layouts)
    p.results[node.outputs[0]] = p.emit("Add", [y, shift], layouts)


@pads("ArgMax ArgMin")
def position_of_extreme(p: Padder, node: SourceNode) -> None:
    """The padding repeats the last true element, so an index into it stands for that one."""
    axis = node.attributes.get("axis", 0) % len(p.layouts(node.inputs[0]))
    x = repeating(p, node.inputs[0], [axis])
    y = p.keep(node, [x], _reduced(x.layouts, [axis], node.attributes.get("keepdims", 1)))
    if p.bucket.is_padded(layout := x.layouts[axis]):
        last = p.feed(p.host.scalar(p.host.Sub(p.host.size(layout), 1)), (), p.dtype(y.name))
        is_true = p.emit("Less", [y, last], y.layouts, np.dtype(bool))
        p.results[node.outputs[0]] = p.emit("Where", [is_true, y, last], y.layouts, p.dtype(y.name))


@pads("TopK")
def top_k(p: Padder, node: SourceNode) -> None:
    x, axis = p.operand(node.inputs[0]), node.attributes.get("axis", -1)
    require(not p.bucket.is_padded(x.layouts[axis]), "it ranks along an axis whose size changes")
    count = p.fixed(node.inputs[1]).item() if node.inputs[1:] else node.attributes["k"]
    p.keep(node, [x, *p.unpadded(node.inputs[1:])], replaced(x.layouts, axis, count))


@pads("CumSum")
def running_sum(p: Padder, node: SourceNode) -> None:
    x, axis = p.operand(node.inputs[0]), p.fixed(node.inputs[1]).item()
    p.keep(node, [p.filled(x, [axis]), *p.unpadded(node.inputs[1:])], x.layouts)


@pads("Hardmax LogSoftmax Softmax")
def softmax(p: Padder, node: SourceNode) -> None:
    name, rank = node.inputs[0], len(p.layouts(node.inputs[0]))
    first = node.attributes.get("axis", -1 if node.version >= 13 else 1) % rank
    along = range(first, first + 1 if node.version >= 13 else rank)
    x, axes = p.operand(name), [axis for axis in p.padded_axes(name) if axis in along]
    if not axes:
        p.keep(node, [x], x.layouts)
        return
    require(node.op != "Hardmax", "it ranks along an axis whose size changes")
    # A logarithm hands a mask on, so there it must be one that half precision holds.
    scores = _excluded(p, name, axes) if node.op == "Softmax" else p.filled(x, axes, -HALF_MAX / 2)
    y = p.keep(node, [scores], x.layouts)
    has_zeros = node.op == "Softmax" and axes == [rank - 1]
    p.results[node.outputs[0]] = Padded(y.name, y.layouts, has_zeros and x.is_plain, has_zeros)


def _excluded(p: Padder, name: str, axes: Sequence[int]) -> Padded:
    """The scores, with the padding masked. That goes into their own mask, if they have one."""
    x, maker = p.operand(name), p.source.producers.get(name)
    layouts = tuple(n if axis in axes else 1 for axis, n in enumerate(x.layouts))
    if not x.is_plain:
        return hidden(p, x, layouts)
    if maker and maker.op == "Add" and not p.is_fed(name):
        terms = [term for each in maker.inputs if (term := aligned(p, each, x.layouts))]
        mask, scores = sorted(terms, key=lambda term: prod(p.bucket.shape(term.layouts)))
        if scores.layouts == x.layouts:
            return p.emit("Add", [scores, hidden(p, mask, layouts)], x.layouts)
    zero = p.once(("zero", p.dtype(name)), lambda: p.constant(np.zeros((), p.dtype(name))))
    return p.emit("Add", [x, hidden(p, zero, layouts)], x.layouts)


def hidden(p: Padder, mask: Padded, keys: Layouts) -> Padded:
    """An additive mask that also hides the padding of `keys`."""

    def make() -> Padded:
        dtype, rank = p.dtype(mask.name), max(len(keys), len(mask.layouts))
        own, other = ((1,) * (rank - len(each)) + each for each in (mask.layouts, keys))
        layouts = tuple(b if a == 1 else a for a, b in zip(own, other, strict=True))
        fill = p.constant(np.array(-np.inf, dtype))
        return p.emit("Where", [p.is_true(keys), mask, fill], layouts, dtype)

    return p.once(("hidden", mask.name, keys), make)
