"""Outputs that are an input with new rows. The NPU hands out the rows, and the host writes them.

provider/run/host_steps.py recognises these nodes, and runs them without a needless copy.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qnn_ep.compiler.padding.host import INT64, HostGraph
from qnn_ep.compiler.padding.layouts import Layout
from qnn_ep.compiler.padding.padder import Padded, Padder
from qnn_ep.compiler.padding.rules.table import optional
from qnn_ep.ir.source import SourceNode


def append_on_host(p: Padder, output: str, cache: str, rows: Sequence[Padded], axis: int) -> None:
    if output in p.source.output_names and not any(p.values[x.name].is_constant for x in rows):
        p.assembled[output] = p.host.Concat(cache, *map(p.handed_out, rows), axis=axis)


def scatter_on_host(p: Padder, node: SourceNode) -> None:
    """For a scatter whose operands have no padding."""
    host, cache, rank = p.host, node.inputs[0], len(p.layouts(node.inputs[0]))
    updates = node.inputs[1 if node.op == "TensorScatter" else 2]
    sizes = p.bucket.shape(p.layouts(updates))
    if node.op == "ScatterND":
        indices = p.on_host(node.inputs[1])
    elif node.op == "ScatterElements":
        places = [_along(host, host.indices(n), a, rank) for a, n in enumerate(sizes)]
        places[node.attributes.get("axis", 0)] = host.cast(p.on_host(node.inputs[1]), INT64)
        indices = _coordinates(host, [host.Expand(each, list(sizes)) for each in places], rank)
    else:
        axis = node.attributes.get("axis", -2) % rank
        places = [_along(host, host.indices(sizes[a]), a, axis + 1) for a in range(axis + 1)]
        if starts := optional(node, 2):
            places[axis] = host.Add(places[axis], _along(host, p.on_host(starts), 0, axis + 1))
        if node.attributes.get("mode") == "circular":
            places[axis] = host.Mod(places[axis], p.bucket.capacity(p.layouts(cache)[axis]))
        indices = _coordinates(host, places, axis + 1)
    p.assembled[node.outputs[0]] = host.ScatterND(cache, indices, p.on_host(updates))


def write_on_host(
    p: Padder, present: str, cache: str, rows: Padded, total: Layout, ends: str
) -> None:
    """As GroupQueryAttention does: the cache up to the new rows, then those, then zeros.

    `rows` is [batch, tokens, heads * depth], and `ends` has their end for each batch entry.
    """
    host, (batch, heads, own_length, depth), tokens = p.host, p.layouts(cache), rows.layouts[1]
    own, wanted = host.size(own_length), host.size(total)
    length = host.Where(host.Less(own, wanted), wanted, own)
    starts = host.Sub(ends, host.size(tokens))
    is_outside = host.Or(host.Less(starts, 0), host.Greater(ends, wanted))
    host.check(host.Not(is_outside), f"seqlens_k is outside the cache '{cache}'")

    def count_to(size: str, axis: int, rank: int) -> str:
        return _along(host, host.Range(0, host.scalar(size), 1), axis, rank)

    longer = host.Pad(cache, host.Concat([0] * 6, host.Sub(length, own), [0], axis=0))
    is_kept = host.Less(count_to(length, 2, 4), _along(host, starts, 0, 4))
    kept = host.Where(is_kept, longer, np.zeros((), p.dtype(cache)))
    new_rows = host.Add(_along(host, starts, 0, 3), count_to(host.size(tokens), 1, 3))
    places = count_to(host.size(batch), 0, 3), count_to(host.size(heads), 2, 3), new_rows
    updates = host.Reshape(p.handed_out(rows), host.shape((batch, tokens, heads, depth)))
    p.assembled[present] = host.ScatterND(kept, _coordinates(host, places, 3), updates)


def _along(host: HostGraph, vector: str, axis: int, rank: int) -> str:
    return host.Reshape(vector, [-1 if each == axis else 1 for each in range(rank)])


def _coordinates(host: HostGraph, places: Sequence[str], rank: int) -> str:
    """The indices of a ScatterND, from those for each axis. They have `rank`, and broadcast."""
    total = host.constant(0)
    for each, unit in zip(places, np.eye(len(places), dtype=INT64), strict=True):
        total = host.Add(total, host.Mul(host.Reshape(each, [0] * rank + [1]), unit))
    return total
