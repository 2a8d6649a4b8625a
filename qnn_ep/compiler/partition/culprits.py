"""Finds the units that make a graph fail, and the cheapest form in which they do not.

It serves both for a graph that does not compile, and for one that the self-check finds wrong.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from qnn_ep._util.search import Budget, minimize
from qnn_ep.backend.marshal import signature
from qnn_ep.compiler.partition.lowering import Lowered
from qnn_ep.compiler.partition.remedies import Change, Remedy


class Fault(NamedTuple):
    culprits: list[Lowered]  # The fewest that fail. If time ran out, all that were not cleared.
    problems: dict[Lowered, str]  # For them, and for their repeats that fail too.
    change: Change | None  # What mends all of those, at worst the CPU. None if time ran out.


def find_fault(
    units: Sequence[Lowered],
    problem: str,
    attempt: Callable[[Sequence[Lowered], Change | None], str | None],
    changes_to_try: Callable[[Sequence[Lowered]], Iterable[Change]],
    deadline: float,
    suspects: Sequence[Lowered] = (),
) -> Fault:
    """Together the `units` have the `problem`. If there are `suspects`, it is among those.

    `attempt` tries some units alone, with a change or as they are, and returns their problem.
    No attempt starts after the `deadline`, which is on `time.monotonic`'s clock.
    """

    def fails(kept: Sequence[Lowered]) -> bool:
        nonlocal problem
        found = attempt(kept, None)
        problem = found or problem
        return found is not None

    least = minimize(suspects or units, fails, Budget(seconds=deadline - time.monotonic()))
    culprits, problems = least.items, dict.fromkeys(least.items, problem)
    if not least.complete:
        return Fault(culprits, problems, None)
    for change in changes_to_try(culprits):
        if time.monotonic() >= deadline:
            return Fault(culprits, problems, None)
        if attempt(culprits, change) is None:
            break
    else:
        change = change_of(Remedy.CPU, culprits)
    for others in _repeats(units, culprits):
        if time.monotonic() < deadline and fails(others):
            problems |= dict.fromkeys(others, problem)
    if change.remedy is not Remedy.UNOPTIMIZED:  # That one names rules, so it covers the repeats.
        change = change_of(change.remedy, problems)
    return Fault(culprits, problems, change)


def change_of(remedy: Remedy, units: Iterable[Lowered]) -> Change:
    return Change.of(remedy, [item.unit.members for item in units])


def _repeats(group: Sequence[Lowered], units: Sequence[Lowered]) -> list[list[Lowered]]:
    """The other places with the same ops at the same distances, as in a model's other layers."""
    kinds = [_kind(item) for item in group]
    places = [group.index(item) for item in units]
    return [
        [group[place + shift] for place in places]
        for shift in range(-places[0], len(group) - places[-1])
        if shift and all(kinds[place + shift] == kinds[place] for place in places)
    ]


def _kind(item: Lowered) -> tuple[Any, ...]:
    return tuple(map(signature, item.graph.nodes))
