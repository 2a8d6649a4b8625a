"""Compiles a model ahead of time, into one that any QNN provider can run."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort

from qnn_ep._util.files import is_special, put_in_place, refuse_overwriting
from qnn_ep._util.text import did_you_mean
from qnn_ep.api import provider_of, run, session
from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.errors import BackendError, InputError, QnnWarning
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.ir.tensor import Array
from qnn_ep.options import Options, integer, parse_options, parse_value
from qnn_ep.provider.context.compatibility import METADATA_KEY
from qnn_ep.provider.context.reader import NOTES_KEY, SOURCE
from qnn_ep.provider.events import SessionState
from qnn_ep.tools.model.array_files import load_arrays
from qnn_ep.tools.model.files import files_read, files_written_by
from qnn_ep.tools.model.inputs import InputSpec, draw_inputs, fit_inputs, input_specs, read_outline

# A repair moves the edges of partitions, which can show another fault. That ends soon.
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


def fixed_dimensions(dims: Mapping[str, int] | None) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    for name, size in (dims or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    return options


def compile_model(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dims: Mapping[str, int] | None = None,
    embed: bool = False,
    allow_cpu: bool = True,
    **options: object,
) -> Compiled:
    """Write `model` as an EPContext model at `out`, replacing it only if all goes well.

    `dims` fixes the symbolic dimensions. The keyword `inputs` gives the arrays, or their file, that
    the model is checked and repaired on, and `bound` the most for a size that depends on data. The
    other keywords are provider options.
    """
    inputs, model = options.pop("inputs", None), Path(model).expanduser()
    job = Job.of(model, Path(out).expanduser(), dims or {}, inputs)
    with tempfile.TemporaryDirectory() as scratch:
        if (bound := options.pop("bound", None)) is not None:
            size = parse_value("bound", bound, integer("a size"))
            job, options = _with_bound(job, options, size, Path(scratch))
        return compile_together([job], options, embed=embed, allow_cpu=allow_cpu)[0]


def _with_bound(
    job: Job, options: Mapping[str, object], bound: int, scratch: Path
) -> tuple[Job, dict[str, object]]:
    from qnn_ep.compiler.padding.standalone import HOST_NODES
    from qnn_ep.tools.deploy.bounded import bounded
    from qnn_ep.tools.model.editing import simplified

    feed = job.inputs or draw_inputs(read_outline(job.model)[0], job.dims)
    model = bounded(simplified(job.model, job.dims, scratch), bound, feed)
    options = {key.strip().lower(): value for key, value in options.items()}
    on_cpu = *parse_options(options).cpu_nodes, f"{HOST_NODES}*"
    edited = replace(job, dims={}, edited=(model.SerializeToString(), scratch))
    return edited, options | {"cpu_nodes": on_cpu}


@dataclass(frozen=True)
class Job:
    """One model at one set of sizes."""

    model: Path
    out: Path
    dims: Mapping[str, int]
    inputs: Mapping[str, Array] | None
    sources: tuple[Path, ...]  # The files that must not be written over.
    has_external_data: bool
    edited: tuple[bytes, Path] | None = None  # Compiled in its place, with its weights' folder.

    @classmethod
    def of(cls, model: Path, out: Path, dims: Mapping[str, int], inputs: Any = None) -> Job:
        specs, has_external_data = read_outline(model)
        given = given_inputs(specs, inputs)
        dims = dimensions_of(specs, given) | dict(dims)
        check_dimensions(specs, dims)
        return cls(model, out, dims, given, tuple(files_read(model, inputs)), has_external_data)


class _Written(NamedTuple):
    state: SessionState
    options: Options
    compatibility: str
    checked_on: str | None
    late: list[Repair]  # Made in the run, and so not in the file.


def compile_together(
    jobs: Sequence[Job],
    options: Mapping[str, object],
    *,
    embed: bool = False,
    allow_cpu: bool = True,
    shares_weights: bool = False,
) -> list[Compiled]:
    """Into one folder. Either all are written, or none."""
    first, sources = jobs[0].out, [path for job in jobs for path in job.sources]
    for out in (job.out for job in jobs if job.out.is_dir() or is_special(job.out)):
        raise InputError(f"cannot write the compiled model over '{out}', which is no plain file")
    refuse_overwriting([*(job.out for job in jobs), *files_written_by(options)], lambda: sources)
    options = {key.strip().lower(): value for key, value in options.items()}
    config = {
        "ep.context_embed_mode": int(embed),
        "ep.share_ep_contexts": int(shares_weights),
        "session.disable_cpu_ep_fallback": int(not allow_cpu),
    }
    try:
        first.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=f".{first.name}.", dir=first.parent)
    except OSError as error:
        raise InputError(f"cannot write '{first}': {error.strerror}") from None
    with scratch:
        repairs: list[Repair] = []
        for attempt in range(_MAX_ATTEMPTS):
            folder = Path(scratch.name, str(attempt))
            folder.mkdir()
            # ONNX Runtime wants a suffix, and takes .ort for a format of its own.
            staged = [folder / f"{job.out.stem}.onnx" for job in jobs]
            written = [
                _write(job, path, options, config, is_last=shares_weights and job is jobs[-1])
                for job, path in zip(jobs, staged, strict=True)
            ]
            if not (late := [repair for each in written for repair in each.late]):
                break
            repairs += late
            together = Repair("", [change for repair in late for change in repair.changes])
            repaired = together.applied_to(written[0].options)
            options |= {key: getattr(repaired, key) for key in together.options}
            shutil.rmtree(folder)
        else:
            model = jobs[0].model
            raise BackendError(f"'{model}' is still wrong after {len(repairs)} repairs: {late[0]}")
        results = [_result(*each, repairs) for each in zip(jobs, staged, written, strict=True)]
        companions = dict.fromkeys(file for result in results for file in result.files[1:])
        refuse_overwriting(companions, lambda: sources)
        # The models go last, so that none ever names a file that is not there yet.
        for path in companions:
            put_in_place(folder / path.name, path)
        for job, path in zip(jobs, staged, strict=True):
            put_in_place(path, job.out)
    return results


def _write(
    job: Job,
    path: Path,
    options: Mapping[str, object],
    config: Mapping[str, object],
    *,
    is_last: bool,
) -> _Written:
    settings, (source, folder) = fixed_dimensions(job.dims), job.edited or (job.model, None)
    # What stays on the CPU may be too large for one file, as the original was.
    data_file = _free_name(job.out, job.sources) if job.has_external_data else ""
    for key, value in {
        **config,
        "ep.context_enable": 1,
        "ep.context_file_path": path,
        "ep.stop_share_ep_contexts": int(is_last),
        "ep.context_model_external_initializers_file_name": data_file,
        **({"session.model_external_initializers_file_folder_path": folder} if folder else {}),
    }.items():
        settings.add_session_config_entry(key, str(value))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "one model is compiled twice")  # See `_annotate`.
        opened = session(source, settings, **options)
    provider = provider_of(opened)
    if not provider.nodes:
        reason = next(iter(provider.refusals()), "the model has no nodes")
        raise BackendError(f"the NPU takes no part of '{job.model}': {reason}")
    checked_on = _verify(opened, job.inputs)
    late = [repair for node in provider.nodes for repair in node.repairs]
    return _Written(provider.state(), provider.options, provider.compatibility, checked_on, late)


def _result(job: Job, staged: Path, written: _Written, repairs: Sequence[Repair]) -> Compiled:
    state = written.state
    checks = [written.checked_on if p.check == "passed" else None for p in state.partitions]
    checked_on = written.checked_on if all(checks) else None
    _annotate(staged, written.compatibility, checked_on, repairs)
    companions = sorted({file.name for file in files_read(staged) if file != staged})
    return Compiled(
        (job.out, *(job.out.with_name(name) for name in companions)),
        state.soc_model,
        len(state.partitions),
        sum(len(partition.nodes) for partition in state.partitions),
        state.cpu_nodes,
        checked_on,
        (*map(str, repairs), *state.repairs),
    )


def _free_name(out: Path, sources: Sequence[Path]) -> str:
    """For the weights that stay on the CPU. The original's own may have the first choice."""
    taken = {path.resolve() for path in sources}
    names = (f"{out.name}{'.cpu' * count}.data" for count in itertools.count())
    return next(name for name in names if out.with_name(name).resolve() not in taken)


