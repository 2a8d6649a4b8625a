"""Measure qnn_ep beside Qualcomm's provider, and print the tables of docs/measurements.md.

FOLDER holds NAME.onnx with NAME.inputs.npz. A model counts if its shapes are fixed and both
providers run all of it on HTP. Needs Linux and the onnxruntime-qnn package.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean, median

import psutil
import synthetic
from measure import OURS, QUALCOMMS, Result

PARTS = ("cycles", "accuracy", "open", "run", "scaling")
SAMPLING_SECONDS = 0.02
SOCS = 52, 72  # With estimates. SoC 77 has the same as 52, and 62 no half precision.

Pair = tuple[Result, Result]  # Ours, and Qualcomm's.


class Failed(Exception):
    pass


def family_mib(process: psutil.Process) -> float:
    """With its workers. A page that they share counts once."""
    try:
        family = process, *process.children(recursive=True)
        return sum(each.memory_full_info().pss for each in family) / 2**20
    except psutil.Error:
        return 0.0


def measure(kind: str, provider: str, model: Path, *options: str) -> Result:
    script = Path(__file__).resolve().with_name("measure.py")
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, script, kind, provider, model, *options]
        child, peak = psutil.Popen(command, cwd=scratch, stdout=subprocess.DEVNULL, stderr=log), 0.0
        while kind == "opening" and child.poll() is None:
            peak = max(peak, family_mib(child))
            time.sleep(SAMPLING_SECONDS)
        if status := child.wait():
            log.seek(0)
            said = log.read().strip().rpartition("\n")[2][-200:] or f"exit {status}"
            raise Failed(f"{provider}: {said}")
        result = json.loads(Path(scratch, "result.json").read_text())
    return result | {"peak_mib": peak} if peak else result


def least(results: Iterable[Result]) -> Result:
    listed = list(results)
    return {key: min(result[key] for result in listed) for key in listed[0]}


def both(kind: str, model: Path, *options: str, repeats: int = 1) -> Pair:
    """The providers take turns, so that a busy spell weighs on both."""
    rounds = [
        [measure(kind, p, model, *options) for p in (OURS, QUALCOMMS)] for _ in range(repeats)
    ]
    return least(ours for ours, _ in rounds), least(theirs for _, theirs in rounds)


def cycles_of(provider: str, model: Path, soc: int) -> Result:
    """Ours with default options, and Qualcomm's in the better of its two optimization modes."""
    modes = [[], ["htp_graph_finalization_optimization_mode=3"]][: 1 + (provider == QUALCOMMS)]
    each = (measure("cycles", provider, model, f"soc_model={soc}", *mode) for mode in modes)
    return min(each, key=lambda result: result["cycles"])


def measure_model(model: Path, args: argparse.Namespace) -> Pair:
    # Qualcomm's goes first: most of the models that do not count fail there.
    theirs, ours = {}, {}
    for provider, total in ((QUALCOMMS, theirs), (OURS, ours)):
        for soc in SOCS:
            estimate = cycles_of(provider, model, soc)
            total |= {f"{key}{soc}": value for key, value in estimate.items()}
    for part, kind in (("accuracy", "accuracy"), ("open", "opening"), ("open", "first")):
        if part in args.only:
            repeats = args.repeats if part == "open" else 1
            for total, result in zip(
                (ours, theirs), both(kind, model, repeats=repeats), strict=True
            ):
                total |= result
    if "open" in args.only:
        with tempfile.TemporaryDirectory() as cache:
            option = f"cache_dir={cache}"
            measure("by_path", OURS, model, option)
            warm = [measure("by_path", OURS, model, option) for _ in range(args.repeats)]
        ours["warm"], theirs["warm"] = least(warm)["seconds"], theirs["seconds"]
    return ours, theirs


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def cell(pair: Pair, key: str, spec: str, unit: float = 1) -> str:
    return " / ".join(format(side[key] / unit, spec) for side in pair) if key in pair[0] else ""


def ratio(pair: Pair, key: str) -> float:
    return pair[0][key] / pair[1][key]


