"""Restates a node on fewer axes, by merging neighbours that it treats alike.

Where that is not enough the node is split in two, and the rules meet each part again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby
from math import prod
from typing import Any

from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, require
from qnn_ep.ir.graph import Node
from qnn_ep.ir.ops import Layout, OpDef
from qnn_ep.ir.tensor import Shape

# The parameter with an entry for each axis, and the entry that leaves an axis of that size alone.
_PER_AXIS: dict[OpDef, tuple[str, Callable[[int], Any]]] = {
    Op.Pad: ("pad_amount", lambda size: (0, 0)),
    Op.StridedSlice: ("ranges", lambda size: (0, size, 1)),
    Op.Tile: ("multiples", lambda size: 1),
}
_ONE_AXIS = (Op.Argmax, Op.Argmin, Op.Concat, Op.CumulativeSum, Op.GatherElements, Op.Split)
_REDUCTIONS = (Op.ReduceMax, Op.ReduceMean, Op.ReduceMin, Op.ReduceProd, Op.ReduceSum)
_MERGEABLE = frozenset((Op.Gather, Op.Transpose, *_PER_AXIS, *_ONE_AXIS, *_REDUCTIONS))


def rank_of(node: Node) -> int:
    return max(len(x.shape) for x in (*node.inputs, *node.outputs))


def can_merge(node: Node) -> bool:
    return node.op.layout is Layout.ELEMENTWISE or node.op in _MERGEABLE


def with_fewer_axes(b: Emitter, node: Node, limit: int) -> Sequence[Tensor]:
    """`limit` is 4 or more."""
    if node.op is Op.Transpose:
        return _transpose(b, node, limit)
    if node.op is Op.Gather:
        return _gather(b, node)
    if node.op in _PER_AXIS:
        return _per_axis(b, node, limit)
    if node.op in _ONE_AXIS:
        return _one_axis(b, node)
    if node.op in _REDUCTIONS:
        return _reduction(b, node, limit)
    return _elementwise(b, node, limit)


def _restated(
    b: Emitter, node: Node, inputs: Sequence[Tensor], shapes: Sequence[Shape], **params: Any
) -> list[Tensor]:
    """The node's op on other shapes, with the results back in their own."""
    merged = [y.like(shape) for y, shape in zip(node.outputs, shapes, strict=True)]
    b.emit_into(node.op, inputs, merged, **{**node.params, **params})
    return [b.reshape(new, old.shape) for new, old in zip(merged, node.outputs, strict=True)]