def _verify(opened: ort.InferenceSession, given: Mapping[str, Array] | None) -> str | None:
    """Make the run that the self-check judges, and say on what."""
    if provider_of(opened).options.verify_mode == "off":
        return None
    try:
        run(opened, draw_inputs(input_specs(opened)) if given is None else given)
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
        if name.startswith(
            node.name
        ):  # Qualcomm's provider finds a shared graph by its node's name.
            node.name = name
        attributes["notes"].s = json.dumps(notes).encode()
    path.write_bytes(model.SerializeToString())


def given_inputs(specs: Sequence[InputSpec], inputs: Any) -> dict[str, Array] | None:
    if inputs is None:
        return None
    return fit_inputs(
        specs, load_arrays(inputs) if isinstance(inputs, str | os.PathLike) else inputs
    )


def dimensions_of(specs: Sequence[InputSpec], feed: Mapping[str, Array] | None) -> dict[str, int]:
    sizes = (pair for s in specs if feed for pair in zip(s.shape, feed[s.name].shape, strict=False))
    return {symbol: size for symbol, size in sizes if isinstance(symbol, str) and symbol}


def check_dimensions(specs: list[InputSpec], dims: Mapping[str, int]) -> None:
    symbols = dict.fromkeys(size for spec in specs for size in spec.shape if isinstance(size, str))
    for name in dims.keys() - symbols.keys():
        raise InputError(f"the model has no dimension '{name}'{did_you_mean(name, symbols)}")
    if "" in symbols:
        name = next(spec.name for spec in specs if "" in spec.shape)
        raise InputError(
            f"the input '{name}' has an open dimension with no name; fix it first, as with "
            "`python -m onnxruntime.tools.make_dynamic_shape_fixed --input_name`"
        )
    if missing := [name for name in symbols if name not in dims]:
        flags = " ".join(f"--dim {name}=SIZE" for name in missing)
        raise InputError(f"a compiled model needs fixed shapes; add {flags}")