def model_table(models: dict[Path, Pair]) -> str:
    headers = (
        "Model",
        "Mcycles, SoC 52",
        "Ratio",
        "On 72",
        "Uncosted",
        "SQNR dB",
        "Open s",
        "Warm s",
        "First s",
        "Peak MiB",
    )
    rows = (
        (
            model.stem,
            cell(pair, "cycles52", ".3f", 1e6),
            *(f"{ratio(pair, f'cycles{soc}'):.2f}" for soc in SOCS),
            cell(pair, "uncosted52", ".0f"),
            cell(pair, "sqnr_db", ".1f"),
            cell(pair, "seconds", ".2f"),
            cell(pair, "warm", ".2f").partition(" / ")[0],
            cell(pair, "first", ".2f"),
            cell(pair, "peak_mib", ".0f"),
        )
        for model, pair in models.items()
    )
    columns = [column for column in zip(headers, *rows, strict=True) if any(column[1:])]
    headers, *cells = zip(*columns, strict=True)
    return table(headers, cells)


def summary(models: dict[Path, Pair]) -> list[tuple[str, ...]]:
    rows = []
    for title, key in (
        *((f"Estimated NPU cycles, SoC {soc}", f"cycles{soc}") for soc in SOCS),
        ("CPU time to open a session", "seconds"),
        ("The same with a warm `cache_dir`", "warm"),
        ("CPU time to the first result, with the self-check", "first"),
        ("Peak memory", "peak_mib"),
    ):
        if ratios := [ratio(pair, key) for pair in models.values() if key in pair[0]]:
            means = (f"{mean(ratios):.2f}" for mean in (geometric_mean, median))
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            rows.append((f"{title}, {len(ratios)} models", *means, spread))
    return rows


def run_times(scratch: Path) -> Iterable[tuple[str, ...]]:
    for title, ports in (("a tiny graph", 1), ("60 inputs and outputs", 60)):
        medians = measure("running", OURS, synthetic.pairs(scratch, ports))
        pair = {"seconds": medians[OURS]}, {"seconds": medians[QUALCOMMS]}
        times = f"{cell(pair, 'seconds', '.0f', 1e-6)} µs"
        yield f"CPU time per `run`, {title}", f"{ratio(pair, 'seconds'):.2f}", "", times


def scaling(scratch: Path, sizes: Sequence[int]) -> str:
    rows = []
    for size in sizes:
        seconds = measure("own_share", OURS, synthetic.chain(scratch, size))["seconds"]
        rows.append((f"{size:,}", f"{seconds:.2f}", f"{seconds / size * 1e6:.0f}"))
    return table(("Nodes in a chain", "Open s, without HTP's compiler", "µs a node"), rows)


def machine(repeats: int) -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "onnxruntime-qnn"))
    processor = named[1] if named else platform.machine()
    return (
        f"Measured on {os.cpu_count()} cores of {processor}, with Python "
        f"{platform.python_version()}, {packages}.\n"
    ) + f"Each time to start is the best of {repeats}.\n" * (repeats > 1)


def write_between_marks(page: Path, mark: str, text: str) -> None:
    marked = re.compile(rf"(?<=<!-- {mark} -->\n).*(?=<!-- end of {mark} -->)", re.DOTALL)
    page.write_text(marked.sub(lambda _: text, page.read_text(encoding="utf-8")), encoding="utf-8")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="the models (default: all in the folder)")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--repeats", type=int, default=3, help="a time is the best of this many")
    parser.add_argument("--nodes", type=int, nargs="+", default=(2000, 20000), help="for scaling")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="update the page's tables")
    parser.add_argument("--mark", default="measured", help="the place on that page")
    args = parser.parse_args()
    found = [args.folder / f"{name}.onnx" for name in args.names] or args.folder.glob("*.onnx")
    args.models = sorted(model.resolve() for model in found)
    if not args.models or not all(model.is_file() for model in args.models):
        parser.error(f"'{args.folder}' does not have the models")
    if args.write and f"<!-- {args.mark} -->" not in args.write.read_text(encoding="utf-8"):
        parser.error(f"'{args.write}' has no place marked for the tables")
    return args


def main() -> None:
    args = parse_arguments()
    models = {}
    for model in args.models if {"cycles", "accuracy", "open"} & set(args.only) else ():
        try:
            models[model] = measure_model(model, args)
            print(f"{model.stem}: measured", file=sys.stderr)
        except Failed as error:
            print(f"{model.stem}: left out; {error}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        rows = summary(models)
        rows += run_times(Path(scratch)) if "run" in args.only else ()
        parts = [
            machine(args.repeats if "open" in args.only else 0),
            table(("Measure", "Geometric mean", "Median", "Range, or times"), rows),
        ]
        parts += [model_table(models)] if models else []
        parts += [scaling(Path(scratch), args.nodes)] if "scaling" in args.only else []
    text = "\n".join(parts)
    print(text)
    if args.write:
        write_between_marks(args.write, args.mark, text)


if __name__ == "__main__":
    main()
