"""Estimate each partition's cycles and memory traffic, and time each node."""

from __future__ import annotations

import argparse

from qnn_ep.cli import diagnosis
from qnn_ep.cli.arguments import add_model_arguments, user_path
from qnn_ep.cli.output import Output


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--trace", type=user_path, metavar="TRACE.json", help="write the run as a Chrome trace"
    )
    diagnosis.add_all_argument(parser, "partition and node")


def run(args: argparse.Namespace, out: Output) -> int:
    from qnn_ep.tools.diagnose.profile import profile_subject

    profile = profile_subject(diagnosis.subject_of(args), args.trace)
    return diagnosis.show(profile, out, everything=args.all)
