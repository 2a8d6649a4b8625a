"""Shrink a failing dump to the fewest ops that still fail in the same way.

The failure may be a call that returns an error, a crash, a hang (with --timeout), or a result
that differs from the QNN CPU backend's.
"""

from __future__ import annotations

import argparse

from qnn_ep._util.text import count
from qnn_ep.cli.arguments import user_path
from qnn_ep.cli.output import Output
from qnn_ep.cli.replay import add_comparison_arguments, not_negative


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dump", metavar="DIR", type=user_path, help="the folder of the dump")
    add("--out", metavar="SMALL", type=user_path, required=True, help="the folder for the result")
    add("--scrub", action="store_true", help="replace names and values, where the failure survives")
    add_comparison_arguments(parser)
    add(
        "--budget",
        type=not_negative,
        default=1800,
        metavar="SECONDS",
        help="settle for the smallest graph found by then (default: %(default)s)",
    )


def run(args: argparse.Namespace, out: Output) -> int:
    from qnn_ep._util.search import Budget
    from qnn_ep.saver.listing import op_text
    from qnn_ep.saver.reduce import origin, reduce

    found = reduce(
        args.dump,
        args.out,
        backend=args.backend,
        rtol=args.rtol,
        atol=args.atol,
        scrub=args.scrub,
        timeout=args.timeout,
        budget=Budget(seconds=args.budget),
        progress=out.progress,
    )
    notes = found.notes + ([] if found.complete else ["the budget ran out: fewer ops may fail too"])
    written = [call.op for call in found.trace.calls if call.op]
    ops = [
        {
            "type": op.type,
            "name": op.name,
            "onnx_node": origin(op),
            "text": op_text(found.trace, shown),
        }
        for op, shown in zip(found.ops, written, strict=True)
    ]
    before, attempts = count(found.ops_before, "op"), count(found.attempts, "attempt")
    out.line(found.failure.message)
    out.line(f"Reduced from {before} to {len(ops)}, in {attempts}:")
    out.table(["ONNX node", "QNN op"], [(op["onnx_node"], op["text"]) for op in ops])
    for note in notes:
        out.line(f"note: {note}")
    out.line(f"The result is in {found.trace.folder}")
    out.result(
        {
            "ok": True,
            "folder": found.trace.folder,
            "failure": found.failure.as_dict(),
            "ops_before": found.ops_before,
            "ops_after": len(ops),
            "ops": ops,
            "attempts": found.attempts,
            "complete": found.complete,
            "notes": notes,
        }
    )
    return 0
