"""The sizes that a compiled file takes: those that were given, and those that the samples show."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from qnn_ep._util.text import did_you_mean
from qnn_ep.errors import InputError
from qnn_ep.tools.deploy.spans import Span
from qnn_ep.tools.model.inputs import Feed, InputSpec

Point: TypeAlias = Mapping[str, int]  # A size for each dimension.
_NAMELESS = ("", "?")
_MOST_GUESSES = 32  # Each is a run on the CPU provider.


class Formula(NamedTuple):
    """A size that follows from others: their sum, times a number, plus one, over another."""

    terms: tuple[str, ...]
    times: int = 1
    plus: int = 0
    over: int = 1

    def at(self, point: Point) -> int:
        return (sum(point[name] for name in self.terms) * self.times + self.plus) // self.over

    def __str__(self) -> str:
        text = " + ".join(self.terms) + f" * {self.times}" * (self.times != 1)
        text += f" {'+-'[self.plus < 0]} {abs(self.plus)}" * bool(self.plus)
        return text + f" // {self.over}" * (self.over != 1)


@dataclass(frozen=True)
class Sizes:
    specs: Sequence[InputSpec]  # Every open axis has a name.
    spans: Mapping[str, Span]
    formulas: Mapping[str, Formula]

    @property
    def ranges(self) -> dict[str, Span]:
        return {name: span for name, span in self.spans.items() if span.is_range}

    @property
    def least(self) -> Point:
        return self.completed({name: span.least for name, span in self.spans.items()})

    @property
    def most(self) -> Point:
        return self.completed({name: span.most for name, span in self.spans.items()})

    @property
    def fixed(self) -> dict[str, int]:
        return {name: size for name, size in self.most.items() if self.least[name] == size}

    def described(self) -> dict[str, str]:
        each = {**self.spans, **self.formulas}
        return {name: str(each[name]) for name in dimensions(self.specs)}

    def __str__(self) -> str:
        return ", ".join(f"{name}={size}" for name, size in self.described().items())

    def completed(self, point: Point) -> Point:
        """With the sizes that follow. Those that `point` lacks are at their most."""
        free = {name: point.get(name, span.most) for name, span in self.spans.items()}
        return free | {name: formula.at(free) for name, formula in self.formulas.items()}

    def nearest(self, point: Point) -> Point:
        return self.completed({name: x.nearest(point[name]) for name, x in self.spans.items()})

    def resized(self, feed: Feed, point: Point) -> Feed:
        """Each input is cut off or repeated. An empty one is filled with zeros."""
        arrays = dict(feed)
        for spec in self.specs:
            for axis, name in enumerate(spec.shape):
                x = arrays[spec.name]
                if isinstance(name, str) and x.shape[axis] != point[name]:
                    shape = (*x.shape[:axis], point[name], *x.shape[axis + 1 :])
                    places = np.arange(point[name])
                    arrays[spec.name] = (
                        x.take(places, axis, mode="wrap") if x.size else np.zeros(shape, x.dtype)
                    )
        return arrays


def with_names(specs: Sequence[InputSpec]) -> list[InputSpec]:
    """An open axis that has no name is called after its input and its number, as in `image:2`."""

    def named(spec: InputSpec) -> InputSpec:
        axes = enumerate(spec.shape)
        return replace(
            spec, shape=tuple(f"{spec.name}:{a}" if n in _NAMELESS else n for a, n in axes)
        )

    return list(map(named, specs))


def dimensions(specs: Sequence[InputSpec]) -> list[str]:
    return list(dict.fromkeys(name for spec in specs for name in spec.symbols))


def point_of(specs: Sequence[InputSpec], feed: Feed) -> Point:
    point: dict[str, int] = {}
    for spec in specs:
        for name, size in zip(spec.shape, feed[spec.name].shape, strict=False):
            if isinstance(name, str) and point.setdefault(name, size) != size:
                raise InputError(
                    f"'{name}' is {size} in input '{spec.name}', and {point[name]} before"
                )
    return point


def worked_out(
    specs: Sequence[InputSpec],
    given: Mapping[str, Span],
    seen: Sequence[Point],
    runs: Callable[[Sizes], bool],
) -> Sizes:
    """`seen` has the samples' sizes. Where they leave doubt, `runs` tries a guess on the model."""
    names = dimensions(specs)
    for name in given.keys() - names:
        raise InputError(f"the model has no dimension '{name}'{did_you_mean(name, names)}")
    if (missing := [name for name in names if name not in given]) and not seen:
        flags = " ".join(f"--dim {name}=SIZE" for name in missing)
        raise InputError(
            f"a compiled model needs fixed shapes or ranges; add {flags}, or --inputs. A SIZE may "
            "be a range, such as 1..128"
        )
    spans, choices = dict(given), dict[str, list[Formula | Span]]()
    for name in given:  # A mask's length may have been given, though it is the sum of two others.
        others = {x: span for x, span in spans.items() if x != name and span.is_range}
        sums = [each for each in _formulas(name, others, seen) if len(each.terms) > 1]
        if sums and spans[name].is_range and _varies(name, seen):
            choices[name] = [sums[0]]
            del spans[name]
    for name in sorted(missing, key=lambda name: sum(point[name] for point in seen)):
        span = Span(min(point[name] for point in seen), max(point[name] for point in seen))
        # Only a size that will differ from the samples' can take another along.
        moving = {x: y for x, y in spans.items() if y.is_range or any(p[x] != y.most for p in seen)}
        formulas = list(_formulas(name, moving, seen))
        if span.is_range and not formulas:
            spans[name] = span
        else:
            choices[name] = [*[span] * (not span.is_range), *formulas]
    return _first_that_runs(Sizes(specs, spans, {}), choices, runs)


def _varies(name: str, seen: Sequence[Point]) -> bool:
    return len({point[name] for point in seen}) > 1


def _formulas(name: str, bases: Mapping[str, Span], seen: Sequence[Point]) -> Iterator[Formula]:
    """Those that give this size in every sample, the simplest first."""
    if not seen:
        return
    last = max(seen, key=lambda point: point[name])
    size, usable = last[name], [x for x in bases if last[x]]
    guesses = [
        *(Formula((x,)) for x in bases),
        *(Formula(pair) for pair in itertools.combinations(bases, 2)),
        *(Formula((x,), plus=size - last[x]) for x in bases),
        *(Formula((x,), times=size // last[x]) for x in usable if size >= 2 * last[x]),
        *(Formula((x,), over=last[x] // size) for x in usable if 0 < 2 * size <= last[x]),
    ]
    yield from (x for x in dict.fromkeys(guesses) if all(x.at(p) == p[name] for p in seen))


def _first_that_runs(
    known: Sizes, choices: Mapping[str, Sequence[Formula | Span]], runs: Callable[[Sizes], bool]
) -> Sizes:
    def chosen(picks: Sequence[Formula | Span]) -> Sizes:
        pairs = list(zip(choices, picks, strict=True))
        spans = {name: x for name, x in pairs if isinstance(x, Span)}
        formulas = {name: x for name, x in pairs if isinstance(x, Formula)}
        return Sizes(known.specs, {**known.spans, **spans}, formulas)

    combinations = itertools.islice(itertools.product(*choices.values()), _MOST_GUESSES)
    guesses = list(map(chosen, combinations))
    return guesses[0] if len(guesses) == 1 else next(filter(runs, guesses), guesses[0])
