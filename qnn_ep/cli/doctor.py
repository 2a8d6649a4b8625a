"""Check the libraries, the driver and the chip, run a few small graphs, and say what to mend."""

from __future__ import annotations

import argparse

from qnn_ep.cli import diagnosis
from qnn_ep.cli.arguments import add_option_argument
from qnn_ep.cli.output import Output


def configure(parser: argparse.ArgumentParser) -> None:
    add_option_argument(parser)


def run(args: argparse.Namespace, out: Output) -> int:
    from qnn_ep.tools.doctor import diagnose

    with out.progress("Checking"):
        result = diagnose(dict(args.option))
    return diagnosis.show(result, out, ok=result.ok)
