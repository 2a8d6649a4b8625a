"""What the commands `explain`, `compare`, `profile` and `report` share."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from qnn_ep.cli.arguments import user_path
from qnn_ep.cli.output import Output
from qnn_ep.tools.results import Result, as_text

if TYPE_CHECKING:
    from qnn_ep.tools.measure.subject import Subject


def add_all_argument(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--all", action="store_true", help=f"list every {what}")


def add_reference_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reference",
        type=user_path,
        metavar="FLOAT_MODEL",
        help="the model before quantization, to tell its loss from the backend's",
    )


def subject_of(args: argparse.Namespace) -> Subject:
    from qnn_ep.tools.measure.subject import Subject

    return Subject(args.model, args.inputs, dict(args.dim), dict(args.option))


def show(result: Result, out: Output, *, everything: bool = False, ok: bool = True) -> int:
    """Returns the exit status."""
    for line in as_text(result, everything=everything).split("\n"):
        out.line(line)
    out.result({"ok": ok, **result.as_dict()})
    return 0 if ok else 1
