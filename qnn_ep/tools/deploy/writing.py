"""Writes compiled models: checked and repaired in a hidden folder, then moved into place."""

from __future__ import annotations

import itertools
import json
import shutil
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qnn_ep._util.files import is_special, put_in_place, refuse_overwriting
from qnn_ep._util.scratch import scratch_folder
from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.errors import BackendError, InputError, QnnWarning
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.options import Options
from qnn_ep.provider.context.compatibility import METADATA_KEY
from qnn_ep.provider.context.reader import NOTES_KEY, SOURCE
from qnn_ep.provider.events import SessionState
from qnn_ep.tools.measure.isolation import child_process
from qnn_ep.tools.measure.runners import Npu
from qnn_ep.tools.model.files import EditedModel, files_read, files_written_by
from qnn_ep.tools.model.inputs import Feed, draw_inputs, input_specs, settings_for

if TYPE_CHECKING:
    from qnn_ep.tools.deploy.tuning import Tuning

# A repair changes the partitions, which can uncover another fault, so compiling is repeated.
_MAX_ATTEMPTS = 5
_BAD_RUN: tuple[type[Exception], ...] = (*ORT_ERRORS, ValueError)


@dataclass(frozen=True, slots=True)
class Compiled:
    files: tuple[Path, ...]  # The model, then the files that must stay beside it.
    soc_model: int
    partitions: int
    backend_nodes: int
    cpu_nodes: Mapping[str, str]  # Each with its reason.
    checked_on: str | None = None  # None unless every partition passed the self-check.
    repairs: tuple[str, ...] = ()
    tuning: Tuning | None = None
    others: tuple[Compiled, ...] = ()  # The further models, if one call wrote several.


class ModelToCompile(NamedTuple):
    """One model at one set of sizes."""

    source: Path
    out: Path
    dims: Mapping[str, int]
    inputs: Feed | None
    files: Sequence[Path]  # The model's. What is written is no more readable than they are.
    also_read: Sequence[Path]  # Other files that must not be written over.
    has_external_data: bool
    edited: EditedModel | None = None  # Compiled in the model's place.


class Packaging(NamedTuple):
    embed: bool
    allow_cpu: bool
    share_weights: bool


class _Written(NamedTuple):
    state: SessionState
    compatibility: str
    checked_on: str | None
    late: list[Repair]  # Made by the check, after the file had been written.


def compile_together(
    models: Sequence[ModelToCompile],
    options: Options,
    packaging: Packaging,
    *,
    isolated: bool = False,
) -> list[Compiled]:
    """Into one folder: either all are written, or none. `isolated` uses a child process."""
    first, read = models[0].out, [path for x in models for path in (*x.files, *x.also_read)]
    for out in (x.out for x in models if x.out.is_dir() or is_special(x.out)):
        raise InputError(f"cannot write the compiled model over '{out}', which is no plain file")
    refuse_overwriting([*(x.out for x in models), *files_written_by(options)], lambda: read)
    with ExitStack() as stack:
        try:
            first.parent.mkdir(parents=True, exist_ok=True)
            folder = stack.enter_context(scratch_folder(beside=first)) / "staged"
        except OSError as error:
            raise InputError(f"cannot write '{first}': {error.strerror}") from None
        if isolated:
            child = stack.enter_context(child_process())
            results = child.call(_stage, models, options, packaging, folder)
        else:
            results = _stage(models, options, packaging, folder)
        companions = dict.fromkeys(file for result in results for file in result.files[1:])
        refuse_overwriting(companions, lambda: read)
        # The models go last, so that none ever names a file that is not there yet.
        for path in companions:
            put_in_place(folder / path.name, path, models[0].files)
        for model in models:
            put_in_place(_staged(model, folder), model.out, model.files)
    return results


def _staged(model: ModelToCompile, folder: Path) -> Path:
    """ONNX Runtime wants a suffix, and takes .ort for a format of its own."""
    return folder / f"{model.out.stem}.onnx"


