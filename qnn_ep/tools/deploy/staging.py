"""Compiles models into a folder, again and again until their check asks for no more changes."""

from __future__ import annotations

import itertools
import json
import shutil
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx

from qnn_ep._util import progress
from qnn_ep._util.text import some
from qnn_ep.backend.program import Estimated
from qnn_ep.compiler.padding.host import HOST_NODES
from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.errors import FALLBACK_IS_DISABLED, BackendError, Error, InputError, QnnWarning
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.ir.source.kinds import RANDOM
from qnn_ep.options import Options
from qnn_ep.provider.context.compatibility import METADATA_KEY
from qnn_ep.provider.context.reader import NOTES_KEY, SOURCE
from qnn_ep.provider.events import SessionState
from qnn_ep.tools.deploy.overflow_guards import with_guards
from qnn_ep.tools.deploy.records import Compiled, ModelToCompile, Packaging, total_of
from qnn_ep.tools.deploy.stock_provider import run_on_stock_provider
from qnn_ep.tools.measure.accuracy import worst_float_db
from qnn_ep.tools.measure.isolation import child_process
from qnn_ep.tools.measure.runners import Cpu, Npu
from qnn_ep.tools.model.editing import simplified
from qnn_ep.tools.model.files import files_read
from qnn_ep.tools.model.inputs import Feed, draw_inputs, input_specs, settings_for
from qnn_ep.tools.results import one_line

# A repair changes the partitions, which can uncover another fault, so compiling is repeated.
_MAX_ATTEMPTS = 5
_BAD_RUN: tuple[type[Exception], ...] = (*ORT_ERRORS, ValueError)
_MOST_ON_STOCK = 3  # Samples. The graphs are the same, so it only has to show that they run alike.
_ALIKE_DB = 25.0
_LEAST_IR_VERSION = 4  # Before it, all weights had to be listed as inputs.
_UNCHECKED = (
    "seeded values say nothing about overflow or lost digits on real data; give samples with "
    "--inputs"
)


class _Written(NamedTuple):
    state: SessionState
    compatibility: str
    runs: Sequence[tuple[Feed, Feed]]  # The first few that were checked, with our results.
    late: list[Repair]  # Made by the check, after the file had been written.
    limits: Mapping[str, Sequence[float]]  # Of the tensors that the guard would watch.
    is_on_device: bool
    estimate: Estimated | None


def staged_path(model: ModelToCompile, folder: Path) -> Path:
    """ONNX Runtime wants a suffix, and takes .ort for a format of its own."""
    return folder / f"{model.out.stem}.onnx"


def stage(
    models: Sequence[ModelToCompile], options: Options, packaging: Packaging, folder: Path
) -> list[Compiled]:
    repairs: list[Repair] = []
    may_guard = packaging.allow_cpu  # The guards are nodes on the CPU.
    for _ in range(_MAX_ATTEMPTS + 1):
        folder.mkdir()
        written = [_write(x, folder, options, packaging, is_last=x is models[-1]) for x in models]
        pairs = list(zip(models, written, strict=True))
        if late := [repair for each in written for repair in each.late]:
            repairs += late
            together = Repair("", [change for repair in late for change in repair.changes])
            options = together.applied_to(options)
        elif may_guard and any(each.limits for each in written):
            models = [_guarded(*pair, folder.with_suffix(f".{n}")) for n, pair in enumerate(pairs)]
            may_guard = False
        else:
            is_shared = packaging.share_weights and len(models) > 1
            results = [_result(*pair, folder, repairs) for pair in pairs]
            return [
                _on_stock_provider(result, *pair, folder, is_shared=is_shared)
                for result, pair in zip(results, pairs, strict=True)
            ]
        shutil.rmtree(folder)
    name = models[0].source
    raise BackendError(f"'{name}' is still wrong after {len(repairs)} repairs: {repairs[-1]}")


def _guarded(model: ModelToCompile, written: _Written, scratch: Path) -> ModelToCompile:
    if not written.limits:
        return model
    graph = simplified(model.edited or model.source, model.dims, scratch)
    limits = {name: ends for name, ends in written.limits.items() if name in graph.producers}
    labels = tuple(graph.producers[name].label for name in limits)
    return model._replace(edited=with_guards(graph, limits), guarded=labels) if limits else model


