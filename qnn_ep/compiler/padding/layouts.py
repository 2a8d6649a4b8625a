"""The true size of an axis, and where its true elements lie among the padding."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import TypeAlias

from qnn_ep.ir.tensor import Shape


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