def _stage(
    models: Sequence[ModelToCompile], options: Options, packaging: Packaging, folder: Path
) -> list[Compiled]:
    repairs: list[Repair] = []
    for _ in range(_MAX_ATTEMPTS):
        folder.mkdir()
        written = [_write(x, folder, options, packaging, is_last=x is models[-1]) for x in models]
        if not (late := [repair for each in written for repair in each.late]):
            return [_result(*each, folder, repairs) for each in zip(models, written, strict=True)]
        repairs += late
        together = Repair("", [change for repair in late for change in repair.changes])
        options = together.applied_to(options)
        shutil.rmtree(folder)
    name = models[0].source
    raise BackendError(f"'{name}' is still wrong after {len(repairs)} repairs: {late[0]}")


def _write(
    model: ModelToCompile, folder: Path, options: Options, packaging: Packaging, *, is_last: bool
) -> _Written:
    # What stays on the CPU may be too large for one file, as the original was.
    data_file = (
        _free_name(model.out, [*model.files, *model.also_read]) if model.has_external_data else ""
    )
    config = {
        "ep.context_enable": 1,
        "ep.context_file_path": _staged(model, folder),
        "ep.context_embed_mode": int(packaging.embed),
        "ep.context_model_external_initializers_file_name": data_file,
        "ep.share_ep_contexts": int(packaging.share_weights),
        "ep.stop_share_ep_contexts": int(packaging.share_weights and is_last),
        "session.disable_cpu_ep_fallback": int(not packaging.allow_cpu),
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "one model is compiled twice")  # See `_annotate`.
        npu = Npu(model.edited or model.source, options, settings_for(model.dims, config))
    provider = npu.provider
    if not provider.nodes:
        reason = next(iter(provider.refusals()), "the model has no nodes")
        raise BackendError(f"the NPU takes no part of '{model.source}': {reason}")
    checked_on = _verify(npu, model.inputs)
    late = [repair for node in provider.nodes for repair in node.repairs]
    return _Written(provider.state(), provider.compatibility, checked_on, late)


def _result(
    model: ModelToCompile, written: _Written, folder: Path, repairs: Sequence[Repair]
) -> Compiled:
    state, staged = written.state, _staged(model, folder)
    checks = [written.checked_on if p.check == "passed" else None for p in state.partitions]
    checked_on = written.checked_on if all(checks) else None
    _annotate(staged, written.compatibility, checked_on, repairs)
    companions = sorted({file.name for file in files_read(staged) if file != staged})
    return Compiled(
        (model.out, *(model.out.with_name(name) for name in companions)),
        state.soc_model,
        len(state.partitions),
        sum(len(partition.nodes) for partition in state.partitions),
        state.cpu_nodes,
        checked_on,
        (*map(str, repairs), *state.repairs),
    )


def _free_name(out: Path, sources: Sequence[Path]) -> str:
    """A name for the file of weights that stay on the CPU, which none of the sources has."""
    taken = {path.resolve() for path in sources}
    names = (f"{out.name}{'.cpu' * count}.data" for count in itertools.count())
    return next(name for name in names if out.with_name(name).resolve() not in taken)


def _verify(npu: Npu, given: Feed | None) -> str | None:
    """Make the run that the self-check judges, and say on what."""
    if npu.provider.options.verify_mode == "off":
        return None
    try:
        npu.infer(draw_inputs(input_specs(npu.session)) if given is None else given)
    except _BAD_RUN as error:
        if given is not None:
            raise InputError(f"the model does not run on the inputs: {error}") from None
        message = f"the model is not checked, as it does not run on seeded inputs: {error}"
        warnings.warn(f"{message}; give inputs that suit it", QnnWarning, stacklevel=3)
        return None
    return "seeded inputs" if given is None else "given inputs"


def _annotate(
    path: Path, compatibility: str, checked_on: str | None, repairs: Sequence[Repair]
) -> None:
    import onnx

    model = onnx.load(path, format="protobuf", load_external_data=False)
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
