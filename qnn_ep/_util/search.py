"""Find the fewest items of an ordered list that still show a failure."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from qnn_ep._util import progress
from qnn_ep._util.text import some

T = TypeVar("T")
_NAMES_SHOWN = 8


@dataclass(frozen=True, slots=True)
class Budget:
    """When to settle for the best list so far. An attempt under way is never interrupted."""

    seconds: float = math.inf
    attempts: float = math.inf


@dataclass(frozen=True, slots=True)
class Minimum(Generic[T]):
    """Items that fail, in their original order. If `complete`, none can be left out alone."""

    items: list[T]
    attempts: int
    complete: bool


class _Spent(Exception):
    pass


class _Shrinking(Generic[T]):
    def __init__(
        self,
        items: Sequence[T],
        fails: Callable[[list[T]], bool],
        budget: Budget,
        name: Callable[[T], str],
    ):
        self._items, self._name = items, name
        self._fails = fails
        self._deadline = time.monotonic() + budget.seconds
        self._max_attempts = budget.attempts
        self._passing: set[tuple[int, ...]] = {()}
        self.best = tuple(range(len(items)))
        self.attempts = 0

    def accept(self, candidate: tuple[int, ...]) -> bool:
        """Make `candidate` the best list if it fails."""
        if candidate in self._passing:
            return False
        if self.attempts >= self._max_attempts or time.monotonic() >= self._deadline:
            raise _Spent
        self.attempts += 1
        progress.advance(f"attempt {self.attempts}, {len(self.best)} of {len(self._items)} left")
        if self._fails(kept := [self._items[index] for index in candidate]):
            self.best = candidate
            names = some(list(map(self._name, kept)), _NAMES_SHOWN)
            progress.learned("search", f"The fault shows with only these: {names}.")
            return True
        self._passing.add(candidate)
        return False

    def trim_end(self) -> None:
        passing = 0
        while len(self.best) - passing > 1:
            length = (passing + len(self.best)) // 2
            if not self.accept(self.best[:length]):
                passing = length

    def trim_start(self) -> None:
        # The cause usually ends where `trim_end` stopped, and short lists are cheap to try.
        passing, length = 0, 1
        while len(self.best) - passing > 1:
            if not self.accept(self.best[-length:]):
                passing = length
            length = min(2 * passing, (passing + len(self.best)) // 2)

    def drop_runs(self, length: int) -> bool:
        """Try without each run of `length` neighbours, and say whether any could go."""
        before, start = len(self.best), 0
        while start < len(self.best):
            if not self.accept(self.best[:start] + self.best[start + length :]):
                start += length
        return len(self.best) < before


def minimize(
    items: Sequence[T],
    fails: Callable[[list[T]], bool],
    budget: Budget | None = None,
    name: Callable[[T], str] = str,
) -> Minimum[T]:
    """Shrink `items`, which are taken to fail as a whole, while `fails` holds.

    Bisects from the end and from the start, then drops ever shorter runs from the middle. `fails`
    never sees an empty list or the same list twice, and it need not be monotonic. `name` is for
    telling the progress.
    """
    search = _Shrinking(items, fails, budget or Budget(), name)
    complete = True
    try:
        search.trim_end()
        search.trim_start()
        length = len(search.best) // 2
        while length > 1:
            search.drop_runs(length)
            length = min(length, len(search.best)) // 2
        while search.drop_runs(1):
            pass
    except _Spent:
        complete = False
    return Minimum([items[index] for index in search.best], search.attempts, complete)
