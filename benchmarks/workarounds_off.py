"""How far the self-check alone keeps the promise: each workaround's own cases, with it turned off.

The cases are the `FAULTS` of tests/compiler/workarounds. One is right if its integers are exact,
and its other outputs have 20 dB against the CPU provider.
"""

from __future__ import annotations

import os
import runpy
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from isolated import run_isolated

TESTS = Path(__file__).resolve().parents[1] / "tests"
LEAST_DB, TIMEOUT_SECONDS = 20, 600
sys.path.insert(0, str(TESTS))


def problem(fault: Any) -> str:
    from support import open_session, reference

    from qnn_ep.ir.sqnr import sqnr

    warnings.simplefilter("ignore")
    options = {"disable_quirks": fault.workaround, "backend_type": fault.backend}
    try:
        session = open_session(fault.model, allow_cpu=True, keep_small_partitions=1, **options)
        results = session.run(None, fault.model.feed)
    except Exception as error:
        return str(error)[-200:]
    for want, got in zip(reference(fault.model), results, strict=True):
        if want.dtype.kind != "f" and fault.steps is None:
            if not np.array_equal(want, got):
                return "its integers differ"
            continue
        centre = 0 if fault.steps is None else np.median(want)  # It stands for the zero point.
        if not (db := sqnr(want - centre, got - centre)) >= LEAST_DB:
            return f"{db:.1f} dB"
    return ""


def main() -> None:
    from qnn_ep.backend.install import install_cpu_backend

    install_cpu_backend()
    files = sorted(TESTS.glob("compiler/workarounds/test_*.py"))
    faults = [fault for file in files for fault in runpy.run_path(str(file)).get("FAULTS", ())]
    wrong = set()
    for fault, why in run_isolated(problem, faults, os.cpu_count() or 1, TIMEOUT_SECONDS):
        if why:
            print(f"{fault.workaround}: {why}", flush=True)
            wrong.add(fault.workaround)
    count = len({fault.workaround for fault in faults})
    print(
        f"{count - len(wrong)} of {count} workarounds' cases are right, {len(faults)} cases in all"
    )


if __name__ == "__main__":
    main()
