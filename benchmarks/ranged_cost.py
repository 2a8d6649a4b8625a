"""The estimated cycles of a file with ranges, over those of the exact shape at their top."""

from __future__ import annotations

import argparse
import csv
import tempfile
from pathlib import Path

import qnn_ep

SOC_WITH_ESTIMATES, ESTIMATE = 52, "Simulated (Accelerator exec cycles)"


def cycles(model: Path, dims: dict[str, str], inputs: Path | None) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        profile = Path(scratch, "profile.csv")
        qnn_ep.compile_model(
            model, Path(scratch, "out.onnx"), dims=dims, inputs=inputs,
            soc_model=SOC_WITH_ESTIMATES, verify="off", profiling_level="basic",
            profiling_file_path=profile,
        )  # fmt: skip
        with profile.open(newline="") as file:
            rows = list(csv.DictReader(file))
    return sum(int(row["Time"]) for row in rows if row["Event Identifier"] == ESTIMATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("dims", nargs="+", metavar="NAME=LEAST..MOST")
    parser.add_argument("--inputs", type=Path, help="a .npz, for the sizes that follow from those")
    args = parser.parse_args()
    ranges = dict(each.split("=") for each in args.dims)
    top = {name: span.rpartition("..")[2] for name, span in ranges.items()}
    ranged, exact = (cycles(args.model, dims, args.inputs) for dims in (ranges, top))
    print(f"{ranged:,} cycles over {exact:,}: {ranged / exact:.2f}")


if __name__ == "__main__":
    main()
