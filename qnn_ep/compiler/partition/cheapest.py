"""Chooses among the forms of a partition by the compiler's estimate, where the result is kept.

The optimizations and the choice of a mode go by rules of thumb, each of which loses on some graph.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from qnn_ep._util import progress
from qnn_ep.backend.backend import Backend
from qnn_ep.backend.executable import BuildError, timeout_for
from qnn_ep.backend.program import Estimated
from qnn_ep.compiler.floor import cycles_of, floors
from qnn_ep.compiler.optimize.effort import LONGEST_MODE, longer_finalize
from qnn_ep.compiler.optimize.low_bit import low_bit_weights
from qnn_ep.compiler.pipeline import OPTIMIZATIONS
from qnn_ep.ir.chips import chip, with_estimates
from qnn_ep.ir.graph import Graph
from qnn_ep.options import Options

# Optimizations are dropped one by one until the graphs tried add up to this much of `timeout_for`,
# or about half a minute. It is no clock, so that a model always compiles to the same file.
_EFFORT = 600
_WORTH_A_CHANGE = 0.99


def cheapest(
    prepare: Callable[[Options], Graph], backend: Backend, options: Options, *, is_thorough: bool
) -> tuple[Graph, Estimated | None]:
    """Tries both modes, and no optimizations; if `is_thorough`, also each one less.

    What `options` names is left as it is.
    """
    best, soc = prepare(options), with_estimates(chip(backend.target.soc)).number
    if not best.outputs or not (cost := backend.estimate(best, soc)):
        return best, None

    def wins(make: Callable[[], Graph], mode: int, change: str) -> bool:
        nonlocal best, cost
        progress.advance(f"estimating {change}")
        with suppress(BuildError):
            graph = replace(make(), optimization_mode=mode)
            found = backend.estimate(graph, soc)
            if found and cost and found[0] < _WORTH_A_CHANGE * cost[0] and found[1] <= cost[1]:
                best, cost = graph, found
                return True
        return False

    def without(*names: str) -> Callable[[], Graph]:
        return lambda: prepare(
            replace(options, rewrites=(*options.rewrites, *map("-".__add__, names)))
        )

    named = {name.lower().removeprefix("-") for name in options.rewrites}
    fired = {each.rule for each in best.trace} - named if "all" not in named else set[str]()
    # Small weights are also a matter of a binary's size.
    steps = (x for x in OPTIMIZATIONS if x.tuned and x not in (longer_finalize, low_bit_weights))
    doubtful = list(dict.fromkeys(step.name for step in steps if step.name in fired))[::-1]
    is_mode_free = named.isdisjoint(("all", longer_finalize.name))
    if is_mode_free and not options.htp_graph_finalization_optimization_mode:
        wins(lambda: best, LONGEST_MODE - best.optimization_mode, "the other optimization mode")
    dropped: list[str] = []
    for name in doubtful[: int(_EFFORT / timeout_for(best)) * is_thorough]:
        if wins(without(*dropped, name), best.optimization_mode, f"it without {name}"):
            dropped.append(name)
    if doubtful:
        wins(without(*doubtful), 0 if is_mode_free else best.optimization_mode, "the plain form")
    return best, Estimated(*cost, cycles_of(floors(best, soc)), soc)
