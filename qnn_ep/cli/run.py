"""Run a model, and print its placement, time and error against the CPU provider."""

from __future__ import annotations

import argparse
import time
from contextlib import nullcontext
from dataclasses import asdict
from typing import NamedTuple

import qnn_ep
from qnn_ep._util.files import refuse_overwriting
from qnn_ep._util.text import count
from qnn_ep.cli.arguments import add_min_sqnr_argument, add_model_arguments, user_path
from qnn_ep.cli.output import Output
from qnn_ep.compiler.partition.plan import Refusal
from qnn_ep.options import parse_options
from qnn_ep.tools.measure.accuracy import deviations
from qnn_ep.tools.measure.runners import Cpu, Npu
from qnn_ep.tools.model.array_files import save_arrays
from qnn_ep.tools.model.files import files_read, files_written_by
from qnn_ep.tools.model.inputs import (
    draw_inputs,
    fit_inputs,
    given_arrays,
    input_specs,
    planned_for,
)
from qnn_ep.tools.results import USELESS, USELESS_DB

_REFUSALS_SHOWN = 5


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--out", type=user_path, metavar="Y.npz", help="save the outputs")
    parser.add_argument("--record", type=user_path, metavar="DIR", help="record the QNN calls")
    add_min_sqnr_argument(parser)


def run(args: argparse.Namespace, out: Output) -> int:
    given = given_arrays(args.inputs)
    options, dims = parse_options(dict(args.option)), dict(args.dim)
    written = args.out, *files_written_by(options)
    refuse_overwriting(written, lambda: files_read(args.model, args.inputs))
    options = planned_for(args.model, given, dims, options)
    with qnn_ep.record(args.record) if args.record else nullcontext() as dump:
        with out.progress(f"Compiling {args.model.name}"):
            start = time.perf_counter()
            npu = Npu(args.model, options)
            open_seconds = time.perf_counter() - start
        specs = input_specs(npu.session)
        feed = draw_inputs(specs, dims) if given is None else fit_inputs(specs, given)
        print_placement(planned := placement_of(npu), out)
        with out.progress("Running"):
            start = time.perf_counter()
            outputs = npu.infer(feed)
            run_seconds = time.perf_counter() - start
        if (placement := placement_of(npu)) != planned:
            print_placement(placement, out, "After the run")
        obstacle = _why_no_comparison(npu)
        emulated = npu.provider.connection.backend.target.is_emulated
        del npu  # A dump ends with the calls that free the session.
    if args.out:
        save_arrays(args.out, outputs)
    errors = []
    if not obstacle:
        with out.progress("Running on the CPU provider"):
            errors = deviations(Cpu(args.model).infer(feed), outputs)
    failed = [error.name for error in errors if error.sqnr_db < args.min_sqnr]

    note = " (on the emulator, which says nothing of a device)" if emulated else ""
    out.line(f"Time: {open_seconds:.2f} s to open, {run_seconds * 1e3:.1f} ms to run{note}")
    if obstacle:
        out.line(f"Not compared with the CPU provider: {obstacle}")
    else:
        rows = [(e.name, f"{e.max_abs_error:.3g}", f"{e.sqnr_db:.1f}") for e in errors]
        out.table(("Output", "Max error", "SQNR dB"), rows)
    if any(error.sqnr_db < USELESS_DB for error in errors):
        out.line(USELESS)
    if dump:
        out.line(f"Recorded to {dump}; `qnn-ep replay` replays it")
    if failed:
        out.line(f"FAILED: below {args.min_sqnr:g} dB: {', '.join(failed)}")
    out.result(
        {
            "ok": not failed,
            **placement.as_dict(),
            "emulated": emulated,
            "dump": dump,
            "open_seconds": open_seconds,
            "run_seconds": run_seconds,
            "outputs": [asdict(error) for error in errors],
        }
    )
    return int(bool(failed))


def _why_no_comparison(npu: Npu) -> str:
    provider = npu.provider
    if not provider.connection.computes:
        return "the Saver computes nothing"
    if any(n.op == "EPContext" for fused in provider.nodes for n in fused.partition.nodes):
        return "it cannot run a compiled model"
    return ""


class PlacementSummary(NamedTuple):
    backend: str
    partitions: int
    repairs: tuple[str, ...]
    backend_nodes: int
    refusals: list[Refusal]

    def as_dict(self) -> dict[str, object]:
        fields = self._asdict()
        on_cpu = fields.pop("refusals")
        rows = [{"name": r.node.label, "op": r.node.op, "reason": r.reason} for r in on_cpu]
        return fields | {"cpu_nodes": rows}


def placement_of(npu: Npu) -> PlacementSummary:
    state, kind = npu.provider.state(), npu.provider.connection.backend.library.kind
    nodes = sum(len(partition.nodes) for partition in state.partitions)
    return PlacementSummary(
        kind, len(state.partitions), state.repairs, nodes, npu.provider.refusals()
    )


def print_placement(placement: PlacementSummary, out: Output, title: str = "Placement") -> None:
    out.line(
        f"{title}: {count(placement.backend_nodes, 'node')} on {placement.backend.upper()} in "
        f"{count(placement.partitions, 'partition')}, {len(placement.refusals)} on the CPU provider"
    )
    if placement.repairs:
        out.line(f"  {count(len(placement.repairs), 'repair')} by the self-check; see the warnings")
    causes = [refusal for refusal in placement.refusals if refusal.cause is None]
    for refusal in causes[:_REFUSALS_SHOWN]:
        out.line(f"  {refusal}")
    if len(causes) > _REFUSALS_SHOWN:
        out.line("  `qnn-ep explain` has the rest")
