"""Say what runs on the NPU, and why each other node does not."""

from __future__ import annotations

import argparse

from qnn_ep.cli import diagnosis
from qnn_ep.cli.arguments import add_model_arguments
from qnn_ep.cli.output import Output


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    diagnosis.add_all_argument(parser, "cause, partition and node on the CPU")


def run(args: argparse.Namespace, out: Output) -> int:
    from qnn_ep.tools.diagnose.explain import explain_subject

    explanation, _ = explain_subject(diagnosis.subject_of(args))
    return diagnosis.show(explanation, out, everything=args.all)
