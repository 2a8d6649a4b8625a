"""Write a dump's saver_output.c, header and Makefile, as after a crash that left none."""

from __future__ import annotations

import argparse

from qnn_ep.cli.arguments import user_path
from qnn_ep.cli.output import Output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dump", metavar="DIR", type=user_path, help="the folder of the dump")


def run(args: argparse.Namespace, out: Output) -> int:
    from qnn_ep.saver.reader import read_trace
    from qnn_ep.saver.render import render

    with out.progress(f"Rendering {args.dump}"):
        trace = read_trace(args.dump, check_data=True)
        files = render(trace)
    for note in trace.notes():
        out.line(f"note: {note}")
    out.line(f"Wrote {len(trace.calls)} calls to {files[-1]}")
    out.result(
        {"files": [str(path) for path in files], "calls": len(trace.calls), "notes": trace.notes()}
    )
    return 1 if trace.write_failed else 0
