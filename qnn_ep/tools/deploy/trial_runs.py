"""Runs of a model at made-up sizes, from which its padding is worked out and then checked."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qnn_ep.errors import InputError
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.tools.deploy.sizes import Point, Sizes
from qnn_ep.tools.measure.piece import Piece
from qnn_ep.tools.measure.runners import Cpu
from qnn_ep.tools.model.editing import serialized
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode
from qnn_ep.tools.model.inputs import Feed

# The operators whose result's size depends on data, with the axis that has that size.
SIZED_BY_DATA = {"NonMaxSuppression": 0, "NonZero": 1, "Range": 0}
_COUNTS = 23, 37, 53, 41, 29  # Primes, so that sizes look alike only if they are related.
_DRAWS = 40
_LEAST_SPREAD, _MOST_SPREAD = 7, 64  # Of a drawn size. It grows with the least size.


class Bound(NamedTuple):
    """The most elements that a node whose result's size depends on data may make."""

    node: OnnxNode
    most: int
    least: int = 0  # If the model runs with so few.


@dataclass(frozen=True)
class TrialRuns:
    """Each feed has the model's inputs, and the result of the bound's node if there is one."""

    graph: OnnxGraph
    observed: Sequence[Feed]
    least: Feed
    most: Feed
    checked: Mapping[str, Feed]  # By a description of their sizes.

    def tensors(self, names: Sequence[str], feed: Feed) -> Feed:
        return Piece(self.graph, names).run(feed)


def trial_runs(graph: OnnxGraph, sizes: Sizes, sample: Feed, bound: Bound | None) -> TrialRuns:
    """`sample` has inputs that the model takes."""
    failure: Exception | None = None
    cpu = Cpu(serialized(graph.model.clone(), graph))

    def feed_at(point: Point, count: int) -> Feed | None:
        """None if the model does not run at these sizes."""
        nonlocal failure
        feed = sizes.resized(sample, sizes.completed(point))
        try:
            if not bound:
                cpu.infer(feed)
                return feed
            feed |= _with_count(graph, bound.node, feed, count)
            Piece(graph, graph.outputs).run(feed)
        except ORT_ERRORS as error:
            failure = error
            return None
        return feed

    def required(feed: Feed | None, where: str) -> Feed:
        if feed is None:
            other = f", or '{bound.node.label}' is not the only source of its size" if bound else ""
            raise InputError(f"the model does not run at {where}{other}: {failure}")
        return feed

    top, observed, drawn = bound.most if bound else 0, list[Feed](), list[Point]()
    most = required(feed_at(sizes.most, top), _words(sizes, sizes.most))
    few = range(bound.least, 3) if bound else range(1)
    smallest = next(filter(None, (feed_at(sizes.least, count) for count in few)), None)
    least = required(smallest, _words(sizes, sizes.least))
    for point in _drawn(sizes):
        if len(observed) < len(_COUNTS) and (feed := feed_at(point, _COUNTS[len(observed)])):
            observed.append(feed)
            drawn.append(point)
    required(most if len(observed) == len(_COUNTS) else None, "most sizes inside the ranges")

    # At an end of a range, a size may broadcast or be empty.
    ends = [(sizes.least, max(few[0], 1)), (sizes.nearest(drawn[0]), top // 2 + 1)]
    ends += [({name: span.least}, top) for name, span in sizes.ranges.items()] * (
        len(sizes.ranges) > 1
    )
    checked = {_words(sizes, sizes.least, "the fewest found" if bound else ""): least}
    for point, count in ends:
        words = _words(sizes, sizes.completed(point), f"{count} found" if bound else "")
        if words not in checked and (feed := feed_at(point, count)):
            checked[words] = feed
    return TrialRuns(graph, observed, least, most, checked)


def _words(sizes: Sizes, point: Point, more: str = "") -> str:
    parts = (*(f"{name}={point[name]}" for name in sizes.ranges), more)
    return ", ".join(filter(None, parts)) or "the sizes of the inputs"


def _drawn(sizes: Sizes) -> Iterator[Point]:
    """Small sizes from 2 on. Later ones are multiples of what the ends have in common."""
    random = np.random.default_rng(0)
    for number in range(_DRAWS):
        point = {}
        for name, (least, most) in sizes.ranges.items():
            step = 1 if number < _DRAWS // 2 else math.gcd(least, most)
            first = max(least, 2)
            spread = max(min(most - first, _MOST_SPREAD + first) // step, _LEAST_SPREAD)
            point[name] = first + step * int(random.integers(spread + 1))
        yield sizes.completed(point)


def _with_count(graph: OnnxGraph, node: OnnxNode, feed: Feed, count: int) -> Feed:
    """The node's result, had it made so many elements. They are cut off or repeated."""
    (made,), axis = node.outputs, SIZED_BY_DATA[node.op]
    real = Piece(graph, [made]).run(feed)[made]
    if count and not real.shape[axis]:
        raise InputError(f"'{node.label}' is empty on these inputs; give others")
    return {made: real.take(np.minimum(np.arange(count), real.shape[axis] - 1), axis)}