def _write(
    model: ModelToCompile, folder: Path, options: Options, packaging: Packaging, *, is_last: bool
) -> _Written:
    # What stays on the CPU may be too large for one file, as the original was.
    data_file = (
        _free_name(model.out, [*model.files, *model.also_read]) if model.has_external_data else ""
    )
    config = {
        "ep.context_enable": 1,
        "ep.context_file_path": staged_path(model, folder),
        "ep.context_embed_mode": int(packaging.embed),
        "ep.context_model_external_initializers_file_name": data_file,
        "ep.share_ep_contexts": int(packaging.share_weights),
        "ep.stop_share_ep_contexts": int(packaging.share_weights and is_last),
        "session.disable_cpu_ep_fallback": int(not (packaging.allow_cpu or model.has_host_nodes)),
    }
    if options.verify_mode == "auto":
        options = replace(options, verify="always")  # Every sample counts.
    options = model.options(options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "one model is compiled twice")  # See `_annotate`.
        npu = Npu(model.edited or model.source, options, settings_for(model.dims, config))
    provider = npu.provider
    if not provider.nodes:
        reason = next(iter(provider.refusals()), "the model has no nodes")
        raise BackendError(f"the NPU takes no part of '{model.source}': {reason}")
    if not packaging.allow_cpu and (left := _cpu_nodes(model, provider.state())):
        label, why = next(iter(left.items()))
        raise BackendError(f"{FALLBACK_IS_DISABLED}, but the NPU does not take '{label}': {why}")
    graphs = (variant for node in provider.nodes for variant in node.variants if variant.executable)
    estimate = total_of([variant.estimated for variant in graphs])
    runs = _verify(npu, model)
    late = [repair for node in provider.nodes for repair in node.repairs]
    limits = {name: x for node in provider.nodes for name, x in node.findings.limits.items()}
    is_on_device = provider.connection.backend.library.is_on_device
    state = provider.state()
    return _Written(state, provider.compatibility, runs, late, limits, is_on_device, estimate)


def _cpu_nodes(model: ModelToCompile, state: SessionState) -> dict[str, str]:
    own = (label for label in state.cpu_nodes if not label.startswith(HOST_NODES))
    return {label: model.unpadded.get(label, state.cpu_nodes[label]) for label in own}


def _verify(npu: Npu, model: ModelToCompile) -> list[tuple[Feed, Feed]]:
    """Makes the runs that the self-check judges."""
    if npu.provider.options.verify_mode == "off":
        return []
    if not model.samples:
        most = model.sizes.most if model.sizes and model.is_padded else {}
        specs = input_specs(npu.session)
        feed = draw_inputs(specs, {x: most[x] for spec in specs for x in spec.symbols if x in most})
        try:
            return [(feed, npu.infer(feed))]
        except _BAD_RUN as error:
            message = f"the model is not checked, as it does not run on seeded inputs: {error}"
            warnings.warn(f"{message}; give inputs that suit it", QnnWarning, stacklevel=3)
            return []
    runs = []
    for number, (label, load) in enumerate(model.samples.each):
        progress.advance(f"checking {model.out.name}, sample {number + 1} of {len(model.samples)}")
        try:
            run = (feed := load()), npu.infer(feed)
        except _BAD_RUN as error:
            raise InputError(f"the model does not run on {label}: {error}") from None
        runs += [run] * (number < _MOST_ON_STOCK)
    return runs


