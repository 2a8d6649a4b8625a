"""A short chat on the CPU provider. It checks the fixed form, and gives each stage its samples."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qnn_ep.errors import InputError
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.tools.chat.decoder import Decoder
from qnn_ep.tools.chat.fixed_cache import FixedDecoder
from qnn_ep.tools.measure.piece import Piece
from qnn_ep.tools.model.inputs import Feed

# The two forms round differently, which leaves 25 dB or more. Wrong positions leave much less.
_ALIKE_DB = 15.0


class Rehearsal(NamedTuple):
    """Each run has the model's inputs, and every tensor that passes between two stages."""

    windows: list[Feed]  # A full one, and one with padding.
    token: Feed


def rehearse(
    decoder: Decoder, fixed: FixedDecoder, single: FixedDecoder, window: int, context: int
) -> Rehearsal:
    """`fixed` is for a window, and `single` for one token."""
    graph = fixed.graph
    tokens = np.random.default_rng(0).integers(decoder.config.vocabulary, size=window * 3 // 2 + 1)
    inputs = {str(x.name): x for x in graph.model.graph.inputs}
    cache = {
        past: np.zeros(inputs[past].shape.numpy(), inputs[past].dtype.numpy())  # type: ignore[union-attr]
        for past in fixed.caches
    }
    runs, mask = [], inputs[decoder.config.name_of("attention_mask")]
    prompt, token = decoder.feed(tokens[:-1])[decoder.ids], decoder.feed(tokens[-1:])[decoder.ids]
    for ids, form in ((prompt, fixed), (prompt, fixed), (token, single)):
        graph, total = form.graph, prompt.size + (ids is token)
        known = cache | {decoder.ids: ids, str(mask.name): np.ones((1, total), mask.dtype.numpy())}  # type: ignore[union-attr]
        known |= Piece(graph, [decoder.embedding.output, *fixed.for_npu]).run(known)
        for layer in decoder.layers:
            known |= Piece(graph, fixed.outputs_of([layer])).run(known)
        known |= Piece(graph, [fixed.last_token, fixed.remaining, *fixed.caches.values()]).run(
            known
        )
        cache = {past: known[present] for past, present in fixed.caches.items()}
        runs.append(known)

    (whole,) = decoder.before_head(tokens[None], decoder.chosen_tables(context))
    both = np.concatenate([whole[:, -1:], runs[-1][fixed.last_token]], 1)
    (logits,) = Piece(decoder.graph, [decoder.logits]).run({decoder.head.input: both}).values()
    if not (alike := sqnr(*logits[0])) >= _ALIKE_DB:
        raise InputError(
            f"'{decoder.config.model_path}' gives other logits with a fixed cache "
            f"({alike:.1f} dB); it must count positions from 0, and mask only what comes later"
        )
    return Rehearsal(runs[:2], runs[2])
