"""A size or a range of sizes, as users write it in `dims` and `shapes`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from qnn_ep.errors import InputError

GivenSize: TypeAlias = int | str | tuple[int, int] | range


class Span(NamedTuple):
    """Both ends are included."""

    least: int
    most: int

    @property
    def is_range(self) -> bool:
        return self.least < self.most

    def nearest(self, size: int) -> int:
        return min(max(size, self.least), self.most)

    def __str__(self) -> str:
        return f"{self.least}..{self.most}" if self.is_range else str(self.most)


def spans_of(dims: Mapping[str, object]) -> dict[str, Span]:
    return {name: _span(name, given) for name, given in dims.items()}


def _span(name: str, given: object) -> Span:
    if isinstance(given, range) and given and given.step == 1:
        given = given[0], given[-1]
    text = "..".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    if not (found := re.fullmatch(r"\s*([0-9]{1,9})\s*(?:\.\.\s*([0-9]{1,9})\s*)?", text)):
        raise InputError(
            f"expected a size for each dimension, such as 32, or a range, such as 1..128; "
            f"'{name}' has '{text}'"
        )
    span = Span(int(found[1]), int(found[2] or found[1]))
    if span.least > span.most:
        raise InputError(f"the range of '{name}' goes down, from {span.least} to {span.most}")
    return span


def span_sets(shapes: str | Mapping[str, object] | Iterable[object]) -> list[dict[str, Span]]:
    """From text like `batch=1,tokens=1..32;batch=1,tokens=33..128`, or from dicts."""
    sets = []
    for item in [shapes] if isinstance(shapes, str | Mapping) else shapes:
        if isinstance(item, Mapping):
            sets.append(spans_of(item))
            continue
        for text in filter(str.strip, str(item).split(";")):
            pairs = [pair.rpartition("=") for pair in text.split(",") if pair.strip()]
            if len({name.strip() for name, *_ in pairs} - {""}) < len(pairs):
                raise InputError(
                    f"expected NAME=SIZE once for each dimension, not '{text.strip()}'"
                )
            sets.append(spans_of({name.strip(): size for name, _, size in pairs}))
    if not any(sets):
        raise InputError("--shapes takes a size for each dimension, as in 'tokens=32;tokens=128'")
    return list(filter(None, sets))
