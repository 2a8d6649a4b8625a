"""Run real applications, with their trained weights, on the CPU provider and then on ours.

Their pinned packages are fetched with pip. Each session is warmed up on zeros, and then gets real
data in order. Exits 1 if a result differs, or too few nodes are on the NPU. Needs espeak-ng.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
from apps.catalog import APPLICATIONS
from apps.sessions import Opener
from isolated import Died, run_isolated

from qnn_ep.backend.discovery import cache_folder

_SCORE_TOLERANCE = 0.1
_TIMEOUT_SECONDS = 1800
_FIGURES = "NPU", "Nodes", "Compilations", "Repairs", "Worst dB", "Seconds"
_ROW = "{:13} {:10} {:>5} {:>6} {:>13} {:>8} {:>9} {:>8}"


class Job(NamedTuple):
    name: str
    folder: Path
    options: Mapping[str, str]


class Report(NamedTuple):
    verdict: str
    figures: tuple[object, ...] = ("",) * len(_FIGURES)
    notes: tuple[str, ...] = ()


def fetch(name: str, work: Path) -> Path:
    """Without dependencies, so that nothing hides our own numpy and ONNX Runtime."""
    folder, packages = work / name, APPLICATIONS[name].packages
    stamp = folder / "pins.txt"
    if not stamp.exists() or stamp.read_text() != packages:
        flags = "-qq", "--no-deps", "--no-compile", "--only-binary=:all:", "--upgrade"
        command = [sys.executable, "-m", "pip", "install", *flags, "--target", folder]
        subprocess.run([*command, *packages.split()], check=True)
        stamp.write_text(packages)
    return folder


def difference(got: str | np.ndarray, want: str | np.ndarray) -> str | None:
    if isinstance(want, str):
        return None if got == want else f"{got!r} for {want!r}"
    gap = np.abs(got - want).max()
    return None if gap <= _SCORE_TOLERANCE else f"a score is off by {gap:.2f}"


def compare(job: Job) -> Report:
    application, opener = APPLICATIONS[job.name], Opener()
    sys.path.insert(0, str(job.folder))
    ort.InferenceSession = opener
    expected = list(application.run(job.folder))
    opener.options, started = job.options, time.monotonic()
    pairs = enumerate(zip(application.run(job.folder), expected, strict=True), 1)
    notes = [f"input {number}: {why}" for number, pair in pairs if (why := difference(*pair))]
    states = [twin.state() for twin in opener.twins]
    on_npu = sum(len(partition.nodes) for state in states for partition in state.partitions)
    nodes = on_npu + sum(len(state.cpu_nodes) for state in states)
    verdict = "DIFFERENT" if notes else "same"
    if on_npu < application.least_share * nodes:
        verdict = verdict if notes else "ON THE CPU"
        notes.append(f"at least {application.least_share:.0%} of the nodes should be on the NPU")
    figures = (
        f"{on_npu / nodes:.0%}",
        nodes,
        sum(state.compilations for state in states),
        sum(len(state.repairs) for state in states),
        f"{min(db for twin in opener.twins for db in twin.decibels):.1f}",
        round(time.monotonic() - started),
    )
    return Report(verdict, figures, tuple(notes))


def run_job(job: Job) -> Report:
    try:
        return compare(job)
    except Exception:
        return Report("FAILED", notes=tuple(traceback.format_exc(-3).splitlines()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=", ".join(APPLICATIONS))
    add("--quick", action="store_true", help="only those that take a minute together")
    add("--option", action="append", default=[], metavar="KEY=VALUE", help="a provider option")
    add("--packages", type=Path, default=cache_folder().with_name("applications"), metavar="DIR")
    args = parser.parse_args()
    if unknown := set(args.names) - APPLICATIONS.keys():
        parser.error(f"there is no application '{min(unknown)}'")
    if not all("=" in option for option in args.option):
        parser.error("--option takes KEY=VALUE")
    options, verdicts = dict(option.split("=", 1) for option in args.option), set()
    print(_ROW.format("", "Result", *_FIGURES))
    for name in args.names or [n for n, x in APPLICATIONS.items() if x.is_quick or not args.quick]:
        job = Job(name, fetch(name, args.packages.resolve()), options)
        ((_, answer),) = run_isolated(run_job, [job], 1, _TIMEOUT_SECONDS)  # A process for each.
        report = Report("DIED", notes=(answer.how,)) if isinstance(answer, Died) else answer
        row = _ROW.format(name, report.verdict, *report.figures)
        print(row, *report.notes, sep="\n  ", flush=True)
        verdicts.add(report.verdict)
    return int(verdicts != {"same"})


if __name__ == "__main__":
    sys.exit(main())
