"""Operators that pick elements. Along a padded axis, the host works out where those lie."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qnn_ep.compiler.padding.host import INT64
from qnn_ep.compiler.padding.layouts import Layout, Layouts, Merged, Scaled, merged
from qnn_ep.compiler.padding.padder import Padded, Padder
from qnn_ep.compiler.padding.rules.table import common, listed, optional, packed, pads, replaced
from qnn_ep.compiler.registry import require
from qnn_ep.ir.source import SourceNode
from qnn_ep.ir.tensor import FLOAT32, INT32, Array


def _indices_into(p: Padder, name: str, layouts: Layouts, axis: Layout) -> Padded:
    """The indices `name`, as places on an axis that may be padded."""
    host = p.host
    if not p.bucket.is_padded(axis):
        return harmless_indices(p, p.operand(name, layouts))
    if p.is_on_host(name):
        if p.is_fixed(name) and p.bucket.is_packed(axis) and p.pinned(name).min(initial=0) >= 0:
            host.require(host.Greater(host.size(axis), int(p.pinned(name).max(initial=0))))
            return p.operand(name, layouts)
        return p.feed_indices(host.Gather(host.places(axis), p.on_host(name)), layouts)
    check_indices(p, name, axis)
    # The table's second half is for negative indices, which count from the true end.
    capacity, places = p.bucket.capacity(axis), host.places(axis)
    gap = host.Expand(0, host.Mul(host.Sub(capacity, host.size(axis)), 2))
    table = p.feed(host.Concat(places, gap, places, axis=0), (2 * capacity,), INT32)
    return p.emit("Gather", [table, harmless_indices(p, p.operand(name, layouts))], layouts)


def check_indices(p: Padder, name: str, axis: Layout) -> None:
    """The padded graph would take an index between the true size and the padded one."""
    if p.bucket.is_padded(axis):
        host, size = p.host, p.host.size(axis)
        indices = host.cast(p.on_host(name), INT64)
        fits = host.And(host.Less(indices, size), host.Not(host.Less(indices, host.Sub(0, size))))
        host.check(fits, f"an index of '{p.label}' is out of range")


def harmless_indices(p: Padder, indices: Padded) -> Padded:
    """Unless the padding has copies of true indices, it may have some that are out of range."""
    return indices if indices.has_copies else p.filled(indices, range(len(indices.layouts)))


@pads("Gather")
def gather(p: Padder, node: SourceNode) -> None:
    x, axis = p.operand(node.inputs[0]), node.attributes.get("axis", 0)
    indices = _indices_into(p, node.inputs[1], p.layouts(node.inputs[1]), x.layouts[axis])
    p.keep(node, [x, indices], replaced(x.layouts, axis, *indices.layouts))


@pads("GatherBlockQuantized")
def gather_quantized(p: Padder, node: SourceNode) -> None:
    table, *scales = p.unpadded([node.inputs[0], *node.inputs[2:]])
    indices = harmless_indices(p, p.operand(node.inputs[1]))
    axis = node.attributes.get("gather_axis", 0)
    sizes = tuple(history[-1] for history in p.symbols.histories(node.outputs[0]))
    axis %= len(p.layouts(node.inputs[0]))
    layouts = (*sizes[:axis], *indices.layouts, *sizes[axis + len(indices.layouts) :])
    p.keep(node, [table, indices, *scales], layouts)


@pads("GatherElements")
def gather_elements(p: Padder, node: SourceNode) -> None:
    (data, picks), axis = map(p.layouts, node.inputs), node.attributes.get("axis", 0)
    shared = tuple(common(p, node.inputs, pair) for pair in zip(data, picks, strict=True))
    x = p.operand(node.inputs[0], replaced(shared, axis, data[axis]))
    indices = _indices_into(p, node.inputs[1], replaced(shared, axis, picks[axis]), data[axis])
    p.keep(node, [x, indices], indices.layouts)


@pads("GatherND")
def gather_nd(p: Padder, node: SourceNode) -> None:
    x, name, batch = p.operand(node.inputs[0]), node.inputs[1], node.attributes.get("batch_dims", 0)
    layouts = (*x.layouts[:batch], *p.layouts(name)[batch:])
    end = batch + p.bucket.capacity(layouts[-1])
    axes = x.layouts[batch:end]
    if any(map(p.bucket.is_padded, axes)):
        require(p.is_on_host(name), "it has run-time indices into an axis whose size changes")
        rows = (*layouts[:-1], *x.layouts[end:])
        is_laid_out = not batch and p.bucket.are_alike(merged(axes), merged(layouts[:-1]))
        if is_laid_out and _takes_all_in_order(p, name, axes):  # As PyTorch reads a mask.
            p.equate(merged(axes), merged(layouts[:-1]))
            p.results[node.outputs[0]] = p.emit("Reshape", [x, p.capacities(rows)], rows)
            return
        places = p.host.Concat(*_places_of(p, name, axes), axis=len(layouts) - 1)
        indices = p.feed_indices(places, layouts, INT64)
    else:
        indices = harmless_indices(p, p.operand(name, layouts))
    p.keep(node, [x, indices], (*layouts[:-1], *x.layouts[end:]))


def _places_of(p: Padder, coordinates: str, axes: Layouts) -> list[str]:
    """For each of the axes, the places on it. They keep a last axis, of one element."""
    host, last = p.host, len(p.layouts(coordinates)) - 1
    columns = (host.Gather(p.on_host(coordinates), [i], axis=last) for i in range(len(axes)))
    return list(map(host.Gather, map(host.places, axes), columns))


def _takes_all_in_order(p: Padder, indices: str, axes: Layouts) -> bool:
    """Whether these are the coordinates of every element. If so, each run is held to that."""

    def is_grid(coordinates: Array, shape: tuple[int, ...]) -> bool:
        grid = np.indices(shape).reshape(len(shape), -1).T
        return np.array_equal(coordinates.reshape(-1, len(shape)), grid)

    shapes = zip(*map(p.symbols.history_of, axes), strict=True)
    if not all(map(is_grid, p.observed(indices), shapes)):
        return False
    host, flat = p.host, p.host.constant(0)
    for places, axis in zip(_places_of(p, indices, axes), axes, strict=True):
        flat = host.Add(host.Mul(flat, p.bucket.capacity(axis)), places)
    host.require_same(host.flat(flat), host.places(Merged(axes)))
    return True


@pads("ScatterND")
def scatter_nd(p: Padder, node: SourceNode) -> None:
    """Only as PyTorch exports `x[..., :n] = y`, where that replaces all of `x`."""
    own, (*_, depth) = p.layouts(node.inputs[0]), p.bucket.shape(p.layouts(node.inputs[1]))
    is_plain = node.attributes.get("reduction", "none") == "none"
    replaces_all = is_plain and _takes_all_in_order(p, node.inputs[1], own[:depth])
    require(replaces_all, "it writes into a tensor whose size changes")
    y = p.operand(node.inputs[2])
    require(len(y.layouts) == len(own), "it writes into a tensor whose size changes")
    for pair in zip(own, y.layouts, strict=True):
        p.equate(*pair)
    p.results[node.outputs[0]] = y


@pads("Slice")
def slice_(p: Padder, node: SourceNode) -> None:
    require(len(node.inputs) >= 3, "Slice before opset 10 is not padded")
    host, x, bounds = p.host, p.operand(node.inputs[0]), node.inputs[1:3]
    pairs = list(zip(*map(p.entries, bounds), strict=True))
    axes = [a % len(x.layouts) for a in listed(p, node, "axes", 3) or range(len(pairs))]
    steps = listed(p, node, "steps", 4) or [1] * len(pairs)
    sizes, kept = p.symbols.histories(node.outputs[0]), []
    left: dict[int, Layout] = {}  # What the kept Slice leaves of each axis that it cuts.
    for place, (axis, step, (starts, ends)) in enumerate(zip(axes, steps, pairs, strict=True)):
        layout = x.layouts[axis]
        first, last = (host.Gather(host.cast(p.on_host(n), INT64), [place]) for n in bounds)
        chosen = host.Slice(host.places(layout), first, last, [0], [step])
        if isinstance(layout, int) and len(set(starts)) == len(set(ends)) == 1:
            picks = range(layout)[starts[0] : ends[0] : step]
            if not all(p.source.values[name].is_constant for name in bounds):
                host.require_same(chosen, host.constant(list(picks)))
            kept.append((starts[0], ends[0], axis, step))
            left[axis] = sizes[axis][-1]
        elif step == 1 and sizes[axis] == p.symbols.history_of(layout):
            host.require(host.Equal(host.Shape(chosen), host.size(layout)))
        else:
            new = p.symbols.find(sizes[axis])
            if new is None and step > 0:  # Every so many, with a fixed number left out at the ends.
                new = Scaled(layout, plus=_offset(p, layout, sizes[axis], step), over=step)
            new = p.layout_for(sizes[axis]) if new is None else new
            end = starts[0] + p.bucket.capacity(new)
            stays = p.source.values[bounds[0]].is_constant and starts[0] >= 0 and step == 1
            are_packed = p.bucket.is_packed(layout) and p.bucket.is_packed(new)
            if stays and are_packed and end <= p.bucket.capacity(layout):
                # The same places serve every size. What is cut off at the end becomes padding.
                host.require(host.Equal(host.Shape(chosen), host.size(new)))
                kept.append((starts[0], end, axis, step))
                left[axis], x = new, x._replace(has_copies=False)
            else:
                x = p.gathered(x, axis, p.feed_indices(chosen, (new,)))
    if kept:
        layouts = tuple(left.get(axis, layout) for axis, layout in enumerate(x.layouts))
        p.keep(node, [x, *(p.constant(np.array(row)) for row in zip(*kept, strict=True))], layouts)
    else:
        p.results[node.outputs[0]] = x


def _offset(p: Padder, layout: Layout, sizes: tuple[int, ...], step: int) -> int:
    return max(size * step - n for size, n in zip(sizes, p.symbols.history_of(layout), strict=True))


@pads("Pad")
def pad(p: Padder, node: SourceNode) -> None:
    rank, widths = len(p.layouts(node.inputs[0])), listed(p, node, "pads", 1)
    axes = [axis % rank for axis in listed(p, node, "axes", 3) or range(rank)]
    pairs = dict(zip(axes, zip(widths, widths[len(axes) :], strict=False), strict=True))
    changing = [axis for axis in p.padded_axes(node.inputs[0]) if any(pairs.get(axis, ()))]
    require(all(min(pairs[axis]) >= 0 for axis in changing), "it crops an axis whose size changes")
    x, mode = packed(p, node.inputs[0], changing), node.attributes.get("mode", "constant")
    layouts, others = x.layouts, p.unpadded(node.inputs[1:])
    for axis, pair in pairs.items():
        layouts = replaced(layouts, axis, _longer(layouts[axis], sum(pair)))
    if mode == "constant":
        value = p.fixed(name).item() if (name := optional(node, 2)) else 0
        x = p.filled(x, (a for a in changing if pairs[a][1]), node.attributes.get("value", value))
    elif changing:
        for axis in changing:
            places = _extended(p, node, x.layouts[axis], pairs.pop(axis))
            x = p.gathered(x, axis, p.feed_indices(places, (layouts[axis],)))
        left = tuple(pairs.get(axis, (0, 0))[side] for side in (0, 1) for axis in axes)
        if others:
            others[0] = p.constant(np.array(left))
        else:
            node = replace(node, attributes={**node.attributes, "pads": left})
    y = p.keep(node, [x, *others], layouts)
    p.results[node.outputs[0]] = y._replace(has_copies=y.has_copies and not changing)


def _longer(layout: Layout, more: int) -> Layout:
    if isinstance(layout, int):
        return layout + more
    return Scaled(layout, plus=more) if more else layout


def _extended(p: Padder, node: SourceNode, layout: Layout, widths: tuple[int, int]) -> str:
    """The places of the true elements, with the node's own kind of Pad around them."""
    places, mode = p.host.cast(p.host.places(layout), FLOAT32), node.attributes["mode"]
    if "pads" in node.attributes:
        return p.host.Pad(places, pads=widths, mode=mode)
    return p.host.Pad(places, list(widths), mode=mode)
