"""Writes the few ops that show a fault of the backend as a dump, for a bug report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qnn_ep.backend.calls import NO_CHECKS
from qnn_ep.backend.status import BackendDied, CallError
from qnn_ep.compiler.partition.lowering import Lowered
from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.ir.source.cpu import CpuGraph
from qnn_ep.provider.check.fault_folder import new_dump
from qnn_ep.provider.check.trials import Trials
from qnn_ep.saver.writer import append_expected

# A smaller error, as a share of the largest element, is half precision's own.
_ROUNDING = 2e-3


def dump_wrong_result(trials: Trials, repair: Repair, culprits: Sequence[Lowered]) -> None:
    """The first graph of the culprits that is wrong on exact inputs, with its right outputs."""
    graph, values = trials.reference.graph, trials.reference.values
    kept = {node for item in culprits for node in item.unit.members}
    folded = (x for x in trials.replanning.lower(repair).lowered if not x.graph.nodes)
    kept.update(node for item in folded for node in item.unit.members)
    plan = trials.replanning.experiment(repair, set(graph.nodes) - kept)
    for variant in (piece.variants[0] for piece in plan.partitions):
        if not variant.executable or not variant.graph:
            continue
        names = [n for n in (*variant.reads, *variant.outputs) if n in graph.producers]
        exact = CpuGraph(replace(graph, outputs=tuple(names))).run(values)
        inputs = {n: exact[n] if n in exact else values[n].tensor for n in variant.reads}
        tolerances = dict.fromkeys(variant.executable.outputs, 0.0)
        try:
            results = trials.run_variant(variant, inputs)
            for name in tolerances:
                want = np.nan_to_num(exact[name].astype(np.float64))
                error = np.abs(np.nan_to_num(results[name].astype(np.float64)) - want).max()
                is_off = error > _ROUNDING * np.abs(want).max() or exact[name].dtype.kind != "f"
                tolerances[name] = error / 2 if is_off and error else np.inf
            if min(tolerances.values()) == np.inf:
                continue
        except (BackendDied, CallError):
            tolerances = {}  # Its replay fails before there is anything to compare.
        label = culprits[-1].unit.root.label
        with new_dump(trials.replanning.planning.connection, label) as (backend, dump):
            twin = replace(variant, executable=backend.compile(variant.graph, "fault"))
            twin.run(inputs, NO_CHECKS, backend.run_untried)
            for name, atol in tolerances.items():
                if atol < np.inf:
                    append_expected(dump.open(), name, exact[name], 0, atol)
        return
