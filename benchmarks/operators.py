"""Run ONNX's operator cases with CPU fallback disabled, and print a table of docs/measurements.md.

Exits 1 if a case of qnn_ep's has a worse outcome than in operators.csv, or is new and at fault.
"""

from __future__ import annotations

import argparse
import csv
import os
import sys
import warnings
from collections import Counter
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import onnxruntime as ort
from compare import table
from isolated import Died, run_isolated
from measure import OURS, QUALCOMMS, open_session
from operator_cases import Case, all_cases, difference, is_fair

from qnn_ep.api import provider_of, session
from qnn_ep.backend.install import install_cpu_backend

BASELINE = Path(__file__).with_suffix(".csv")
ROWS = {
    "htp": "qnn_ep on HTP",
    "cpu": "qnn_ep on the QNN CPU backend",
    "qualcomm": "Qualcomm's on HTP",
}
_FALLBACK_IS_DISABLED = "fallback to CPU EP has been explicitly disabled"
_TIMEOUT_SECONDS = 120


class Outcome(StrEnum):
    """From best to worst, in the order of the table's columns."""

    COMPUTED = "computed"
    BY_VALUE = "by value"  # Right, but compiled at run time for the value of an input.
    CONSTANT = "constant"  # Right, but known when the graph is built: no backend ran.
    DECLINED = "declined"
    WRONG = "wrong"
    FAILED = "failed"


_HEADERS = "Computed", "Compiled by value", "Constant", "Declined", "Wrong", "Error or crash"
# A change between two right outcomes is no regression, and neither is one between two faults.
_SEVERITY = dict(zip(Outcome, (0, 0, 0, 1, 2, 2), strict=True))


class Job(NamedTuple):
    row: str
    case: Case
    options: Mapping[str, str]


def _open(job: Job) -> ort.InferenceSession:
    if job.row == "qualcomm":
        return open_session(QUALCOMMS, job.case.model, {})
    settings = ort.SessionOptions()
    settings.log_severity_level = 4
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return session(job.case.model, settings, backend_type=job.row, **job.options)


def run_case(job: Job) -> tuple[Outcome, str] | None:
    """None for a case that is not fair to half precision."""
    warnings.simplefilter("ignore")
    if not is_fair(job.case):
        return None
    try:
        opened = _open(job)
        actual = opened.run(None, job.case.feed)
    except Exception as error:
        outcome = Outcome.DECLINED if _FALLBACK_IS_DISABLED in str(error) else Outcome.FAILED
        return outcome, str(error).strip()[-200:]
    if problem := difference(actual, job.case.expected):
        return Outcome.WRONG, problem
    if job.row == "qualcomm":
        return Outcome.COMPUTED, ""
    fused = provider_of(opened).nodes
    if any(node.partition.keyed for node in fused):
        return Outcome.BY_VALUE, ""
    has_graph = any(variant.executable for node in fused for variant in node.variants)
    return Outcome.COMPUTED if has_graph else Outcome.CONSTANT, ""


def read_baseline(path: Path) -> dict[str, dict[str, str]]:
    """The outcomes of each case, by row."""
    with path.open(newline="", encoding="utf-8") as file:
        return {entry.pop("case"): entry for entry in csv.DictReader(file)}


def write_baseline(path: Path, baseline: Mapping[str, Mapping[str, str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["case", *ROWS], lineterminator="\n")
        writer.writeheader()
        writer.writerows({"case": name, **baseline[name]} for name in sorted(baseline))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--every", type=int, default=1, metavar="N", help="run every Nth case")
    add("-k", default="", metavar="WORD", help="run the cases whose name has this in it")
    add("--only", nargs="+", choices=ROWS, default=list(ROWS), help="the rows of the table")
    add("--option", action="append", default=[], metavar="KEY=VALUE", help=f"for {OURS}")
    add("--jobs", type=int, default=os.cpu_count(), help="the number of processes")
    add("--baseline", type=Path, default=BASELINE)
    add("--update", action="store_true", help="write the outcomes into the baseline")
    args = parser.parse_args()
    if min(args.every, args.jobs) < 1 or not all("=" in option for option in args.option):
        parser.error("--every and --jobs take a number from 1, and --option takes KEY=VALUE")
    return args


def main() -> int:
    args = parse_arguments()
    options = dict(option.split("=", 1) for option in args.option)
    baseline = read_baseline(args.baseline)
    cases = [case for case in all_cases() if args.k in case.name][:: args.every]
    if "cpu" in args.only:
        install_cpu_backend()
    rows, regressions = [], 0
    for row in args.only:
        counts: Counter[Outcome] = Counter()
        jobs = (Job(row, case, options) for case in cases)
        for job, result in run_isolated(run_case, jobs, args.jobs, _TIMEOUT_SECONDS):
            if result is None:
                continue
            outcome, detail = (Outcome.FAILED, result.how) if isinstance(result, Died) else result
            counts[outcome] += 1
            recorded = baseline.setdefault(job.case.name, {})
            before = Outcome(recorded.get(row) or Outcome.DECLINED)
            if row != "qualcomm" and _SEVERITY[outcome] > _SEVERITY[before]:
                print(f"{job.case.name} on {row}: {outcome}, from {before}: {detail}", flush=True)
                regressions += 1
            recorded[row] = outcome
        if not counts:
            sys.exit("no case was run")
        cells = [f"{counts[outcome]:,}" for outcome in Outcome]
        if row == "qualcomm":  # Its sessions do not tell how a right result came about.
            cells[1:3] = "not told apart", "not told apart"
        rows.append([ROWS[row], *cells])
    print(table(("Provider", *_HEADERS), rows))
    print(f"{counts.total():,} cases, {regressions} worse than the baseline")
    if args.update:
        write_baseline(args.baseline, baseline)
    return int(regressions > 0 and not args.update)


if __name__ == "__main__":
    sys.exit(main())
