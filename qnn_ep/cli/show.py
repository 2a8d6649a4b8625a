"""Print a dump's graphs and calls."""

from __future__ import annotations

import argparse
from collections import Counter
from typing import TYPE_CHECKING, Any

from qnn_ep._util.text import count
from qnn_ep.cli.arguments import user_path
from qnn_ep.cli.output import Output

if TYPE_CHECKING:
    from qnn_ep.saver.trace import Call, Trace


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dump", metavar="DIR", type=user_path, help="the folder of the dump")
    parser.add_argument(
        "--all", action="store_true", help="also list validations and the creation of inner tensors"
    )


def _is_routine(call: Call) -> bool:
    from qnn_ep.saver.trace import TensorType

    if call.function == "backendValidateOpConfig":
        return call.status is not None
    is_inner = call.tensor and call.tensor.type not in (TensorType.INPUT, TensorType.OUTPUT)
    return bool(is_inner) and call.status == 0


def _graphs(trace: Trace) -> list[dict[str, Any]]:
    from qnn_ep.saver.trace import CREATORS

    graphs: dict[int, dict[str, Any]] = {}
    for call in trace.calls:
        if call.function in CREATORS["graph"]:
            graphs[call.number] = {
                "call": call.number,
                "name": call.name,
                "from_binary": call.function == "graphRetrieve",
                "ops": Counter(),
                "runs": 0,
            }
        elif call.graph and call.op:
            graphs[call.graph]["ops"][call.op.type] += 1
        elif call.graph and call.function == "graphExecute":
            graphs[call.graph]["runs"] += 1
    return list(graphs.values())


def run(args: argparse.Namespace, out: Output) -> int:
    from qnn_ep.saver.listing import arguments_text, status_text
    from qnn_ep.saver.reader import read_trace
    from qnn_ep.saver.trace import VERSION

    trace = read_trace(args.dump, check_data=True)
    graphs = _graphs(trace)
    for library in trace.libraries:
        mode = "recorded live" if library.computes else "nothing was computed"
        out.line(f"Backend: {library.kind} {library.build}, {mode}")
    for options in trace.sessions:
        out.line(f"Session: {' '.join(map('='.join, options.items())) or 'default options'}")
    for graph in graphs:
        ops = ", ".join(f"{number} {kind}" for kind, number in graph["ops"].most_common())
        content = "from a context binary" if graph["from_binary"] else ops or "no ops"
        out.line(
            f"Graph {graph['call']} '{graph['name']}': {content}; {count(graph['runs'], 'run')}"
        )
    out.line()
    calls, hidden = [], 0
    for call in trace.calls:
        arguments = arguments_text(trace, call)
        calls.append(
            {
                "call": call.number,
                "function": call.function,
                "status": call.status,
                "arguments": arguments,
            }
        )
        if args.all or not _is_routine(call):
            ending = "" if call.status == 0 else f"  => {status_text(call)}"
            out.line(f"{call.number:6}  {call.function}  {arguments}{ending}".rstrip())
        else:
            hidden += 1
    if hidden:
        out.line(f"--all adds {count(hidden, 'call')}: validations and inner tensors.")
    for note in trace.notes():
        out.line(f"note: {note}")
    backends = [
        {"kind": library.kind, "build": library.build, "computes": library.computes}
        for library in trace.libraries
    ]
    out.result(
        {
            "version": VERSION,
            "backends": backends,
            "sessions": trace.sessions,
            "graphs": graphs,
            "calls": calls,
            "notes": trace.notes(),
        }
    )
    return 0
