"""Print our cycles over those of Qualcomm's provider, for a folder that make_zoo.py has filled.

A model counts if Qualcomm's provider computes it right, with no node left to the CPU.
"""

from __future__ import annotations

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

from compare import SOCS, Failed, cycles_of, measure, table, write_between_marks
from measure import OURS, QUALCOMMS

FORMATS = "float", "a16w8", "a8w8"
LEAST_DB, MOST_LOSS_DB = 25, 6  # For a float model, and for a quantized one.
LEAST_RATIO = 0.1  # So that one pathological graph of theirs does not carry a mean.


class Comparison(NamedTuple):
    ratio: float
    more_uncosted: bool  # Our estimate leaves out more ops, and so flatters us.


def compare(model: Path) -> dict[int, Comparison]:
    """By chip. Empty if the model does not count."""
    try:
        theirs = measure("accuracy", QUALCOMMS, model)
        is_right = (
            theirs["loss_db"] <= MOST_LOSS_DB
            if "loss_db" in theirs
            else theirs["sqnr_db"] >= LEAST_DB
        )
        if not is_right:
            return {}
        costs = {soc: cycles_of(QUALCOMMS, model, soc) for soc in SOCS}
    except Failed:
        return {}
    ours = {soc: cycles_of(OURS, model, soc) for soc in SOCS}
    return {
        soc: Comparison(
            max(ours[soc]["cycles"] / costs[soc]["cycles"], LEAST_RATIO),
            ours[soc]["uncosted"] > costs[soc]["uncosted"],
        )
        for soc in SOCS
    }


def format_of(model: Path) -> str:
    return next((each for each in FORMATS if model.stem.endswith(f"_{each}")), "float")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", type=Path, metavar="PAGE", help="update the page's table")
    args = parser.parse_args()
    models = sorted(args.folder.resolve().glob("*.onnx"))
    if not models:
        parser.error(f"'{args.folder}' has no models")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = dict(zip(models, pool.map(compare, models), strict=True))
    rows = []
    for name in FORMATS:
        counted = {m.stem: by_soc for m, by_soc in found.items() if by_soc and format_of(m) == name}
        cells = [name, str(len(counted))]
        for soc in SOCS if counted else ():
            worst, model = max((by_soc[soc].ratio, stem) for stem, by_soc in counted.items())
            ratios = [by_soc[soc].ratio for by_soc in counted.values()]
            cells += [
                f"{geometric_mean(ratios):.2f}",
                f"{median(ratios):.2f}",
                f"{worst:.2f}, {model}",
            ]
        rows.append(cells)
    titles = (title for soc in SOCS for title in (f"Mean, SoC {soc}", "Median", "The worst"))
    text = table(("Format", "Models", *titles), rows)
    flattered = [
        m.stem for m, by_soc in found.items() if any(c.more_uncosted for c in by_soc.values())
    ]
    text += f"\nModels with more uncosted ops than Qualcomm's: {', '.join(flattered) or 'none'}.\n"
    print(text)
    if args.write:
        write_between_marks(args.write, "zoo", text)


if __name__ == "__main__":
    main()