def _runs(axes: Sequence[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    return [list(run) for _, run in groupby(axes, key)] or [[]]


def _merged(shape: Shape, runs: Sequence[Sequence[int]]) -> Shape:
    return tuple(prod(shape[axis] for axis in run) for run in runs)


def _long_axes(*tensors: Tensor) -> list[int]:
    return [axis for axis in range(tensors[0].rank) if any(x.shape[axis] != 1 for x in tensors)]


def _elementwise(b: Emitter, node: Node, limit: int) -> Sequence[Tensor]:
    y = node.output
    shapes = [(1,) * (y.rank - x.rank) + x.shape for x in node.inputs]
    runs = _runs(_long_axes(y), lambda axis: tuple(shape[axis] == 1 for shape in shapes))
    if len(runs) > limit:
        widest = max((x for x in node.inputs if x.size < y.size), key=lambda x: x.size)
        inputs = [b.broadcast_to(x, y.shape) if x is widest else x for x in node.inputs]
        return _restated(b, node, inputs, [y.shape])
    inputs = [
        b.reshape(x, _merged(shape, runs)) for x, shape in zip(node.inputs, shapes, strict=True)
    ]
    return _restated(b, node, inputs, [_merged(y.shape, runs)])


def fewest_axes(node: Node) -> tuple[Shape, list[int]]:
    """The shape and the permutation of a Transpose, with the axes merged that stay together."""
    x = node.inputs[0]
    before = _long_axes(x)
    after = [axis for axis in node.params["perm"] if axis in before]
    moved = _runs(after, lambda axis: before.index(axis) - after.index(axis))
    runs = sorted(moved)
    return _merged(x.shape, runs), [runs.index(run) for run in moved]


def _transpose(b: Emitter, node: Node, limit: int) -> Sequence[Tensor]:
    x, (sizes, perm) = node.inputs[0], fewest_axes(node)
    if len(sizes) == 1:
        return b.emit_into(Op.Reshape, [x], node.outputs)
    x = b.reshape(x, sizes)
    if len(sizes) > limit:  # Put one axis in its place, which takes at most four.
        place = next(i for i, axis in enumerate(perm) if axis != i)
        order = list(range(len(perm)))
        order.insert(place, order.pop(perm[place]))
        x, perm = b.transpose(x, order), [order.index(axis) for axis in perm]
    return _restated(b, node, [x], [tuple(x.shape[axis] for axis in perm)], perm=perm)


def _per_axis(b: Emitter, node: Node, limit: int) -> Sequence[Tensor]:
    x, y = node.inputs[0], node.output
    name, neutral = _PER_AXIS[node.op]
    entries = list(node.params[name])
    touched = [axis for axis, size in enumerate(x.shape) if entries[axis] != neutral(size)]
    runs = _runs(_long_axes(x, y), lambda axis: axis if axis in touched else None)
    if len(runs) > limit:
        first = touched[0]
        alone = [entries[i] if i == first else neutral(size) for i, size in enumerate(x.shape)]
        shape = (*x.shape[:first], y.shape[first], *x.shape[first + 1 :])
        require(x.encoding == y.encoding, "a step between two encodings has none of its own")
        x = b.emit(node.op, x, shape=shape, **{**node.params, name: alone})
        entries[first] = neutral(y.shape[first])
        return _restated(b, node, [x], [y.shape], **{name: entries})
    sizes = _merged(x.shape, runs)
    entries = [
        entries[run[0]] if run and run[0] in touched else neutral(size)
        for run, size in zip(runs, sizes, strict=True)
    ]
    return _restated(b, node, [b.reshape(x, sizes)], [_merged(y.shape, runs)], **{name: entries})


def _reduction(b: Emitter, node: Node, limit: int) -> Sequence[Tensor]:
    x, axes = node.inputs[0], node.params["axes"]
    runs = _runs(_long_axes(x), lambda axis: axis in axes)
    reduced = [i for i, run in enumerate(runs) if run and run[0] in axes]
    if not reduced:
        return b.emit_into(Op.Reshape, [x], node.outputs)
    x = b.reshape(x, _merged(x.shape, runs))

    def without(axes: Sequence[int]) -> Shape:
        return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))

    if len(runs) > limit:
        require(not x.encoding, "a partial reduction has no encoding")
        last = [reduced.pop()]
        x = b.emit(node.op, x, shape=without(last), axes=last, keep_dims=True)
    return _restated(b, node, [x], [without(reduced)], axes=reduced, keep_dims=True)


def _around(shape: Shape, axis: int) -> Shape:
    return prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])


def _one_axis(b: Emitter, node: Node) -> Sequence[Tensor]:
    axis = node.params["axis"]
    outer, _, inner = _around(node.inputs[0].shape, axis)
    alike = all(_around(x.shape, axis)[::2] == (outer, inner) for x in node.inputs)
    require(alike, "the operands differ in size on another axis")
    inputs = [b.reshape(x, (outer, -1, inner)) for x in node.inputs]
    shapes = [(outer, y.size // (outer * inner), inner) for y in node.outputs]
    kept = {"keep_dims": True} if "keep_dims" in node.params else {}
    return _restated(b, node, inputs, shapes, axis=1, **kept)


def _gather(b: Emitter, node: Node) -> Sequence[Tensor]:
    x, indices = node.inputs
    outer, size, inner = _around(x.shape, node.params["axis"])
    inputs = [b.reshape(x, (outer, size, inner)), b.reshape(indices, (-1,))]
    return _restated(b, node, inputs, [(outer, indices.size, inner)], axis=1)
