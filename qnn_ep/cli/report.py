"""Write what explain, compare and profile find as one HTML file that opens offline."""

from __future__ import annotations

import argparse

from qnn_ep.cli import diagnosis
from qnn_ep.cli.arguments import add_model_arguments, user_path
from qnn_ep.cli.output import Output


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    diagnosis.add_reference_argument(parser)
    parser.add_argument(
        "--out",
        type=user_path,
        default="report.html",
        metavar="FILE",
        help="the file to write (default: report.html)",
    )


def run(args: argparse.Namespace, out: Output) -> int:
    from qnn_ep.tools.diagnose.report import report_subject

    report = report_subject(diagnosis.subject_of(args), args.out, args.reference)
    return diagnosis.show(report, out)
