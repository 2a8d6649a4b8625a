"""The operators that are a whole attention, and their rotary embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from qnn_ep.compiler.padding.caches import has_given_length
from qnn_ep.compiler.padding.host import INT64
from qnn_ep.compiler.padding.layouts import Layout, Layouts, joined
from qnn_ep.compiler.padding.padder import Padded, Padder
from qnn_ep.compiler.padding.rules.caches import append_on_host, write_on_host
from qnn_ep.compiler.padding.rules.indexing import check_indices, harmless_indices
from qnn_ep.compiler.padding.rules.reductions import hidden
from qnn_ep.compiler.padding.rules.table import aligned, optional, packed, pads, replaced, within
from qnn_ep.compiler.registry import require
from qnn_ep.ir.source import ELEMENT_TYPES, SourceNode

_CONTRIB = "com.microsoft"
# In bytes. Slicing a buffer costs the NPU up to 50,000 cycles, in which the host copies more.
_CHEAPER_TO_COPY = 256 << 10


def _sequence(
    p: Padder, name: str, batch: Layout | None = None, rows: Layout | None = None
) -> Padded:
    """Queries, keys or values, with their heads apart or not. Their rows are the last but one."""
    layouts = p.layouts(name)
    require(len(layouts) in (3, 4), "its inputs are packed")
    _require_fixed_heads(p, layouts)
    rows = p.bucket.packed(layouts[-2]) if rows is None else rows
    x = p.operand(name, (layouts[0] if batch is None else batch, *replaced(layouts, -2, rows)[1:]))
    return x if x.has_copies else p.filled(x, [-2])


def _require_fixed_heads(p: Padder, layouts: Layouts) -> None:
    sizes = (*layouts[1:-2], layouts[-1])
    require(all(isinstance(size, int) for size in sizes), "its heads change in number or size")


def _keys_and_values(p: Padder, names: Sequence[str], batch: Layout) -> list[Padded]:
    if not names[0]:
        return []
    keys = _sequence(p, names[0], batch)
    return [keys, _sequence(p, names[1], batch, keys.layouts[-2])]


def _columns(p: Padder, x: Padded, axis: int, start: int, size: Layout) -> Padded:
    bounds = (p.constant(np.array([n])) for n in (start, start + p.bucket.capacity(size), axis))
    return p.emit("Slice", [x, *bounds], replaced(x.layouts, axis, size))._replace(
        has_copies=x.has_copies
    )


def _bias(p: Padder, name: str, q: Padded, keys: Layout) -> Padded | None:
    """What is added to the scores, with the padding of the keys masked."""
    heads = p.layouts(name)[-3:-2] if name else ()
    given = aligned(p, name, (q.layouts[0], *(heads or (1,)), q.layouts[-2], keys))
    if not p.bucket.is_padded(keys):
        return given
    dtype, layouts = p.dtype(q.name), (1, 1, q.layouts[-2], keys)
    if given and p.dtype(given.name).kind == "b":
        return p.emit("And", [given, p.is_true((keys,))], replaced(given.layouts, -1, keys))
    zero = p.once(("zero", dtype), lambda: p.constant(np.zeros((), dtype)))
    return hidden(p, given, (keys,)) if given else _spread(p, hidden(p, zero, (keys,)), layouts)


def _spread(p: Padder, x: Padded, layouts: Layouts) -> Padded:
    return p.once((x.name, layouts), lambda: p.emit("Expand", [x, p.capacities(layouts)], layouts))


def _key_mask(p: Padder, name: str, q: Padded, keys: Layout) -> Padded | None:
    """The `mask_index` of ONNX Runtime's ops."""
    if not name:
        return None
    batch, rank = q.layouts[0], len(p.layouts(name))
    require(rank > 1 or p.bucket.is_packed(keys), "its mask has lengths, and its keys a cache")
    return p.operand(
        name, ((batch,), (batch, keys), (batch, q.layouts[-2], keys))[min(rank, 3) - 1]
    )


