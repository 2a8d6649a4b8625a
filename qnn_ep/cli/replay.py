"""Make a dump's QNN calls again, and compare their statuses and outputs."""

from __future__ import annotations

import argparse

from qnn_ep._util.files import refuse_overwriting
from qnn_ep.cli.arguments import user_path
from qnn_ep.cli.output import Output

_FINDINGS_SHOWN = 10


def not_negative(text: str) -> float:
    value = float(text)
    if not value >= 0:
        raise ValueError(text)
    return value


def add_comparison_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", metavar="htp|cpu|PATH", help="default: the kind that was recorded")
    add("--rtol", type=not_negative, help="relative tolerance (see docs/saver.md for defaults)")
    add("--atol", type=not_negative, help="absolute tolerance")
    add("--timeout", type=not_negative, metavar="SECONDS", help="take a longer replay for a hang")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dump", metavar="DIR", type=user_path, help="the folder of the dump")
    add(
        "--c",
        action="store_true",
        help="compile saver_output.c, ours or Qualcomm's, and run it as a program:"
        " use this only on a dump that you trust",
    )
    add_comparison_arguments(parser)
    add("--inputs", type=user_path, metavar="X.npz", help="feed these arrays, by input name")
    add("--out", type=user_path, metavar="Y.npz", help="save the outputs")
    add("--record", type=user_path, metavar="NEW_DIR", help="record the replay as a new dump")
    add("--soc-model", metavar="SOC", help="the SoC for a dump by Qualcomm's Saver, which has none")


def run(args: argparse.Namespace, out: Output) -> int:
    from qnn_ep.options import parse_options
    from qnn_ep.saver.replay import replay
    from qnn_ep.saver.trace import C_FILE, PARAMS_FILE, TRACE_FILE
    from qnn_ep.tools.model.array_files import load_arrays
    from qnn_ep.tools.model.files import files_read

    dump = [args.dump / name for name in (TRACE_FILE, PARAMS_FILE, C_FILE)]
    refuse_overwriting([args.out], lambda: [*dump, *files_read(args.inputs)])
    if args.c:
        out.line(f"Compiling the C file in {args.dump} and running it as a program.")
    with out.progress(f"Replaying {args.dump}"):
        outcome = replay(
            args.dump,
            backend=args.backend,
            compiled=args.c,
            rtol=args.rtol,
            atol=args.atol,
            inputs=args.inputs and load_arrays(args.inputs),
            out=args.out,
            record=args.record,
            soc_model=parse_options({"soc_model": args.soc_model}).soc_model,
            timeout=args.timeout,
        )
    for note in outcome.notes:
        out.line(f"note: {note}")
    for finding in outcome.findings[:_FINDINGS_SHOWN]:
        out.line(finding.message)
    if len(outcome.findings) > _FINDINGS_SHOWN:
        out.line(f"and {len(outcome.findings) - _FINDINGS_SHOWN} more; --json lists them all")
    out.line(f"{'passed' if outcome.ok else 'failed'}: {outcome.verdict}")
    out.result(outcome.as_dict())
    return 0 if outcome.ok else 1
