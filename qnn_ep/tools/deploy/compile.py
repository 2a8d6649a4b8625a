"""Compiles a model ahead of time, into one that any QNN provider can run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from qnn_ep._util import progress
from qnn_ep._util.files import refuse_overwriting
from qnn_ep._util.scratch import scratch_folder
from qnn_ep.compiler.registry import user_builders
from qnn_ep.errors import InputError
from qnn_ep.ir.chips import chip
from qnn_ep.options import Options, integer, kinds, parse_options, parse_value
from qnn_ep.tools.chat.compile import DEFAULT_MAX_BINARY_MB, compile_chat
from qnn_ep.tools.chat.config import CONFIG
from qnn_ep.tools.deploy.manifest import write_manifest
from qnn_ep.tools.deploy.optimum_folder import models_of_folder
from qnn_ep.tools.deploy.preparation import Inputs, Source
from qnn_ep.tools.deploy.records import Compiled, ModelToCompile, Packaging
from qnn_ep.tools.deploy.spans import GivenSize, Span, span_sets, spans_of
from qnn_ep.tools.deploy.tuning import Tuning, tuned
from qnn_ep.tools.deploy.writing import MOST_BINARY_MB, compile_together
from qnn_ep.tools.model.files import FilePath, copy_beside, files_beside, files_read
from qnn_ep.tools.model.inputs import draw_inputs


def compile_model(
    model: FilePath,
    out: FilePath,
    *,
    dims: Mapping[str, GivenSize] | None = None,
    embed: bool = False,
    allow_cpu: bool = True,
    inputs: Inputs = None,
    bound: int | None = None,
    socs: str | Iterable[str | int] = (),
    shapes: str | Iterable[Mapping[str, GivenSize]] | None = None,
    share_weights: bool = True,
    tune: bool = False,
    max_binary_mb: int | None = None,
    **options: object,
) -> Compiled:
    """Write `model` as an EPContext model at `out`, replacing it only if all goes well.

    `dims` gives each symbolic dimension a size or a range, such as "1..128". The model is checked
    and repaired on `inputs`, one sample or many. Several `socs` or `shapes`, or a folder, give
    several models: the result is the first, and has the rest as `others`. Unknown keywords are
    provider options. See docs/deploy.md.
    """
    path, target, given = Path(model).expanduser(), Path(out).expanduser(), parse_options(options)
    names = parse_value("socs", socs, kinds.NAMES)
    numbers = dict.fromkeys(parse_value("socs", name, kinds.SOC) for name in names)
    if numbers and given.soc_model is not None:
        raise InputError("give --soc or the option soc_model, not both")
    per_chip = [replace(given, soc_model=number) for number in numbers] or [given]
    if (tune or len(per_chip) > 1) and user_builders():
        raise InputError("tune and several socs need a child process, which lacks your builders")
    if path.is_dir() and (shapes is not None or bound is not None or tune or len(per_chip) > 1):
        raise InputError("--shapes, --bound, --tune and a second --soc go with one ONNX file")
    if max_binary_mb is not None and not (path / CONFIG).exists():
        raise InputError("--max-binary-mb goes with a folder of onnxruntime-genai's")
    limit = DEFAULT_MAX_BINARY_MB if max_binary_mb is None else max_binary_mb
    limit = parse_value("max_binary_mb", limit, integer("megabytes", 1))
    if limit > MOST_BINARY_MB:
        raise InputError(f"a binary can have at most {MOST_BINARY_MB:,} MB, not {limit:,}")
    spans, packaging = (
        spans_of(dims or {}),
        Packaging(embed, allow_cpu, share_weights and not embed),
    )

    with scratch_folder() as scratch:
        if (path / CONFIG).exists():
            if inputs is not None or any(span.is_range for span in spans.values()):
                raise InputError(
                    "a folder of onnxruntime-genai's takes neither --inputs nor ranges"
                )
            sizes = {name: span.most for name, span in spans.items()}
            results = compile_chat(path.absolute(), target, sizes, limit, per_chip[0], packaging)
        elif path.is_dir():
            results = _optimum_folder(path, target, spans, inputs, per_chip[0], packaging, scratch)
        else:
            models = _models(Source(path, inputs, scratch, bound), target, spans, shapes)
            packaging = packaging._replace(
                share_weights=packaging.share_weights and len(models) > 1
            )
            results = [
                result
                for each in per_chip
                for result in _for_chip(models, target, each, packaging, len(per_chip) > 1, tune)
            ]
    return replace(results[0], others=tuple(results[1:]))


def _models(
    source: Source, out: Path, spans: Mapping[str, Span], shapes: str | Iterable[object] | None
) -> list[ModelToCompile]:
    """With `shapes`, each file is named after its sizes."""
    if shapes is None:
        return [source.to_compile(out, source.sizes(spans))]
    by_path = {}
    for own in span_sets(shapes):
        name = "_".join(f"{name}{span}".replace("..", "to") for name, span in sorted(own.items()))
        stem = re.sub(r"\W", "_", name)
        by_path[out.with_stem(f"{out.stem}_{stem}")] = source.sizes({**spans, **own})
    return [source.to_compile(path, sizes, [*by_path.values()]) for path, sizes in by_path.items()]


def _for_chip(
    models: Sequence[ModelToCompile],
    out: Path,
    options: Options,
    packaging: Packaging,
    is_one_of_several: bool,
    tune: bool,
) -> list[Compiled]:
    """With several chips, each file is named after its chip, and has a process of its own."""
    soc = chip(options.soc_model).name if options.soc_model else ""
    suffix, name = f"_{soc}" * is_one_of_several, models[0].source.name
    manifest = out.with_name(f"{out.stem}{suffix}.manifest.json") if models[0].out != out else None
    refuse_overwriting([manifest], lambda: (*models[0].files, *models[0].also_read))
    tuning = _tuning(models[0], options) if tune else None
    options = parse_options(options.as_text() | dict(tuning.options if tuning else {}))
    models = [x._replace(out=x.out.with_stem(x.out.stem + suffix)) for x in models]
    with progress.step(f"Compiling {name} for {soc}" if soc else f"Compiling {name}"):
        results = compile_together(models, options, packaging, isolated=is_one_of_several)
    if manifest:
        write_manifest(
            manifest, results[0].soc_model, [(x.out, x.sizes) for x in models if x.sizes]
        )
    return [
        replace(x, manifest=manifest, tuning=None if n else tuning) for n, x in enumerate(results)
    ]


def _tuning(model: ModelToCompile, options: Options) -> Tuning:
    assert model.sizes
    feed = model.samples[0] if model.samples else draw_inputs(model.sizes.specs, model.sizes.most)
    return tuned(model.edited or model.source, model.options(options), feed, model.dims)


def _optimum_folder(
    folder: Path,
    out: Path,
    spans: Mapping[str, Span],
    inputs: Inputs,
    options: Options,
    packaging: Packaging,
    scratch: Path,
) -> list[Compiled]:
    beside = files_beside(folder)
    originals = [file for model in folder.glob("*.onnx") for file in files_read(model)]
    refuse_overwriting([out / x.name for x in (*beside, *originals)], lambda: (*beside, *originals))
    models = [
        x._replace(files=originals) for x in models_of_folder(folder, out, spans, inputs, scratch)
    ]
    with progress.step(f"Compiling {folder.name}"):
        results = compile_together(models, options, packaging._replace(share_weights=False))
    copy_beside(beside, out)
    return results
