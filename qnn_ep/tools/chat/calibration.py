"""Goes through a float decoder one layer at a time: notes its ranges, and rounds its weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from qnn_ep._util import progress
from qnn_ep.errors import InputError
from qnn_ep.ir.tensor import FLOAT32, Array
from qnn_ep.tools.chat.cache_encoding import CacheEncoding, cache_encoding
from qnn_ep.tools.chat.decoder import Decoder, Stretch
from qnn_ep.tools.chat.gptq import BLOCK, Gptq
from qnn_ep.tools.chat.plain_form import ATTENTION
from qnn_ep.tools.chat.weight_store import Stored, WeightStore, matrix_of
from qnn_ep.tools.measure.piece import Piece
from qnn_ep.tools.model.graph import OnnxNode
from qnn_ep.tools.model.inputs import Feed
from qnn_ep.tools.quantize.statistics import Range, range_of

_HEAD_PROMPTS = 2  # The range of the logits varies little, and the head is dear.


@dataclass
class Calibration:
    """Nodes go by their labels."""

    ranges: dict[str, Range] = field(default_factory=dict)
    caches: dict[str, CacheEncoding] = field(default_factory=dict)
    narrow: dict[str, Stored] = field(default_factory=dict)  # Weights in 4 bits.
    # What each of those adds to the error of its layer's output, as a share of its energy.
    noises: dict[str, float] = field(default_factory=dict)

    def note(self, tensors: Feed) -> None:
        for name, x in ((name, x) for name, x in tensors.items() if x.dtype == FLOAT32):
            ends = *range_of(x), *self.ranges.get(name, ())
            if not np.isfinite(ends).all():
                raise InputError(f"the float model gives NaN or infinity in '{name}'")
            self.ranges[name] = Range(min(ends), max(ends))


def calibrate(decoder: Decoder, prompts: Array, store: WeightStore | None) -> Calibration:
    """Without a `store`, no weights are rounded to 4 bits."""
    found, hidden = Calibration(), decoder.embedded(prompts)
    feeds = _with_spread_positions(decoder, prompts)
    for number, layer in enumerate(decoder.layers, 1):
        progress.advance(f"layer {number} of {len(decoder.layers)}")
        given = [feed | {layer.input: x} for feed, x in zip(feeds, hidden, strict=True)]
        hidden = _through_layer(decoder, layer, given, found, store)
    head = Piece(decoder.graph, [decoder.head.output])
    for x in hidden[:_HEAD_PROMPTS]:
        found.note(head.run({decoder.head.input: x}))
    return found


def _with_spread_positions(decoder: Decoder, prompts: Array) -> list[Feed]:
    """Attention goes by distances, but the keys that are stored turn with their position."""
    length, feeds = prompts.shape[1], list(map(decoder.feed, prompts))
    tables = {node.reads[2]: node.reads[1] for node in decoder.rotary}
    rows = min((len(decoder.table(name, length)) for name in tables), default=length)
    starts = np.geomspace(1, max(min(rows, decoder.config.longest) - length, 1), len(feeds)) - 1
    for feed, start in zip(feeds, starts.astype(np.int64), strict=True):
        feed |= dict.fromkeys(tables.values(), start + np.arange(length)[None])
    return feeds


def _through_layer(
    decoder: Decoder,
    layer: Stretch,
    feeds: Sequence[Feed],
    found: Calibration,
    store: WeightStore | None,
) -> list[Array]:
    graph, attention = decoder.graph, layer.having(ATTENTION)
    names = [y for node in layer.nodes for y in node.outputs if y not in graph.outputs]
    piece = Piece(graph, [layer.input, *names])
    readers = defaultdict[str, list[OnnxNode]](list)
    for node in layer.having("MatMul") if store else ():
        if (w := matrix_of(graph, node.reads[1])) is not None and len(w) % BLOCK == 0:
            readers[node.reads[0]].append(node)
    hessians, attended, outputs = dict[str, Array](), [], []
    for feed in feeds:
        found.note(tensors := piece.run(feed))
        outputs.append(tensors[layer.output])
        attended.append([[tensors[x] for x in node.reads[:3]] for node in attention])
        for name in readers:
            rows = _relative(tensors[name], outputs[-1])
            hessians[name] = hessians.get(name, 0) + rows.T @ rows
    for node, seen in zip(attention, zip(*attended, strict=True), strict=True):
        found.caches[node.label] = cache_encoding(node.attributes, decoder.config.head_size, seen)

    for name, nodes in readers.items():
        gptq = Gptq(hessians.pop(name))
        for node in nodes:
            assert store
            rounded = gptq.in_4_bits(np.ascontiguousarray(matrix_of(graph, node.reads[1])))
            found.narrow[node.label] = store.packed(rounded)
            disturbed = feed | {node.outputs[0]: tensors[name] @ rounded.values()}
            error = Piece(graph, [layer.output]).run(disturbed)[layer.output] - outputs[-1]
            found.noises[node.label] = float(np.square(_relative(error, outputs[-1])).mean())
    return outputs


def _relative(x: Array, hidden: Array) -> Array:
    """As rows, each over the size of its token's hidden state, as the next norm will see it.

    Otherwise the first token, whose state is often a thousand times larger, would decide alone.
    """
    sizes = np.sqrt(np.square(hidden).mean(-1, keepdims=True)) + np.float32(1e-12)
    return np.asarray(x.reshape(sizes.size, -1) / sizes.reshape(-1, 1)).reshape(-1, x.shape[-1])
