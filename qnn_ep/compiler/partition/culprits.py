"""Finds the nodes that keep a partition from finalizing."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from qnn_ep._util.search import Budget, minimize
from qnn_ep.backend.executable import BuildError
from qnn_ep.backend.marshal import signature
from qnn_ep.compiler.partition.lowering import Lowered


def find_culprits(
    group: Sequence[Lowered],
    error: BuildError,
    attempt: Callable[[Sequence[Lowered]], BuildError | None],
    deadline: float,
) -> tuple[dict[Lowered, str], bool]:
    """The units at fault, each with the reason, and whether the search was complete.

    `attempt` compiles some of the units. At the `deadline`, on `time.monotonic`'s clock, every
    unit that has not been cleared is blamed.
    """
    last = error

    def fails(units: Sequence[Lowered]) -> bool:
        nonlocal last
        failure = attempt(units)
        last = failure or last
        return failure is not None

    named = [item for item in group if item.unit.root.label in error.origin[:1]]
    found = minimize(named or group, fails, Budget(seconds=deadline - time.monotonic()))
    if not found.complete:
        reason = f"it is among the nodes that finalize_search_seconds left unsearched: {last}"
        return dict.fromkeys(found.items, reason), False
    culprits = dict.fromkeys(found.items, str(last))
    for twins in repeats(group, found.items):
        if time.monotonic() < deadline and fails(twins):
            culprits |= dict.fromkeys(twins, str(last))
    return culprits, True


def repeats(group: Sequence[Lowered], units: Sequence[Lowered]) -> list[list[Lowered]]:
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
