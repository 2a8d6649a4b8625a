"""Run a command, and record the QNN calls that it makes.

Sessions of this provider are recorded as they are. Any other client must load the recorder as its
backend library: the path is in the variable QNN_EP_RECORDER, and replaces {recorder} in COMMAND.
"""

from __future__ import annotations

import argparse
import sys

from qnn_ep._util.text import count
from qnn_ep.cli.arguments import user_path
from qnn_ep.cli.output import Output


def _positive(text: str) -> int:
    if not 0 < int(text) < 2**64:
        raise ValueError(text)
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DIR [options] -- COMMAND..."
    add = parser.add_argument
    add("dump", metavar="DIR", type=user_path, help="the folder for the dump")
    add("--backend", default="htp", metavar="htp|cpu|PATH", help="what the recorder forwards to")
    add("--max-runs", type=_positive, metavar="N", help="end the recording after N runs of a graph")
    add(
        "--max-bytes", type=_positive, metavar="N", help="end it before runs take more than N bytes"
    )
    add("command", metavar="COMMAND", nargs="+", help="the program and its arguments")


def run(args: argparse.Namespace, out: Output) -> int:
    from qnn_ep.saver.command import record_command

    ending, traces = record_command(
        args.command,
        args.dump,
        backend=args.backend,
        max_runs=args.max_runs,
        max_bytes=args.max_bytes,
        stdout=sys.stderr if args.json else out.stream,
    )
    if ending:
        out.line(f"The command ended with {ending}.")
    for trace in traces:
        out.line(f"Recorded {count(len(trace.calls), 'call')} to {trace.folder}")
        for note in trace.notes():
            out.line(f"note: {note}")
    if not traces:
        out.line(
            "Nothing was recorded: the command did not load the library that QNN_EP_RECORDER names."
        )
    ok = not ending and bool(traces) and not any(trace.write_failed for trace in traces)
    dumps = [
        {"folder": trace.folder, "calls": len(trace.calls), "notes": trace.notes()}
        for trace in traces
    ]
    out.result({"ok": ok, "command_failure": ending, "dumps": dumps})
    return 0 if ok else 1
