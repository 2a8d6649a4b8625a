"""Compare each layer with the CPU provider, and name those that cause the loss."""

from __future__ import annotations

import argparse

from qnn_ep.cli import diagnosis
from qnn_ep.cli.arguments import add_min_sqnr_argument, add_model_arguments, user_path
from qnn_ep.cli.output import Output


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    diagnosis.add_reference_argument(parser)
    parser.add_argument(
        "--out", type=user_path, metavar="DIR", help="write culprit.onnx and culprit.npz here"
    )
    add_min_sqnr_argument(parser)
    diagnosis.add_all_argument(parser, "layer")


def run(args: argparse.Namespace, out: Output) -> int:
    from qnn_ep.tools.diagnose.compare import compare_subject

    comparison = compare_subject(diagnosis.subject_of(args), args.reference, args.out)
    ok = comparison.sqnr_db >= args.min_sqnr
    status = diagnosis.show(comparison, out, everything=args.all, ok=ok)
    if not ok:
        out.line(f"FAILED: below {args.min_sqnr:g} dB")
    return status
