"""Run a Python program unchanged, with its ONNX Runtime sessions on the NPU."""

from __future__ import annotations

import argparse
import atexit
import importlib.util
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path

from qnn_ep.cli import COMMANDS
from qnn_ep.cli.arguments import add_option_argument
from qnn_ep.errors import InputError
from qnn_ep.tools.accelerate import VARIABLE, accelerate


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m qnn_ep",
        description=__doc__,
        epilog=f"The variable {VARIABLE} may hold options too, as KEY=VALUE with spaces between.",
    )
    add_option_argument(parser)
    parser.add_argument("-q", "--quiet", action="store_true", help="print no table at exit")
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module")
    parser.add_argument("program", metavar="PROGRAM ...", nargs=argparse.PARSER)
    args = parser.parse_args()
    program = args.program[0]
    if not args.is_module:
        if not Path(program).exists():
            hint = f"; did you mean `qnn-ep {program}`?" if program in COMMANDS else ""
            parser.error(f"there is no file '{program}'{hint}")
        sys.path[: not sys.flags.safe_path] = [str(Path(program).resolve().parent)]
    elif not importlib.util.find_spec(program.partition(".")[0]):
        parser.error(f"there is no module '{program}'")
    # It lasts until exit, since the program's threads may outlive its last line.
    atexit.register((until_exit := ExitStack()).close)
    try:
        until_exit.enter_context(accelerate(summary=not args.quiet, **dict(args.option)))
    except InputError as error:
        parser.error(str(error))
    sys.argv[:] = args.program
    if args.is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main()
