"""Operators that pick elements. Along a padded axis, the host works out where those lie."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from qnn_ep.compiler.padding.layouts import Layout, Layouts, Scaled, merged
from qnn_ep.compiler.padding.padder import Padded, Padder
from qnn_ep.compiler.padding.padding import Compute, Run
from qnn_ep.compiler.padding.rules.table import common, listed, optional, packed, pads, replaced
from qnn_ep.compiler.registry import require
from qnn_ep.ir.source import SourceNode
from qnn_ep.ir.tensor import INT32, Array

_INT64 = np.dtype(np.int64)


def _indices_into(p: Padder, name: str, layouts: Layouts, axis: Layout) -> Padded:
    """The indices `name`, as places on an axis that may be padded."""
    if not p.bucket.is_padded(axis):
        return p.operand(name, layouts)
    if p.is_on_host(name):
        if p.is_fixed(name) and p.bucket.is_packed(axis) and p.pinned(name).min(initial=0) >= 0:
            largest = p.pinned(name).max(initial=0)
            p.guards[axis, "over", largest] = lambda run: bool(largest < run.size(axis))
            return p.operand(name, layouts)
        read, key = p.reader(name), (p.host_graph.name(name), axis)
        return p.feed_indices(key, lambda run: run.places(axis)[read(run)], layouts)
    capacity = p.bucket.capacity(axis)

    def table(run: Run) -> Array:
        """The second half is for negative indices, which count from the true end."""
        places, gap = run.places(axis), capacity - run.size(axis)
        return np.concatenate([places, np.zeros(2 * gap, int), places])

    places = p.once(("places", axis), lambda: p.feed(table, (2 * capacity,), INT32))
    return p.emit("Gather", [places, p.operand(name, layouts)], layouts)


@pads("Gather")
def gather(p: Padder, node: SourceNode) -> None:
    x, axis = p.operand(node.inputs[0]), node.attributes.get("axis", 0)
    indices = _indices_into(p, node.inputs[1], p.layouts(node.inputs[1]), x.layouts[axis])
    p.keep(node, [x, indices], replaced(x.layouts, axis, *indices.layouts))


@pads("GatherBlockQuantized")
def gather_quantized(p: Padder, node: SourceNode) -> None:
    table, *scales = p.unpadded([node.inputs[0], *node.inputs[2:]])
    indices, axis = p.operand(node.inputs[1]), node.attributes.get("gather_axis", 0)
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
        read, rows = p.reader(name), (*layouts[:-1], *x.layouts[end:])
        is_laid_out = not batch and p.bucket.are_alike(merged(axes), merged(layouts[:-1]))
        if is_laid_out and _takes_all_in_order(p, name, axes):  # As PyTorch reads a mask.
            p.equate(merged(axes), merged(layouts[:-1]))
            p.results[node.outputs[0]] = p.emit("Reshape", [x, p.capacities(rows)], rows)
            return

        def places(run: Run) -> Array:
            return np.stack([run.places(n)[read(run)[..., i]] for i, n in enumerate(axes)], -1)

        indices = p.feed_indices((p.host_graph.name(name), axes), places, layouts, _INT64)
    else:
        indices = p.operand(name, layouts)
    p.keep(node, [x, indices], (*layouts[:-1], *x.layouts[end:]))


def _takes_all_in_order(p: Padder, indices: str, axes: Layouts) -> bool:
    """Whether these are the coordinates of every element. If so, each run is held to that."""

    def is_grid(coordinates: Array, shape: tuple[int, ...]) -> bool:
        grid = np.indices(shape).reshape(len(shape), -1).T
        return np.array_equal(coordinates.reshape(-1, len(shape)), grid)

    shapes = zip(*map(p.symbols.history_of, axes), strict=True)
    if not all(map(is_grid, p.observed(indices), shapes)):
        return False
    read, key = p.reader(indices), ("grid", p.host_graph.name(indices), axes)
    p.guards[key] = lambda run: is_grid(read(run), run.shape(axes))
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
    x, bounds = p.operand(node.inputs[0]), node.inputs[1:3]
    pairs = list(zip(*map(p.entries, bounds), strict=True))
    axes = [a % len(x.layouts) for a in listed(p, node, "axes", 3) or range(len(pairs))]
    steps = listed(p, node, "steps", 4) or [1] * len(pairs)
    sizes, kept = p.symbols.histories(node.outputs[0]), []
    for place, (axis, step, (starts, ends)) in enumerate(zip(axes, steps, pairs, strict=True)):
        layout = x.layouts[axis]
        chosen = partial(_chosen, layout, p.reader(bounds[0]), p.reader(bounds[1]), place, step)
        key = layout, *map(p.host_graph.name, bounds), place, step
        if isinstance(layout, int) and len(set(starts)) == len(set(ends)) == 1:
            picks = range(layout)[starts[0] : ends[0] : step]
            if not all(p.source.values[name].is_constant for name in bounds):
                p.guards[key] = partial(_is_choice, chosen, picks)
            kept.append((starts[0], ends[0], axis, step))
        elif step == 1 and sizes[axis] == p.symbols.history_of(layout):
            p.guards[key] = partial(_takes_all, chosen, layout)
        else:
            new = p.symbols.find(sizes[axis])
            if new is None and step > 0:  # Every so many, with a fixed number left out at the ends.
                new = Scaled(layout, plus=_offset(p, layout, sizes[axis], step), over=step)
            new = p.layout_for(sizes[axis]) if new is None else new
            x = p.gathered(x, axis, p.feed_indices(key, partial(_places, chosen, layout), (new,)))
    layouts = x.layouts
    for _, _, axis, _ in kept:
        layouts = replaced(layouts, axis, sizes[axis][-1])
    if kept:
        p.keep(node, [x, *(p.constant(np.array(row)) for row in zip(*kept, strict=True))], layouts)
    else:
        p.results[node.outputs[0]] = x


def _offset(p: Padder, layout: Layout, sizes: tuple[int, ...], step: int) -> int:
    return max(size * step - n for size, n in zip(sizes, p.symbols.history_of(layout), strict=True))


def _chosen(
    layout: Layout, starts: Compute, ends: Compute, place: int, step: int, run: Run
) -> range:
    return range(run.size(layout))[starts(run)[place] : ends(run)[place] : step]


def _is_choice(chosen: partial[range], picks: range, run: Run) -> bool:
    return chosen(run) == picks


def _takes_all(chosen: partial[range], layout: Layout, run: Run) -> bool:
    return len(chosen(run)) == run.size(layout)


def _places(chosen: partial[range], layout: Layout, run: Run) -> Array:
    return run.places(layout)[chosen(run)]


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
            key = x.layouts[axis], pairs.pop(axis), mode
            x = p.gathered(x, axis, p.feed_indices(key, partial(_extended, *key), (layouts[axis],)))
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


def _extended(layout: Layout, widths: tuple[int, int], mode: str, run: Run) -> Array:
    return np.pad(run.places(layout), widths, mode)  # type: ignore[call-overload,no-any-return]
