"""Where a fused node's own nodes run, once shapes have been refused or graphs repaired."""

from __future__ import annotations

from dataclasses import replace

from qnn_ep.compiler.partition.plan import Partition, Refusal, RefusedAt
from qnn_ep.provider.check.checked import Status
from qnn_ep.provider.check.watches import is_watch, without_watches
from qnn_ep.provider.run.node import FusedNode

_FOLLOWS = "its partition cannot be compiled for these shapes"


def where_it_runs(fused: FusedNode) -> tuple[list[Partition], list[Refusal]]:
    """Its graphs and its CPU nodes, for the shapes that leave most to the CPU."""
    partition = fused.partition
    if refusals := next(iter(list(fused.fallbacks.values())), None):
        found = {refusal.node: refusal for refusal in refusals}
        root = next((node for node, refusal in found.items() if refusal.cause is None), None)
        return [], [
            found.get(n) or Refusal(n, RefusedAt.FOLLOWS, _FOLLOWS, root) for n in partition.nodes
        ]
    forms = (runner.checked.pieces for runner in fused.runners)
    worst = max(forms, key=lambda x: (len(x.refusals), len(x.partitions)), default=None)
    if worst is None or worst.sole_variant:
        return [partition], []
    parts = (p for p in map(without_watches, worst.partitions) if p.units)
    pieces = [replace(p, is_dynamic=partition.is_dynamic, variants=()) for p in parts]
    return pieces, [refusal for refusal in worst.refusals if not is_watch(refusal.node)]


def least_status(fused: FusedNode) -> str:
    statuses = {runner.checked.status for runner in fused.runners}
    return next((status for status in Status if status in statuses), Status.UNTRIED).value
