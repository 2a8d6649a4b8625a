"""List the QNN backends that were found, with their versions."""

from __future__ import annotations

import argparse

from qnn_ep._util.resources import library_name
from qnn_ep.backend.discovery import LIBRARIES, locate
from qnn_ep.backend.install import install_cpu_backend
from qnn_ep.backend.library import load_library
from qnn_ep.cli.output import Output
from qnn_ep.errors import BackendError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--install",
        type=str.lower,
        choices=["cpu"],
        help="first fetch this backend, with pip, into the user's cache",
    )


def run(args: argparse.Namespace, out: Output) -> int:
    if args.install:
        with out.progress("Fetching the CPU backend"):
            install_cpu_backend()
    found = {kind: _describe(kind) for kind in ("htp", "cpu", "saver")}
    columns = ("sdk", "api", "source")
    out.table(
        ("Backend", "SDK", "API", "From", "Library"),
        [
            (kind, *(row.get(key, "-") for key in columns), row.get("problem") or row["path"])
            for kind, row in found.items()
        ],
    )
    usable = any("problem" not in row for row in found.values())
    out.result({"ok": usable, "backends": found})
    return int(not usable)


def _describe(kind: str) -> dict[str, str]:
    place = locate(library_name(LIBRARIES[kind]))
    if not place:
        hint = "; run `qnn-ep backends --install cpu`" if kind == "cpu" else ""
        return {"problem": f"not found{hint}"}
    row = {"source": place[0], "path": str(place[1])}
    try:
        native = load_library(place[1]).native
    except BackendError as error:
        return {**row, "problem": str(error)}
    return {**row, "sdk": native.build_id, "api": ".".join(map(str, native.api_version))}
