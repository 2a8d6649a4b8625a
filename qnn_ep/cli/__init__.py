"""The `qnn-ep` command. Each subcommand is a module with `configure` and `run`."""

from __future__ import annotations

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from contextvars import copy_context
from typing import Any, NoReturn

from qnn_ep import __version__
from qnn_ep._util.progress import SHOW_STEP
from qnn_ep._util.text import printable
from qnn_ep.cli.output import Output, private_stdout
from qnn_ep.errors import InputError
from qnn_ep.tools.results import one_line

COMMANDS = (
    "doctor", "demo", "backends", "run", "quantize", "compile", "explain", "compare", "profile",
    "report", "record", "replay", "render", "show", "reduce",
)  # fmt: skip
FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def build_parser(names: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = _Parser(prog="qnn-ep", description="Run, inspect and record ONNX models on QNN.")
    parser.add_argument("--version", action="version", version=f"qnn-ep {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        text = module.__doc__ or ""
        command = subparsers.add_parser(name, help=text.splitlines()[0], description=text)
        command.add_argument("--json", action="store_true", help="print one JSON object instead")
        command.set_defaults(handler=module.run)
        module.configure(command)
    return parser


def _say(kind: str, message: object) -> str:
    text = printable(one_line(message))
    print(f"qnn-ep: {kind}: {text}", file=sys.stderr)
    return text


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    _say("warning", message)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = build_parser(argv[:1] if argv and argv[0] in COMMANDS else COMMANDS).parse_args(argv)
    try:
        with private_stdout() as stream, warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return copy_context().run(_run, args, Output(stream, args.json))
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        return 0


def _expected_errors() -> tuple[type[Exception], ...]:
    from qnn_ep.ir.source.cpu import KNOWN_ERRORS  # Commands for dumps need no ONNX Runtime.

    return OSError, *KNOWN_ERRORS


def _run(args: argparse.Namespace, out: Output) -> int:
    SHOW_STEP.set(out.progress)
    try:
        return int(args.handler(args, out))
    except KeyboardInterrupt:
        for finding in out.steps.findings.values():
            _say("so far", finding)
        raise
    except BrokenPipeError:
        raise
    except _expected_errors() as error:  # Any other is a bug, which deserves its traceback.
        out.result({"ok": False, "error": _say("error", error)})
        return BAD_INPUT if isinstance(error, InputError | OSError) else FAILED
