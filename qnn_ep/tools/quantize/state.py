"""Finds the state in recorded feeds: outputs that the next sample has as inputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from qnn_ep.ir.sqnr import sqnr
from qnn_ep.tools.model.inputs import Feed

_STEPS_TRIED = 8
_SAME_DB = 30.0  # The feeds may have been recorded on the NPU.
_CLOSER_DB = 10.0


class Step(NamedTuple):
    feed: Feed
    expected: Feed


def state_links(steps: Iterable[Step]) -> dict[str, str]:
    """For each input that is state, the output that it comes from."""
    links: dict[str, str] = {}
    for last, step in itertools.pairwise(itertools.islice(steps, _STEPS_TRIED)):
        for x in (name for name, array in step.feed.items() if array.dtype.kind == "f"):
            # An input that merely changes slowly is as close to itself as to any output.
            least = max(_SAME_DB, sqnr(step.feed[x], last.feed[x]) + _CLOSER_DB)
            for y in (y for y, made in last.expected.items() if sqnr(step.feed[x], made) > least):
                links[x] = y
    return links


def with_own_state(feed: Feed, links: Mapping[str, str], expected: Feed, actual: Feed) -> Feed:
    """With the error of the step before, as in the application, unless the recording restarts."""
    goes_on = (x for x, y in links.items() if sqnr(feed[x], expected[y]) > _SAME_DB)
    fits = (x for x in goes_on if actual[links[x]].shape == feed[x].shape)
    return feed | {x: feed[x] + (actual[links[x]] - expected[links[x]]) for x in fits}
