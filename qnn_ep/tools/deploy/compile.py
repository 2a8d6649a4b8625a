"""Compiles a model ahead of time, into one that any QNN provider can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from qnn_ep._util import progress
from qnn_ep._util.scratch import scratch_folder
from qnn_ep.compiler.registry import user_builders
from qnn_ep.errors import InputError
from qnn_ep.ir.chips import chip
from qnn_ep.options import Options, integer, kinds, parse_options, parse_value
from qnn_ep.tools.deploy.sizes import at_each_shape, at_sizes
from qnn_ep.tools.deploy.tuning import tuned
from qnn_ep.tools.deploy.writing import Compiled, ModelToCompile, Packaging, compile_together
from qnn_ep.tools.model.files import FilePath
from qnn_ep.tools.model.inputs import Feed, InputSource, draw_inputs, read_outline


def compile_model(
    model: FilePath,
    out: FilePath,
    *,
    dims: Mapping[str, int] | None = None,
    embed: bool = False,
    allow_cpu: bool = True,
    inputs: InputSource = None,
    bound: int | None = None,
    socs: str | Iterable[str | int] = (),
    shapes: str | Iterable[Mapping[str, int]] | None = None,
    share_weights: bool = True,
    tune: bool = False,
    **options: object,
) -> Compiled:
    """Write `model` as an EPContext model at `out`, replacing it only if all goes well.

    `dims` fixes the symbolic dimensions, and the model is checked and repaired on `inputs`. Several
    `socs` or `shapes`, or a folder of onnxruntime-genai's, give several models: the result is the
    first, and has the rest as `others`. Unknown keywords are provider options. See docs/deploy.md.
    """
    source, target, given = Path(model).expanduser(), Path(out).expanduser(), parse_options(options)
    names = parse_value("socs", socs, kinds.NAMES)
    numbers = dict.fromkeys(parse_value("socs", name, kinds.SOC) for name in names)
    if numbers and given.soc_model is not None:
        raise InputError("give --soc or the option soc_model, not both")
    per_chip = [replace(given, soc_model=number) for number in numbers] or [given]
    needs_child = tune or len(per_chip) > 1
    if needs_child and user_builders():
        raise InputError("tune and several socs need a child process, which lacks your builders")

    if not source.is_dir() and shapes is None:
        one = at_sizes(source, target, dims or {}, inputs)
        packaging = Packaging(embed, allow_cpu, share_weights=False)
        first, *others = _for_each_chip(one, per_chip, packaging, bound, tune=tune)
    elif needs_child or inputs is not None or bound is not None:
        raise InputError(
            "--tune, --inputs, --bound and a second --soc go with one shape of one ONNX file"
        )
    else:
        packaging = Packaging(embed, allow_cpu, share_weights and not embed)
        with progress.step(f"Compiling {source.name}"):
            first, *others = _several_graphs(
                source, target, dims or {}, shapes, per_chip[0], packaging
            )
    return replace(first, others=tuple(others))


def _several_graphs(
    source: Path,
    out: Path,
    dims: Mapping[str, int],
    shapes: object,
    options: Options,
    packaging: Packaging,
) -> list[Compiled]:
    if not source.is_dir():
        return compile_together(at_each_shape(source, out, dims, shapes), options, packaging)
    if shapes is not None:
        raise InputError("a folder takes --dim prompt=SIZE and --dim context=SIZE, not --shapes")
    from qnn_ep.tools.deploy.genai_folder import compile_genai_folder

    compile_models = partial(compile_together, options=options, packaging=packaging)
    return compile_genai_folder(source.absolute(), out, dims, compile_models)


def _for_each_chip(
    model: ModelToCompile,
    per_chip: list[Options],
    packaging: Packaging,
    bound: int | None,
    *,
    tune: bool,
) -> Iterator[Compiled]:
    """With several chips, each file is named after its chip, and has a process of its own."""
    name, several = model.source.name, len(per_chip) > 1
    with scratch_folder() as scratch:
        edited, on_cpu = (model, ()) if bound is None else _with_bound(model, bound, scratch)
        for options in per_chip:
            tuning = tuned(model.source, options, _feed(model), model.dims) if tune else None
            options = parse_options(options.as_text() | dict(tuning.options if tuning else {}))
            options = replace(options, cpu_nodes=(*options.cpu_nodes, *on_cpu))
            soc = chip(options.soc_model).name if options.soc_model else ""
            out = model.out.with_stem(f"{model.out.stem}_{soc}") if several else model.out
            with progress.step(f"Compiling {name} for {soc}" if soc else f"Compiling {name}"):
                models = [edited._replace(out=out)]
                (result,) = compile_together(models, options, packaging, isolated=several)
            yield replace(result, tuning=tuning)


def _feed(model: ModelToCompile) -> Feed:
    return model.inputs or draw_inputs(read_outline(model.source)[0], model.dims)


def _with_bound(
    model: ModelToCompile, bound: int, scratch: Path
) -> tuple[ModelToCompile, tuple[str, ...]]:
    """The padded model, and the patterns of its nodes that must stay on the CPU."""
    from qnn_ep.compiler.padding.host import HOST_NODES
    from qnn_ep.tools.deploy.bounded import bounded
    from qnn_ep.tools.model.editing import simplified

    size = parse_value("bound", bound, integer("a size"))
    with progress.step(f"Padding {model.source.name} to its bound"):
        edited = bounded(simplified(model.source, model.dims, scratch), size, _feed(model))
    return model._replace(dims={}, edited=edited), (f"{HOST_NODES}*",)