def _result(
    model: ModelToCompile, written: _Written, folder: Path, repairs: Sequence[Repair]
) -> Compiled:
    state, staged = written.state, staged_path(model, folder)
    is_seeded = model.is_seeded or not model.samples
    has_passed = written.runs and all(each.check == "passed" for each in state.partitions)
    checked_on = ("seeded inputs" if is_seeded else "given inputs") if has_passed else None
    _annotate(staged, model.source, written.compatibility, checked_on, repairs)
    companions = sorted({file.name for file in files_read(staged) if file != staged})
    notes = [*model.notes, *[_UNCHECKED] * bool(checked_on and not model.samples)]
    if written.limits and not model.guarded:
        names = some([f"'{name}'" for name in written.limits], 1)
        notes.append(f"{names} may overflow, and the file has no guard for that")
    return Compiled(
        (model.out, *(model.out.with_name(name) for name in companions)),
        state.soc_model,
        len(state.partitions),
        sum(len(partition.nodes) for partition in state.partitions),
        _cpu_nodes(model, state),
        checked_on,
        (*map(str, repairs), *state.repairs),
        sizes=model.sizes.described() if model.sizes else {},
        samples=max(len(model.samples), 1) if checked_on else 0,
        guarded=model.guarded,
        notes=tuple(notes),
        estimate=written.estimate,
    )


def _on_stock_provider(
    result: Compiled, model: ModelToCompile, written: _Written, folder: Path, *, is_shared: bool
) -> Compiled:
    """With what Qualcomm's provider makes of the file. Raises if that is not what was checked."""

    def not_run(why: str) -> Compiled:
        return replace(result, notes=(*result.notes, f"not run on Qualcomm's provider: {why}"))

    if not written.runs:
        return result
    if is_shared and not written.is_on_device:
        return not_run("the emulator cannot load shared weights; --no-share lets it")
    staged, feeds = staged_path(model, folder), [feed for feed, _ in written.runs]
    progress.advance(f"running {model.out.name} on Qualcomm's provider")
    try:
        with child_process() as child:
            theirs = child.call(run_on_stock_provider, staged, result.soc_model, feeds)
    except Error as error:
        return not_run(one_line(error))
    if any(node.op_type in RANDOM for node in _outline(staged).graph.node):
        return replace(
            result, notes=(*result.notes, "it runs on Qualcomm's provider, but is random")
        )
    alike = min(map(worst_float_db, (ours for _, ours in written.runs), theirs))
    if alike < _ALIKE_DB:
        raise BackendError(
            f"on Qualcomm's provider, '{model.out.name}' has only {alike:.1f} dB against the "
            "results that were checked"
        )
    cpu = Cpu(model.source if model.sizes or not model.edited else model.edited)
    return replace(result, stock_sqnr_db=min(map(worst_float_db, map(cpu.infer, feeds), theirs)))


def _free_name(out: Path, sources: Sequence[Path]) -> str:
    """A name for the file of weights that stay on the CPU, which none of the sources has."""
    taken = {path.resolve() for path in sources}
    names = (f"{out.name}{'.cpu' * count}.data" for count in itertools.count())
    return next(name for name in names if out.with_name(name).resolve() not in taken)


def _outline(path: Path) -> onnx.ModelProto:
    return onnx.load(path, format="protobuf", load_external_data=False)


def _annotate(
    path: Path, source: Path, compatibility: str, checked_on: str | None, repairs: Sequence[Repair]
) -> None:
    model = _outline(path)
    # ONNX Runtime writes its own newest versions, which its earlier releases refuse.
    model.ir_version = min(model.ir_version, max(_outline(source).ir_version, _LEAST_IR_VERSION))
    used = {"", *(node.domain for node in model.graph.node)}
    if not model.functions and not any(
        x.g.node for node in model.graph.node for x in node.attribute
    ):
        for unused in [each for each in model.opset_import if each.domain not in used]:
            model.opset_import.remove(unused)
    # ONNX Runtime has written it under our name. Qualcomm's provider looks under its own.
    model.metadata_props.add(key=METADATA_KEY.format(provider=SOURCE), value=compatibility)
    remedies = sorted({option for repair in repairs for option in repair.options})
    for node in (node for node in model.graph.node if node.op_type == "EPContext"):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        notes, name = json.loads(attributes["notes"].s), attributes["partition_name"].s.decode()
        notes[NOTES_KEY] |= {"checked_on": checked_on, "repaired_with": remedies}
        # Qualcomm's provider finds a shared graph by its node's name.
        if name.startswith(node.name):
            node.name = name
        attributes["notes"].s = json.dumps(notes).encode()
    path.write_bytes(model.SerializeToString())
