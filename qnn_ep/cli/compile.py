"""Compile a model for a chip, into one that any QNN provider runs without Python."""

from __future__ import annotations

import argparse
import os
from dataclasses import asdict
from pathlib import Path

from qnn_ep._util.text import count
from qnn_ep.cli.arguments import add_model_arguments, user_path
from qnn_ep.cli.output import Output
from qnn_ep.ir.chips import chip
from qnn_ep.options import parse_options
from qnn_ep.tools.deploy.compile import compile_model
from qnn_ep.tools.deploy.records import Compiled
from qnn_ep.tools.deploy.tuning import Tuning
from qnn_ep.tools.results import decibels


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, takes_several=True)
    parser.add_argument(
        "--soc",
        action="append",
        default=[],
        help="the chip, such as SM8650; give several for one file each, named OUT_SOC.onnx",
    )
    parser.add_argument("--out", help="the file to write, or its folder (default: MODEL_ctx.onnx)")
    parser.add_argument(
        "--shapes",
        metavar="SETS",
        help="several sets of sizes, as in 'tokens=1..32;tokens=33..128', for a file each",
    )
    parser.add_argument(
        "--bound",
        type=int,
        metavar="SIZE",
        help="the most for a size that depends on data, such as the frames of synthesized speech",
    )
    parser.add_argument(
        "--no-share",
        action="store_true",
        help="give each of several graphs its own copy of the weights, as the emulator needs",
    )
    parser.add_argument(
        "--max-binary-mb",
        type=int,
        metavar="MB",
        help="cut a chat model into binaries of at most this size (default: 1000)",
    )
    parser.add_argument("--embed", action="store_true", help="put the binary inside the model")
    parser.add_argument("--no-cpu", action="store_true", help="fail if a node stays on the CPU")
    parser.add_argument(
        "--no-verify", action="store_true", help="do not compare it with the CPU provider first"
    )
    parser.add_argument(
        "--tune",
        action="store_true",
        help="try other forms of the graph; keep the one with the fewest estimated cycles that "
        "is as accurate on the inputs",
    )


def run(args: argparse.Namespace, out: Output) -> int:
    options = parse_options(dict(args.option) | ({"verify": "off"} if args.no_verify else {}))
    first = compile_model(
        args.model,
        _destination(args.model, args.out),
        dims=dict(args.dim),
        embed=args.embed,
        allow_cpu=not args.no_cpu,
        inputs=args.inputs,
        bound=args.bound,
        socs=",".join(args.soc),
        shapes=args.shapes or None,
        share_weights=not args.no_share,
        tune=args.tune,
        max_binary_mb=args.max_binary_mb,
        **options.as_text(),
    )
    entries = []
    for result in (first, *first.others):
        if result.tuning:
            _print_tuning(result.tuning, out)
        _print(result, out)
        left_out = {"others", "token_step", *["tuning"] * (not result.tuning)}
        entries.append({key: x for key, x in asdict(result).items() if key not in left_out})
    for manifest in dict.fromkeys(filter(None, (x.manifest for x in (first, *first.others)))):
        out.line(f"{manifest}: the manifest, from which an app picks a file")
    if step := first.token_step:
        row = (*(f"{n:,}" for n in (step.cycles, step.floor, step.uncosted)), "one token")
        out.table(("cycles", "floor", "uncosted ops", ""), [row])
        out.line(f"That is the compiler's estimate for {chip(step.estimated_for).name}.")
    out.result({"ok": True, "compiled": entries} | ({"token_step": asdict(step)} if step else {}))
    return 0


def _destination(model: Path, out: str | None) -> Path:
    if model.is_dir():
        return user_path(out) if out else model.absolute().with_name(f"{model.absolute().name}_ctx")
    default = model.with_name(f"{model.stem}_ctx.onnx")
    if not out:
        return default
    is_folder = out.rstrip().endswith(("/", os.sep)) or user_path(out).is_dir()
    return user_path(out) / default.name if is_folder else user_path(out)


def _print_tuning(tuning: Tuning, out: Output) -> None:
    before, after = tuning.cycles_before, tuning.cycles_after
    rows = [("none", f"{before:,}", f"{tuning.sqnr_db_before:.1f}", "")]
    for each in tuning.alternatives:
        cycles = "" if each.cycles is None else f"{each.cycles:,}"
        sqnr = "" if each.sqnr_db is None else f"{each.sqnr_db:.1f}"
        rows.append((each.change, cycles, sqnr, each.verdict))
    out.table(("change", "cycles", "SQNR dB", ""), rows)
    flags = " ".join(f"--option {key}={value}" for key, value in tuning.options.items())
    gain = f"{1 - after / before:.1%} fewer with {flags}" if flags else "the default is the best"
    out.line(f"{after:,} cycles as estimated for {chip(tuning.estimated_for).name}: {gain}")


def _print(result: Compiled, out: Output) -> None:
    out.line(
        f"{result.files[0]}: {count(result.backend_nodes, 'node')} in "
        f"{count(result.partitions, 'partition')} for {chip(result.soc_model).name}, "
        f"{len(result.cpu_nodes)} on the CPU provider"
    )
    if result.sizes:
        out.line(f"  takes {', '.join(f'{name}={size}' for name, size in result.sizes.items())}")
    repairs = f", after {count(len(result.repairs), 'repair')}" if result.repairs else ""
    many = f" ({result.samples:,} samples)" if result.samples > 1 else ""
    checked = f"right on {result.checked_on}{many}{repairs}"
    out.line(f"  {checked if result.checked_on else 'not checked'}")
    if result.stock_sqnr_db is not None:
        out.line(
            f"  on Qualcomm's provider: {decibels(result.stock_sqnr_db, ' dB')} against the CPU"
        )
    if result.guarded:
        out.line(f"  a run fails if one of these overflows: {', '.join(result.guarded)}")
    for note in result.notes:
        out.line(f"  {note}")
    for file in result.files[1:]:
        out.line(f"  keep {file.name} beside it")
    sizes = (f"{file.name} {file.stat().st_size / 1e6:,.2f} MB" for file in result.files)
    out.line(f"  files: {', '.join(sizes)}")
