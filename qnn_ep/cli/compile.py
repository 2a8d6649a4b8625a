"""Compile a model for a chip, into one that any QNN provider runs without Python."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from qnn_ep._util.files import refuse_overwriting
from qnn_ep._util.text import count
from qnn_ep.cli.arguments import add_model_arguments, user_path
from qnn_ep.cli.output import Output
from qnn_ep.errors import BackendError, InputError, QnnWarning
from qnn_ep.ir.chips import chip
from qnn_ep.options import KINDS, parse_value
from qnn_ep.tools.deploy.compile import (
    Compiled,
    Job,
    check_dimensions,
    compile_model,
    compile_together,
    dimensions_of,
    fixed_dimensions,
    given_inputs,
)
from qnn_ep.tools.deploy.genai_folder import compile_genai_folder
from qnn_ep.tools.deploy.tuning import Tuning, tune
from qnn_ep.tools.model.files import files_read
from qnn_ep.tools.model.inputs import draw_inputs, read_outline


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--soc",
        action="append",
        default=[],
        help="the chip, such as SM8650; give several for one file each, named OUT_SOC.onnx",
    )
    parser.add_argument("--out", help="the file to write, or its folder (default: MODEL_ctx.onnx)")
    parser.add_argument(
        "--shapes",
        metavar="SETS",
        help="several sets of sizes, as in 'tokens=32;tokens=128', for one file each",
    )
    parser.add_argument(
        "--bound",
        type=int,
        metavar="SIZE",
        help="the most for a size that depends on data, such as the frames of synthesized speech",
    )
    parser.add_argument(
        "--no-share",
        action="store_true",
        help="give each of several graphs its own copy of the weights, as the emulator needs",
    )
    parser.add_argument("--embed", action="store_true", help="put the binary inside the model")
    parser.add_argument("--no-cpu", action="store_true", help="fail if a node stays on the CPU")
    parser.add_argument(
        "--no-verify", action="store_true", help="do not compare it with the CPU provider first"
    )
    parser.add_argument(
        "--tune",
        action="store_true",
        help="try other forms of the graph; keep the one with the fewest estimated cycles that "
        "is as accurate on the inputs",
    )


def run(args: argparse.Namespace, out: Output) -> int:
    options = dict(args.option)
    socs = [parse_value("--soc", n, KINDS["soc_model"]) for s in args.soc for n in s.split(",")]
    if socs and "soc_model" in options:
        raise InputError("give --soc or the option soc_model, not both")
    if args.no_verify:
        options["verify"] = "off"
    if args.model.is_dir() or args.shapes:
        return _run_several(args, options, socs, out)
    specs = read_outline(args.model)[0]
    feed = given_inputs(specs, args.inputs)
    dims = dimensions_of(specs, feed) | dict(args.dim)
    check_dimensions(specs, dims)

    destination = _destination(args.model, args.out)
    refuse_overwriting([destination], lambda: files_read(args.inputs))
    keywords = {"dims": dims, "embed": args.embed, "allow_cpu": not args.no_cpu, **options}
    keywords["bound"] = args.bound
    # With --dim beside them, the inputs may have other sizes than the compiled model.
    if dimensions_of(specs, feed).items() <= dims.items():
        keywords["inputs"] = feed
    results, tunings = [], []
    for soc in dict.fromkeys(socs) or [None]:
        chosen = keywords if soc is None else {**keywords, "soc_model": soc}
        if args.tune:
            tunings.append(
                tune(
                    args.model,
                    options if soc is None else {**options, "soc_model": soc},
                    feed or draw_inputs(specs, dims),
                    session_options=partial(fixed_dimensions, dims),
                    progress=out.progress,
                )
            )
            _print_tuning(tunings[-1], out)
            chosen = {**chosen, **tunings[-1].options}
        with out.progress(
            f"Compiling {args.model.name}" + (f" for {chip(soc).name}" if soc else "")
        ):
            if soc is not None and len(set(socs)) > 1:
                path = destination.with_stem(f"{destination.stem}_{chip(soc).name}")
                results.append(_in_own_process(args.model, path, chosen))
            else:
                results.append(compile_model(args.model, destination, **chosen))
        _print(results[-1], out)
    compiled = [asdict(result) for result in results]
    for entry, tuning in zip(compiled, tunings, strict=False):
        entry["tuning"] = asdict(tuning)
    out.result({"ok": True, "compiled": compiled})
    return 0


def _run_several(
    args: argparse.Namespace, options: dict[str, Any], socs: Sequence[int], out: Output
) -> int:
    """Several graphs of one model."""
    if args.tune or args.inputs or args.bound is not None or len(set(socs)) > 1:
        raise InputError(
            "--tune, --inputs, --bound and a second --soc go with one shape of one ONNX file"
        )
    options |= {"soc_model": socs[0]} if socs else {}
    compile_jobs = partial(
        compile_together,
        options=options,
        embed=args.embed,
        allow_cpu=not args.no_cpu,
        shares_weights=not (args.no_share or args.embed),
    )
    with out.progress(f"Compiling {args.model.name}"):
        if not args.model.is_dir():
            results = compile_jobs(list(_jobs_by_shape(args)))
        elif args.shapes:
            raise InputError(
                "a folder takes --dim prompt=SIZE and --dim context=SIZE, not --shapes"
            )
        else:
            model = args.model.absolute()
            folder = user_path(args.out) if args.out else model.with_name(f"{model.name}_ctx")
            results = compile_genai_folder(model, folder, dict(args.dim), compile_jobs)
    for result in results:
        _print(result, out)
    out.result({"ok": True, "compiled": [asdict(result) for result in results]})
    return 0


def _jobs_by_shape(args: argparse.Namespace) -> Iterator[Job]:
    """Each file is named after its sizes."""
    destination, names = _destination(args.model, args.out), set()
    sets = parse_value("--shapes", args.shapes, KINDS["precompile_shapes"])
    if not sets or any(len(sizes) != 1 for each in sets for sizes in each.values()):
        raise InputError("--shapes takes a size for each dimension, as in 'tokens=32;tokens=128'")
    for each in sets:
        dims = {name: size for name, (size,) in each.items()}
        name = re.sub(r"\W", "_", "_".join(f"{name}{size}" for name, size in sorted(dims.items())))
        if name not in names:
            names.add(name)
            path = destination.with_stem(f"{destination.stem}_{name}")
            yield Job.of(args.model, path, dict(args.dim) | dims)


def _destination(model: Path, out: str | None) -> Path:
    default = model.with_name(f"{model.stem}_ctx.onnx")
    if not out:
        return default
    is_folder = out.rstrip().endswith(("/", os.sep)) or user_path(out).is_dir()
    return user_path(out) / default.name if is_folder else user_path(out)


def _print_tuning(tuning: Tuning, out: Output) -> None:
    before, after = tuning.cycles_before, tuning.cycles_after
    rows = [("none", f"{before:,}", f"{tuning.sqnr_db_before:.1f}", "")]
    for each in tuning.alternatives:
        cycles = "" if each.cycles is None else f"{each.cycles:,}"
        sqnr = "" if each.sqnr_db is None else f"{each.sqnr_db:.1f}"
        rows.append((each.change, cycles, sqnr, each.verdict))
    out.table(("change", "cycles", "SQNR dB", ""), rows)
    flags = " ".join(f"--option {key}={value}" for key, value in tuning.options.items())
    gain = f"{1 - after / before:.1%} fewer with {flags}" if flags else "the default is the best"
    out.line(f"{after:,} cycles as estimated for {chip(tuning.estimated_for).name}: {gain}")


def _print(result: Compiled, out: Output) -> None:
    out.line(
        f"{result.files[0]}: {count(result.backend_nodes, 'node')} in "
        f"{count(result.partitions, 'partition')} for {chip(result.soc_model).name}, "
        f"{len(result.cpu_nodes)} on the CPU provider"
    )
    repairs = f", after {count(len(result.repairs), 'repair')}" if result.repairs else ""
    out.line(f"  right on {result.checked_on}{repairs}" if result.checked_on else "  not checked")
    for file in result.files[1:]:
        out.line(f"  keep {file.name} beside it")
    sizes = (f"{file.name} {file.stat().st_size / 1e6:,.2f} MB" for file in result.files)
    out.line(f"  sizes: {', '.join(sizes)}")


def _in_own_process(model: Path, path: Path, keywords: Mapping[str, Any]) -> Compiled:
    """The SoC is process-wide state in the backend."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            result, messages = pool.submit(_compile, model, path, keywords).result()
        except BrokenProcessPool:
            raise BackendError(f"the backend crashed while compiling '{path}'") from None
    for message in messages:
        warnings.warn(message, QnnWarning, stacklevel=1)
    return result


def _compile(model: Path, path: Path, keywords: Mapping[str, Any]) -> tuple[Compiled, list[str]]:
    with warnings.catch_warnings(record=True) as caught:
        return compile_model(model, path, **keywords), [str(each.message) for each in caught]
