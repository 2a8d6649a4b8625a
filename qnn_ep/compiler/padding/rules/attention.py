"""The operators that are a whole attention, and their rotary embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qnn_ep.compiler.padding.layouts import Layout, Layouts, joined
from qnn_ep.compiler.padding.padder import Padded, Padder
from qnn_ep.compiler.padding.padding import Run
from qnn_ep.compiler.padding.rules.moves import append_on_host
from qnn_ep.compiler.padding.rules.reductions import hidden
from qnn_ep.compiler.padding.rules.table import aligned, optional, packed, pads, replaced
from qnn_ep.compiler.registry import require
from qnn_ep.errors import InputError
from qnn_ep.ir.source import ELEMENT_TYPES, SourceNode
from qnn_ep.ir.tensor import Array

_CONTRIB = "com.microsoft"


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
    if node.domain == _CONTRIB:  # One number is the position of the first token.
        is_first = len(p.layouts(others[0])) < 2
        positions = p.operand(others[0]) if is_first else aligned(p, others[0], tokens)
        operands = [positions, *p.operands(others[1:])]
        require(
            all(x and p.bucket.is_packed(x.layouts[0]) for x in operands[1:]),
            "its tables have gaps",
        )
    elif optional(node, 3):
        operands = [*(packed(p, name, [0]) for name in others[:2]), aligned(p, others[2], tokens)]
    else:
        operands = [aligned(p, name, (*tokens, p.layouts(name)[-1])) for name in others[:2]]
    p.keep(node, [x, *operands], x.layouts)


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
    total = p.layout_for(p.entries(length)[0])
    p.expect(length, [total])
    is_first = p.entries(length)[0][-1] == p.symbols.history_of(tokens)[-1]
    p.guards["first", total, tokens] = lambda run: (run.size(total) == run.size(tokens)) == is_first

    # A first prompt starts at 0. Other tokens end at `last`, so padded ones must end later.
    last, spare = p.operand(node.inputs[5]), p.bucket.capacity(tokens)
    room = p.bucket.capacity(tokens if is_first else total)
    if not is_first and (p.bucket.is_padded(tokens) or room == spare):
        room += spare
    padded_last = last
    if not is_first and p.bucket.is_padded(tokens):
        more = p.once(
            ("more", tokens),
            lambda: p.feed(lambda run: np.array(spare - run.size(tokens)), (), p.dtype(last.name)),
        )
        padded_last = p.once((last.name, tokens), lambda: p.emit("Add", [last, more], last.layouts))
    buffers = [_buffer(p, name, batch, room) for name in caches]
    tables, positions = (
        p.unpadded(optional(node, i) for i in (7, 8)),
        aligned(p, optional(node, 9), (batch, tokens)),
    )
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
    for cache, present, rows in zip(caches, presents, (keys, values), strict=True):
        _write_on_host(p, present, cache, rows, total, None if is_first else last)


def _buffer(p: Padder, cache: str, batch: Layout, room: int) -> Padded:
    _, heads, _, depth = p.layouts(cache)
    read, layouts = p.reader(cache), (batch, heads, room, depth)

    def compute(run: Run) -> Array:
        rows = run.pad(read(run)[:, :, :room], (batch,))
        return np.pad(rows, ((0, 0), (0, 0), (0, room - rows.shape[2]), (0, 0)))

    return p.feed(compute, layouts, p.dtype(cache))


def _positions(p: Padder, batch: Layout, tokens: Layout, last: Padded | None) -> Padded:
    count, int64 = p.bucket.capacity(tokens), np.dtype(np.int64)

    def make() -> Padded:
        if last is None:
            return p.constant(np.tile(np.arange(count), (p.bucket.capacity(batch), 1)))
        column = p.emit("Reshape", [last, p.capacities((batch, 1))], (batch, 1))
        wide = p.emit("Cast", [column], (batch, 1), int64, to=ELEMENT_TYPES[int64])
        return p.emit("Add", [wide, p.constant(np.arange(1 - count, 1))], (batch, tokens))

    return p.once(("positions", batch, tokens, last), make)


def _write_on_host(
    p: Padder, present: str, cache: str, rows: Padded, total: Layout, last: Padded | None
) -> None:
    """The cache up to the new rows, then those, then zeros."""
    read, rows, last = p.reader(cache), p.handed_out(rows), last and p.handed_out(last)

    def compute(run: Run) -> Array:
        past, new = read(run), run.cut(run.results[rows.name], rows.layouts)
        (batch, heads, length, depth), count = past.shape, new.shape[1]
        ends = (
            run.cut(run.results[last.name], last.layouts).reshape(-1) + 1
            if last
            else [count] * batch
        )
        result = np.zeros((batch, heads, max(length, run.size(total)), depth), past.dtype)
        for index, end in enumerate(ends):
            if not count <= end <= result.shape[2]:
                raise InputError(f"seqlens_k is {end - 1}, which is outside the cache '{cache}'")
            result[index, :, : end - count] = past[index, :, : end - count]
            result[index, :, end - count : end] = (
                new[index].reshape(count, heads, depth).swapaxes(0, 1)
            )
        return result

    p.assembled[present] = compute, [rows.name, *([last.name] if last else [])]
