"""Tell whether two versions of qnn_ep hand the backend the same graphs.

Writes a digest of each QNN graph of ONNX's operator cases and of the given models, as the installed
qnn_ep builds it. Nothing is finalized or run. Exits 1 if the digests differ from `--against`.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime as ort
from operator_cases import all_cases

from qnn_ep import api
from qnn_ep.backend.backend import Backend
from qnn_ep.backend.calls import AddNode
from qnn_ep.backend.executable import graph_calls
from qnn_ep.errors import Error, InputError
from qnn_ep.ir.graph import Graph

Digests = dict[str, list[str]]  # For each case or model, one for each graph.


class _Unrun(Exception):
    """Ends a run once it has shown the graph that it needs."""


def digest(graph: Graph) -> str:
    """Of the ops, parameters, shapes, encodings and weights, in the order of their calls."""
    hashed = hashlib.sha256(f"mode {graph.optimization_mode}".encode())
    for call in graph_calls(graph):
        if isinstance(call, AddNode):
            hashed.update(repr(tuple(call)).encode())
        else:
            hashed.update(repr(tuple(call.spec)).encode())
            hashed.update(call.weights or b"")
    return f"{len(graph.nodes)} ops {hashed.hexdigest()[:16]}"


def graphs_of(model: bytes | Path, feed: Mapping[str, np.ndarray] | None = None) -> list[str]:
    """With `feed`, also the first graph that is only built in a run."""
    found: list[str] = []
    opened = None

    def note(backend: Backend, graph: Graph, name: str, started: object = None) -> None:
        found.append(digest(graph))
        if opened:
            raise _Unrun

    with patch.object(Backend, "compile", note):
        try:
            opened = api.session(model, verify="off", worker_process=False)
        except InputError:
            return ["ONNX Runtime cannot load it"]
        partitions = [each for plan in api.provider_of(opened).plans for each in plan.partitions]
        if feed and any(each.is_dynamic for each in partitions):
            with suppress(_Unrun, Error):
                api.run(opened, feed)
    return found


def all_digests(models: Sequence[Path], word: str) -> Iterator[tuple[str, list[str]]]:
    for case in all_cases():
        if word in case.name:
            yield case.name, graphs_of(case.model, case.feed)
    for path in models:
        if word in path.name:
            yield path.name, graphs_of(path)


def differences(before: Digests, after: Digests, word: str) -> Iterator[str]:
    for name in sorted(before.keys() | after.keys()):
        if word in name and before.get(name) != after.get(name):
            yield f"{name}: {before.get(name, 'absent')} became {after.get(name, 'absent')}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("digests", type=Path, help="the JSON file to write")
    add("models", type=Path, nargs="*", help="ONNX files with static shapes")
    add("--against", type=Path, metavar="JSON", help="the digests of another version")
    add("--reuse", action="store_true", help="read the digests instead of writing them")
    add("-k", default="", metavar="WORD", help="take the cases and models with this in their name")
    args = parser.parse_args()
    before = json.loads(args.against.read_text()) if args.against else None
    if not args.reuse:
        warnings.simplefilter("ignore")
        ort.set_default_logger_severity(4)
        args.digests.write_text(json.dumps(dict(all_digests(args.models, args.k)), indent=1))
    after = json.loads(args.digests.read_text())
    graphs = sum(" ops " in each for found in after.values() for each in found)
    print(f"{graphs} graphs of {len(after)} cases and models")
    if before is None:
        return 0
    changed = list(differences(before, after, args.k))
    print(*changed, f"{len(changed)} differ", sep="\n")
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
