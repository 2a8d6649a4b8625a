"""Operators that rearrange axes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qnn_ep.compiler.padding.layouts import Layout, Layouts, Scaled, factors, joined, merged
from qnn_ep.compiler.padding.padder import Padder
from qnn_ep.compiler.padding.rules.caches import append_on_host
from qnn_ep.compiler.padding.rules.table import broadcast, listed, packed, pads, replaced
from qnn_ep.compiler.padding.symbols import History
from qnn_ep.compiler.registry import require
from qnn_ep.errors import Unsupported
from qnn_ep.ir.source import SourceNode
from qnn_ep.ir.tensor import Array


@pads("Transpose")
def transpose(p: Padder, node: SourceNode) -> None:
    x = p.operand(node.inputs[0])
    order = node.attributes.get("perm") or range(len(x.layouts))[::-1]
    p.keep(node, [x], tuple(x.layouts[axis] for axis in order))


@pads("Unsqueeze")
def unsqueeze(p: Padder, node: SourceNode) -> None:
    x, axes = p.operand(node.inputs[0]), listed(p, node, "axes", 1)
    rank, old = len(x.layouts) + len(axes), iter(x.layouts)
    layouts = tuple(1 if a in axes or a - rank in axes else next(old) for a in range(rank))
    p.keep(node, [x, *p.unpadded(node.inputs[1:])], layouts)


@pads("Squeeze")
def squeeze(p: Padder, node: SourceNode) -> None:
    x, axes = p.operand(node.inputs[0]), listed(p, node, "axes", 1)
    if not axes:  # It drops whichever axes happen to have one element.
        axes = [axis for axis, layout in enumerate(x.layouts) if layout == 1]
        for layout in (layout for layout in x.layouts if layout != 1):
            p.host.require(p.host.Not(p.host.Equal(p.host.size(layout), 1)))
    rank = len(x.layouts)
    kept = tuple(n for a, n in enumerate(x.layouts) if a not in axes and a - rank not in axes)
    require(not any(p.bucket.is_padded(x.layouts[a]) for a in axes), "it drops a changing axis")
    p.keep(node, [x, *p.unpadded(node.inputs[1:])], kept)


@pads("Flatten")
def flatten(p: Padder, node: SourceNode) -> None:
    x, axis = p.operand(node.inputs[0]), node.attributes.get("axis", 1)
    p.keep(node, [x], (merged(x.layouts[:axis]), merged(x.layouts[axis:])))


@pads("Reshape")
def reshape(p: Padder, node: SourceNode) -> None:
    x, sizes = p.operand(node.inputs[0]), node.inputs[1]
    layouts = _regrouped(p, x.layouts, p.symbols.histories(node.outputs[0]))
    entries: list[Layout] = []
    for axis, (entry, layout) in enumerate(zip(p.entries(sizes), layouts, strict=True)):
        if set(entry) == {0} and not node.attributes.get("allowzero"):
            p.equate(x.layouts[axis], layout)
        elif set(entry) != {-1} and len(set(entry)) == 1:
            p.equate(entry[0], layout)
        entries.append(entry[0] if len(set(entry)) == 1 else layout)
    p.expect(sizes, entries)
    zeros = {"allowzero": 1} if 0 in p.bucket.shape(layouts) else {}
    y = p.keep(node, [x, p.capacities(layouts)], layouts, **zeros)
    if layouts[-1:] == x.layouts[-1:]:
        p.results[node.outputs[0]] = x._replace(name=y.name, layouts=layouts)


def _regrouped(p: Padder, old: Layouts, new: Sequence[History]) -> Layouts:
    """The factors of the old axes, dealt out to new axes of these sizes."""
    waiting = [factor for layout in old for factor in factors(layout)]
    # A run in which the tensor was empty says nothing about its factors.
    is_telling = np.array(p.symbols.history_of(merged(old))) > 0
    require(bool(is_telling.any()), "it has had no elements")
    layouts = []
    for history in new:
        missing, parts = np.array(history)[is_telling], list[Layout]()
        while (missing > 1).any():
            require(bool(waiting), "it mixes a changing axis with others")
            factor = waiting.pop(0)
            sizes = np.array(p.symbols.history_of(factor))[is_telling]
            if (missing % sizes).any():
                factor, rest = _split(p, factor, sizes, missing)
                waiting.insert(0, rest)
                sizes = sizes // rest
            parts.append(factor)
            missing //= sizes
        layouts.append(parts)
    layouts[-1:] = [[*parts, *waiting] for parts in layouts[-1:]]
    return tuple(map(merged, layouts))


def _split(p: Padder, factor: Layout, sizes: Array, missing: Array) -> tuple[Layout, int]:
    """As much of the factor as fits what is `missing`, and a fixed number that is left."""
    if isinstance(factor, int):
        taken = int(np.gcd.reduce([factor, *missing]))
        if taken > 1:
            return taken, factor // taken
    elif p.bucket.is_packed(factor) and not (sizes % missing).any():
        rest, *others = (sizes // missing).tolist()
        if set(others) <= {rest} and p.bucket.capacity(factor) % rest == 0:
            rows = Scaled(factor, over=rest)
            p.equate(factor, merged((rows, rest)))
            return rows, rest
    raise Unsupported("it mixes a changing axis with others")


@pads("Expand")
def expand(p: Padder, node: SourceNode) -> None:
    x, entries = p.operand(node.inputs[0]), p.entries(node.inputs[1])
    sizes = tuple(map(p.layout_for, entries))
    p.expect(node.inputs[1], sizes)
    layouts = list((1,) * (len(sizes) - len(x.layouts)) + x.layouts)
    for axis, size in enumerate(sizes, len(layouts) - len(sizes)):
        if layouts[axis] == 1:
            layouts[axis] = size
        elif size != 1:
            p.equate(layouts[axis], size)
    p.keep(node, [x, p.capacities(layouts)], tuple(layouts))


@pads("Tile")
def tile(p: Padder, node: SourceNode) -> None:
    x, repeats = p.operand(node.inputs[0]), tuple(map(p.layout_for, p.entries(node.inputs[1])))
    p.expect(node.inputs[1], repeats)
    layouts = tuple(map(merged, zip(repeats, x.layouts, strict=True)))
    p.keep(node, [x, p.capacities(repeats)], layouts)


@pads("Concat")
def concat(p: Padder, node: SourceNode) -> None:
    axis, shapes = node.attributes["axis"], list(map(p.layouts, node.inputs))
    shared = broadcast(p, node.inputs, [replaced(shape, axis, 1) for shape in shapes])
    parts = [
        p.operand(name, replaced(shared, axis, shape[axis]))
        for name, shape in zip(node.inputs, shapes, strict=True)
    ]
    p.keep(node, parts, replaced(shared, axis, joined(shape[axis] for shape in shapes)))
    if node.inputs[0] in p.source.inputs and parts[1:] and not any(map(p.is_fed, node.inputs[1:])):
        append_on_host(p, node.outputs[0], node.inputs[0], parts[1:], axis)


@pads("Split")
def split(p: Padder, node: SourceNode) -> None:
    x, axis = p.operand(node.inputs[0]), node.attributes.get("axis", 0)
    require(not p.bucket.is_padded(x.layouts[axis]), "it splits an axis whose size changes")
    sizes = (p.layout_for(p.symbols.histories(y)[axis]) for y in node.outputs)
    outputs = [replaced(x.layouts, axis, size) for size in sizes]
    p.keep(node, [x, *p.unpadded(node.inputs[1:])], *outputs)


@pads("Trilu")
def triangle(p: Padder, node: SourceNode) -> None:
    x = packed(p, node.inputs[0], (-2, -1))
    others = [p.constant(p.fixed(name)) for name in node.reads[1:]]
    y = p.keep(node, [x, *others], x.layouts)
    p.results[node.outputs[0]] = y._replace(has_copies=False)
