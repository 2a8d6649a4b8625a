"""Quantize models, judge each on an unseen input, and print a table of docs/measurements.md.

FOLDER holds NAME.onnx, NAME.inputs.npz to judge on, and NAME.calibration/ with the samples. Without
that folder, as in the zoo, the samples are the input with its elements shuffled. Needs Linux.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import psutil
from compare import SAMPLING_SECONDS, Failed, family_mib, measure, table, write_between_marks
from measure import OURS, QUALCOMMS

SHUFFLED_SAMPLES = 6
HEADERS = (
    "Model",
    "Recipe",
    "Worst sample dB",
    "Unseen dB",
    "On Qualcomm's",
    "Cycles of float",
    "CPU s",
    "MiB",
)


def shuffled_samples(inputs: Path, folder: Path) -> Path:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(SHUFFLED_SAMPLES):
        with np.load(inputs) as arrays:
            feed = {name: rng.permutation(x.ravel()).reshape(x.shape) for name, x in arrays.items()}
        np.savez(folder / f"{number}.npz", **feed)
    return folder


def quantized(model: Path, samples: Path, out: Path) -> tuple[dict, float, float]:
    """What the command prints, its CPU seconds, and its peak memory."""
    command = ["-m", "qnn_ep.cli", "quantize", model, "--inputs", samples, "--out", out, "--json"]
    with tempfile.TemporaryFile("w+") as printed:
        start, peak = sum(os.times()[2:4]), 0.0
        child = psutil.Popen([sys.executable, *command], stdout=printed, stderr=subprocess.DEVNULL)
        while child.poll() is None:
            peak = max(peak, family_mib(child))
            time.sleep(10 * SAMPLING_SECONDS)
        printed.seek(0)
        return json.load(printed), sum(os.times()[2:4]) - start, peak


def unseen_db(provider: str, model: Path) -> str:
    try:
        return f"{measure('accuracy', provider, model)['float_db']:.1f}"
    except Failed:
        return "fails"


def row(model: Path, scratch: Path) -> list[str]:
    inputs, samples = model.with_suffix(".inputs.npz"), model.with_suffix(".calibration")
    if not samples.is_dir():
        samples = shuffled_samples(inputs, scratch / "samples")
    out = scratch / f"{model.stem}_mixed.onnx"
    result, seconds, mib = quantized(model, samples, out)
    costs = [f"{seconds:.0f}", f"{mib:.0f}"]
    if not result.get("ok"):
        return [model.stem, result.get("verdict") or str(result), "", "", "", "", *costs]
    out.with_suffix(".inputs.npz").symlink_to(inputs)
    (scratch / model.name).symlink_to(model)
    chosen, original = result["chosen"], result["recipes"][0]
    unseen = [unseen_db(provider, out) for provider in (OURS, QUALCOMMS)]
    ratio = chosen["cycles"] / original["cycles"]
    return [model.stem, chosen["name"], f"{chosen['score']:.1f}", *unseen, f"{ratio:.2f}", *costs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="update the page's table")
    args = parser.parse_args()
    rows = []
    for name in args.names:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(row(args.folder.resolve() / f"{name}.onnx", Path(scratch)))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    text = table(HEADERS, rows)
    if ratios := [float(cells[5]) for cells in rows if cells[5]]:
        text += f"\nThe geometric mean of the cycles is {geometric_mean(ratios):.2f} of float's.\n"
    print(text)
    if args.write:
        write_between_marks(args.write, "quantized", text)


if __name__ == "__main__":
    main()