def _keep_with_cache(
    p: Padder, node: SourceNode, operands: Sequence[Padded | None], past: int, keys: Layout
) -> None:
    """The outputs are the result, and then the present keys and values. `past` is the operand."""
    q, new = (each for each in operands[:2] if each)
    require(not any(node.outputs[3:]), "its scores are an output")
    outputs = []
    for place, name in enumerate(node.outputs[:3]):
        sizes = tuple(history[-1] for history in p.symbols.histories(name)) if name else (1, 1, 1)
        outputs.append((q.layouts[0], *replaced(sizes, -2, keys if place else q.layouts[-2])[1:]))
    p.keep(node, operands, *outputs)
    p.results[node.outputs[0]] = p.results[node.outputs[0]]._replace(has_copies=q.is_plain)
    for cache, present in zip(node.inputs[past : past + 2], node.outputs[1:3], strict=False):
        if present and cache in p.source.inputs:
            start = p.bucket.capacity(keys) - p.bucket.capacity(new.layouts[-2])
            rows = _columns(p, p.results[present], 2, start, new.layouts[-2])
            append_on_host(p, present, cache, [rows], 2)


@pads("Attention")
def attention(p: Padder, node: SourceNode) -> None:
    if node.domain == _CONTRIB:
        return _packed_attention(p, node)
    require(not optional(node, 6), "it has lengths of its own")
    q = _sequence(p, node.inputs[0])
    new = _keys_and_values(p, node.inputs[1:3], q.layouts[0])
    past = _keys_and_values(p, [optional(node, 4), optional(node, 5)], q.layouts[0])
    keys = joined(each.layouts[-2] for each in (*past[:1], new[0]))
    reaches = (node.attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    require(max(reaches) < 0 or p.bucket.is_packed(keys), "its window spans a cache")
    operands = [q, *new, _bias(p, optional(node, 3), q, keys), *past]
    return _keep_with_cache(p, node, operands, 4, keys)


def _packed_attention(p: Padder, node: SourceNode) -> None:
    require(not optional(node, 4) and not any(node.outputs[1:]), "its cache is packed")
    x = _sequence(p, node.inputs[0])
    weights, keys = p.unpadded(optional(node, place) for place in (1, 2)), x.layouts[1]
    masks = _key_mask(p, optional(node, 3), x, keys), None, _bias(p, optional(node, 5), x, keys)
    width = p.symbols.histories(node.outputs[0])[-1][-1]
    p.keep(node, [x, *weights, *masks], (*x.layouts[:2], width))


@pads("MultiHeadAttention")
def multi_head_attention(p: Padder, node: SourceNode) -> None:
    require(bool(optional(node, 2)) and not any(node.inputs[8:]), "its inputs are packed")
    q = _sequence(p, node.inputs[0])
    new = _keys_and_values(p, node.inputs[1:3], q.layouts[0])
    past = _keys_and_values(p, [optional(node, 6), optional(node, 7)], q.layouts[0])
    keys = joined(each.layouts[-2] for each in (*past[:1], new[0]))
    masks = _key_mask(p, optional(node, 4), q, keys), _bias(p, optional(node, 5), q, keys)
    _keep_with_cache(p, node, [q, *new, *p.unpadded([optional(node, 3)]), *masks, *past], 6, keys)


@pads("RotaryEmbedding")
def rotary_embedding(p: Padder, node: SourceNode) -> None:
    x = packed(p, node.inputs[0], [-2])
    _require_fixed_heads(p, x.layouts)
    tokens, others = (x.layouts[0], x.layouts[-2]), node.inputs[1:]
    if node.domain == _CONTRIB:
        tables = [p.operand(name) for name in others[1:]]
        require(all(p.bucket.is_packed(x.layouts[0]) for x in tables), "its tables have gaps")
        operands = [_rotary_positions(p, others[0], tokens, tables[0].layouts[0]), *tables]
    elif optional(node, 3):
        tables = [packed(p, name, [0]) for name in others[:2]]
        operands = [*tables, _rotary_positions(p, others[2], tokens, tables[0].layouts[0])]
    else:
        operands = [
            p.operand(name, within(p.layouts(name), (*tokens, p.layouts(name)[-1])))
            for name in others[:2]
        ]
    p.keep(node, [x, *operands], x.layouts)


def _rotary_positions(p: Padder, name: str, tokens: Layouts, table: Layout) -> Padded:
    """Padded tokens repeat the last true position, since the next may be beyond the table."""
    if len(p.layouts(name)) == 2:
        check_indices(p, name, table)
        return harmless_indices(p, p.operand(name, within(p.layouts(name), tokens)))
    host, first = p.host, p.operand(name)  # One number, which is the position of the first token.
    if p.bucket.is_padded(table):
        end = host.Add(host.cast(p.on_host(name), INT64), host.size(tokens[1]))
        is_beyond = host.Greater(end, host.size(table))
        host.check(host.Not(is_beyond), f"a position of '{p.label}' is beyond its table")
    if not p.bucket.is_padded(tokens[1]):
        return first
    steps = host.Expand(host.sources(tokens[1]), list(p.bucket.shape(tokens)))
    return p.emit("Add", [first, p.feed(steps, tokens, p.dtype(name))], tokens)


@pads("GroupQueryAttention")
def group_query_attention(p: Padder, node: SourceNode) -> None:
    """It is told where its cache ends, so it gets the cache as a buffer with room to spare.

    That holds for a cache that grows, and for one that is such a buffer already, which is cropped.
    """
    caches, presents, length = node.inputs[3:5], node.outputs[1:3], node.inputs[6]
    is_at_edge = set(caches) <= set(p.source.inputs) and not any(
        map(p.source.readers.get, presents)
    )
    require(is_at_edge, "other nodes make or read its cache")
    require(not any(node.inputs[10:]) and not any(node.outputs[3:]), "it has a bias or sinks")
    q = _sequence(p, node.inputs[0])
    batch, tokens, _ = q.layouts
    new = [_sequence(p, name, batch, tokens) if name else None for name in node.inputs[1:3]]
    host, total, is_first = p.host, p.layouts(caches[0])[2], False
    if not has_given_length(p.source, node):
        total = p.layout_for(p.entries(length)[0])
        p.expect(length, [total])
        is_first = p.entries(length)[0][-1] == p.symbols.history_of(tokens)[-1]
        is_prompt = host.Equal(host.size(total), host.size(tokens))
        host.require(is_prompt if is_first else host.Not(is_prompt))
    else:  # The length is an input, and any that fits the buffer will do.
        given, last_given = (host.flat(host.cast(p.on_host(x), INT64)) for x in node.inputs[6:4:-1])
        host.require(host.Not(host.Greater(given, host.size(total))))
        host.require(host.Not(host.Less(host.Add(last_given, 1), host.size(tokens))))

    # A first prompt starts at 0. Other tokens end at `last`, so padded ones must end later.
    last, spare = p.operand(node.inputs[5]), p.bucket.capacity(tokens)
    room = p.bucket.capacity(tokens if is_first else total)
    if not is_first and (p.bucket.is_padded(tokens) or room == spare):
        room += spare
    padded_last = last
    if not is_first and p.bucket.is_padded(tokens):
        more = p.feed(host.scalar(host.Sub(spare, host.size(tokens))), (), p.dtype(last.name))
        padded_last = p.once((last.name, tokens), lambda: p.emit("Add", [last, more], last.layouts))
    buffers = [_buffer(p, name, batch, room) for name in caches]
    positions = aligned(p, optional(node, 9), (batch, tokens))
    tables = [_rotary_table(p, optional(node, place), total, room) for place in (7, 8)]
    operands = [
        q,
        *new,
        *buffers,
        padded_last,
        p.constant(np.array(room, np.int32)),
        *tables,
        positions,
    ]
    width = p.symbols.histories(node.outputs[0])[-1][-1]
    p.keep(node, operands[: len(node.inputs)], (batch, tokens, width), buffers[0].layouts)
    for present in presents:
        del p.results[present]

    heads, depth = (p.bucket.capacity(buffers[0].layouts[axis]) for axis in (1, 3))
    keys, values = (
        given or _columns(p, q, 2, p.bucket.capacity(width) + place * heads * depth, heads * depth)
        for place, given in enumerate(new)
    )
    if node.attributes.get("do_rotary"):
        positions = positions or _positions(p, batch, tokens, None if is_first else padded_last)
        cos, sin = (table for table in tables if table)
        keys = p.emit(
            "RotaryEmbedding", [keys, positions, cos, sin], keys.layouts, domain=_CONTRIB,
            num_heads=heads, rotary_embedding_dim=2 * p.bucket.capacity(cos.layouts[1]),
            interleaved=node.attributes.get("rotary_interleaved", 0),
        )  # fmt: skip
    ends = host.Expand(host.size(tokens), host.size(batch))
    if not is_first:
        ends = host.Add(host.flat(host.cast(p.on_host(node.inputs[5]), INT64)), 1)
    for cache, present, rows in zip(caches, presents, (keys, values), strict=True):
        write_on_host(p, present, cache, rows, total, ends)


def _rotary_table(p: Padder, name: str, total: Layout, room: int) -> Padded | None:
    """With a row for each padded position too."""
    (table,) = p.unpadded([name])
    if not table or (rows := p.bucket.capacity(table.layouts[0])) >= room:
        return table
    p.host.require(p.host.Less(p.host.size(total), rows + 1))
    layouts = room, *table.layouts[1:]

    def longer() -> Padded:
        zeros = np.zeros((room - rows, *p.bucket.shape(layouts[1:])), p.dtype(name))
        return p.emit("Concat", [table, p.constant(zeros)], layouts, axis=0)

    return p.once((table.name, room), longer)


def _buffer(p: Padder, cache: str, batch: Layout, room: int) -> Padded:
    """Its first `room` rows. Those beyond its content do not count, whatever they hold."""
    host, (_, heads, length, depth) = p.host, p.layouts(cache)
    layouts, dtype = (batch, heads, room, depth), p.dtype(cache)
    if not p.bucket.capacity(length):
        zeros = host.Expand(np.zeros((), dtype), list(p.bucket.shape(layouts)))
        return p.feed(zeros, layouts, dtype)
    is_small = prod(p.bucket.shape(layouts)) * dtype.itemsize <= _CHEAPER_TO_COPY
    is_there = isinstance(length, int) and length >= room and not p.bucket.is_padded(batch)
    if is_there and (length == room or not is_small):
        whole = p.operand(cache, (batch, heads, length, depth))  # The NPU reads it where it is.
        return whole if length == room else _columns(p, whole, 2, 0, room)
    rows = host.smaller(host.indices(room), host.Sub(host.size(length), 1))
    return p.feed(host.Gather(host.pad(cache, (batch,)), rows, axis=2), layouts, dtype)


def _positions(p: Padder, batch: Layout, tokens: Layout, last: Padded | None) -> Padded:
    count, int64 = p.bucket.capacity(tokens), np.dtype(np.int64)

    def make() -> Padded:
        if last is None:
            return p.constant(np.tile(np.arange(count), (p.bucket.capacity(batch), 1)))
        column = p.emit("Reshape", [last, p.capacities((batch, 1))], (batch, 1))
        wide = p.emit("Cast", [column], (batch, 1), int64, to=ELEMENT_TYPES[int64])
        return p.emit("Add", [wide, p.constant(np.arange(1 - count, 1))], (batch, tokens))

    return p.once(("positions", batch, tokens, last), make)
