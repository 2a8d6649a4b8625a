"""The sizes that are compiled for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from enum import IntEnum


class Role(IntEnum):
    """What an axis holds, as its first bucket."""

    BATCH = 2  # The first axis of an input. Its cost is in proportion.
    LENGTH = 32  # Up to here, reading the weights takes most of the time.
    CACHE = 128  # It grows by a row in each run, and a row costs little.


def bucket_of(size: int, role: Role, given: Sequence[int] = ()) -> tuple[int, int]:
    """The least and the most that share a graph with `size`. `given` are the user's buckets."""
    least = 0
    for most in _ladder(role, given):
        if size <= most:
            break
        least = most + 1
    return least, most


def _ladder(role: Role, given: Sequence[int]) -> Iterator[int]:
    """An empty axis needs another graph, and so does one of a single element, which broadcasts."""
    first = sorted({0, *given} if role is Role.CACHE else {0, 1, *given})
    yield from first
    # 1, 2, 3, 4, 6, 8, 12 and so on times the first: a bucket wastes a third at most.
    steps = (step << power for power in itertools.count() for step in (2, 3))
    yield from (role * n for n in itertools.chain([1], steps) if role * n > first[-1])
