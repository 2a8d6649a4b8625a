"""Fits keys and values into 8 bits, and finds the range of attention's scores.

A few channels of the keys are often a hundred times larger than the rest. Softmax does not change
if a constant is taken from all keys, nor if the queries take over a channel's factor.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qnn_ep.ir.tensor import Array
from qnn_ep.tools.model.node_writer import Steps
from qnn_ep.tools.quantize.statistics import Range, range_of, widened

SCORES = "qnn_ep.scores"  # In a GroupQueryAttention's metadata: their least and their most.
# Evening out the keys costs two more ops, so it must cut the scores' noise to this share.
_WORTHWHILE = 0.25
_KEY_HEADROOM = 1.1


class CacheEncoding(NamedTuple):
    query_factors: Array  # With the scale of the scores.
    key_centres: Array | None
    key_factors: Array | None
    queries: Range  # After their factors.
    centred_keys: Range
    keys: Steps
    values: Steps
    scores: Range


def cache_encoding(
    attributes: Mapping[str, Any], head_size: int, seen: Sequence[Sequence[Array]]
) -> CacheEncoding:
    """`seen` has the queries, the keys and the values of each prompt."""
    shared = attributes["kv_num_heads"]
    # As [prompts, tokens, key heads, queries for each, channels].
    q, k, v = (
        np.concatenate(each).reshape(len(seen), each[0].shape[1], shared, -1, head_size)
        for each in zip(*seen, strict=True)
    )
    low, high = k.min((0, 1)), k.max((0, 1))
    centres = np.zeros_like(low) if attributes.get("softcap") else (low + high) / 2
    reach = np.maximum(high - centres, centres - low)
    reach = np.maximum(reach, reach.max() / 1024 + 1e-12)
    energy = np.square(q).mean((0, 1))
    is_evened = (energy * reach**2).sum() < _WORTHWHILE * energy.sum() * np.abs(k).max() ** 2
    if not is_evened:
        centres, reach = np.zeros_like(centres), np.ones_like(reach)
    scale = attributes.get("scale") or head_size**-0.5
    factors = np.broadcast_to(reach * np.float32(scale), q.shape[2:])
    q, centred = q * factors, k - centres
    k = centred / reach
    return CacheEncoding(
        factors.ravel() if is_evened else factors.ravel()[0],
        centres.ravel() if is_evened else None,
        1 / reach.ravel() if is_evened else None,
        widened(range_of(q)),
        widened(range_of(centred)),
        Steps.symmetric(float(np.abs(k).max()) * _KEY_HEADROOM, np.uint8),
        Steps.symmetric(float(np.abs(v).max()), np.uint8),
        widened(_scores(q, k)),
    )


def _scores(q: Array, k: Array) -> Range:
    ends: list[float] = []
    for queries, keys in zip(q, k, strict=True):
        scores = queries.transpose(1, 2, 0, 3) @ keys.transpose(1, 2, 3, 0)
        ends += range_of(np.tril(scores))
    return Range(min(ends), max(ends))
