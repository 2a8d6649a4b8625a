"""The true size of an axis, and where its true elements lie among the padding."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import TypeAlias

import numpy as np

from qnn_ep.ir.tensor import Array, Shape


@dataclass(frozen=True, slots=True)
class Symbol:
    """A size that is read off an input. The true elements come first."""

    number: int


@dataclass(frozen=True, slots=True)
class Scaled:
    """Of size `(of * times + plus) // over`, as after a window. The true elements come first."""

    of: Layout
    times: int = 1
    plus: int = 0
    over: int = 1


@dataclass(frozen=True, slots=True)
class Joined:
    """What Concat makes. Each part keeps its own padding."""

    parts: tuple[Layout, ...]


@dataclass(frozen=True, slots=True)
class Merged:
    """What Reshape makes of several axes. Each keeps its own padding."""

    parts: tuple[Layout, ...]


Layout: TypeAlias = int | Symbol | Scaled | Joined | Merged
Layouts: TypeAlias = tuple[Layout, ...]
Point: TypeAlias = tuple[int, ...]  # A value for each symbol.


def size_at(layout: Layout, point: Point) -> int:
    match layout:
        case Symbol(number):
            return point[number]
        case Scaled(of, times, plus, over):
            return (size_at(of, point) * times + plus) // over
        case Joined(parts):
            return sum(size_at(part, point) for part in parts)
        case Merged(parts):
            return prod(size_at(part, point) for part in parts)
    return layout


def joined(parts: Iterable[Layout]) -> Layout:
    given = tuple(part for part in parts if part != 0)
    if all(isinstance(part, int) for part in given):
        return size_at(Joined(given), ())
    return given[0] if len(given) == 1 else Joined(given)


def merged(parts: Iterable[Layout]) -> Layout:
    flat: list[Layout] = []
    for factor in (factor for part in parts for factor in factors(part)):
        if flat and isinstance(factor, int) and isinstance(flat[-1], int):
            flat[-1] *= factor
        else:
            flat.append(factor)
    return Merged(tuple(flat)) if len(flat) > 1 else flat[0] if flat else 1


def factors(layout: Layout) -> Layouts:
    return layout.parts if isinstance(layout, Merged) else () if layout == 1 else (layout,)


@dataclass(frozen=True, slots=True)
class Bucket:
    """The sizes that one padded graph serves: each symbol from its `least` to its `most`."""

    least: Point
    most: Point

    def takes(self, point: Point) -> bool:
        return all(a <= x <= b for a, x, b in zip(self.least, point, self.most, strict=True))

    def capacity(self, layout: Layout) -> int:
        return size_at(layout, self.most)

    def shape(self, layouts: Iterable[Layout]) -> Shape:
        return tuple(map(self.capacity, layouts))

    def is_padded(self, layout: Layout) -> bool:
        return size_at(layout, self.least) != size_at(layout, self.most)

    def is_packed(self, layout: Layout) -> bool:
        """Whether all the padding is at the end."""
        match self._plain(layout):
            case Joined((*others, padded)) | Merged((padded, *others)):
                return self.is_packed(padded) and not any(map(self.is_padded, others))
        return True

    def packed(self, layout: Layout) -> Layout:
        return layout if self.is_packed(layout) else Scaled(layout)

    def are_alike(self, first: Layout, second: Layout) -> bool:
        """Whether the elements lie in the same places, given that they are equally many."""
        if self.is_packed(first) and self.is_packed(second):
            return self.capacity(first) == self.capacity(second)
        return self._plain(first) == self._plain(second)

    def _plain(self, layout: Layout) -> Layout:
        """With numbers for all that is not padded in this bucket."""
        if not self.is_padded(layout):
            return self.capacity(layout)
        if isinstance(layout, Joined | Merged):
            combine = joined if isinstance(layout, Joined) else merged
            return combine(map(self._plain, layout.parts))
        return layout


class Placing:
    """One run's true sizes, within a bucket. Its methods remember their answers."""

    def __init__(self, bucket: Bucket, point: Point) -> None:
        self.bucket, self.point = bucket, point
        self.size, self.places = cache(self._size), cache(self._places)
        self.sources = cache(self._sources)

    def _size(self, layout: Layout) -> int:
        return size_at(layout, self.point)

    def _places(self, layout: Layout) -> Array:
        """For each true element, its index on the padded axis."""
        if not isinstance(layout, Joined | Merged):
            return np.arange(self.size(layout))
        places, capacities = map(self.places, layout.parts), self.bucket.shape(layout.parts)
        if isinstance(layout, Merged):
            return _raveled(places, capacities)
        starts = np.cumsum([0, *capacities])
        return np.concatenate([start + each for each, start in zip(places, starts, strict=False)])

    def _sources(self, layout: Layout) -> Array:
        """For each index of the padded axis, the true element that is there, or the one before."""
        if isinstance(layout, Merged):
            return _raveled(map(self.sources, layout.parts), map(self.size, layout.parts))
        indices = np.arange(self.bucket.capacity(layout))
        return np.maximum(np.searchsorted(self.places(layout), indices, "right") - 1, 0)

    def is_true(self, layout: Layout) -> Array:
        flags = np.zeros(self.bucket.capacity(layout), bool)
        flags[self.places(layout)] = True
        return flags

    def pad(self, array: Array, layouts: Layouts) -> Array:
        """The padding repeats true elements, so whatever is computed from it is as harmless."""
        for axis, layout in enumerate(layouts):
            if array.shape[axis] != self.bucket.capacity(layout):
                array = array.take(self.sources(layout), axis)
        return array

    def cut(self, array: Array, layouts: Layouts) -> Array:
        for axis, layout in enumerate(layouts):
            if array.shape[axis] != self.size(layout):
                array = array.take(self.places(layout), axis)
        return array


def _raveled(indices: Iterable[Array], sizes: Iterable[int]) -> Array:
    flat = np.zeros(1, np.int64)
    for each, size in zip(indices, sizes, strict=True):
        flat = (flat[:, None] * size + each).reshape(-1)
    return flat
