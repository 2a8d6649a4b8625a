"""Compiles a model ahead of time, into one that any QNN provider can run."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from qnn_ep._util.files import is_special, put_in_place, refuse_overwriting
from qnn_ep._util.reference import is_from_onnxruntime
from qnn_ep._util.text import did_you_mean
from qnn_ep.api import provider_of, run, session
from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.errors import BackendError, InputError, QnnWarning
from qnn_ep.ir.tensor import Array
from qnn_ep.provider.context_reader import NOTES_KEY
from qnn_ep.tools.array_files import load_arrays
from qnn_ep.tools.inputs import InputSpec, draw_inputs, fit_inputs, input_specs, read_outline
from qnn_ep.tools.model_files import files_read, files_written_by

# A repair moves the edges of partitions, which can show another fault. That ends soon.
_MAX_ATTEMPTS = 5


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
    the model is checked and repaired on. The other keywords are provider options.
    """
    model, out = Path(model).expanduser(), Path(out).expanduser()
    if out.is_dir() or is_special(out):
        raise InputError(f"cannot write the compiled model over '{out}', which is no plain file")
    specs, has_external_data = read_outline(model)
    inputs = options.pop("inputs", None)
    given, sources = given_inputs(specs, inputs), list(files_read(model, inputs))
    refuse_overwriting([out, *files_written_by(options)], lambda: sources)
    dims = dimensions_of(specs, given) | dict(dims or {})
    check_dimensions(specs, dims)
    options = {key.strip().lower(): value for key, value in options.items()}
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent)
    except OSError as error:
        raise InputError(f"cannot write '{out}': {error.strerror}") from None
    with scratch:
        repairs: list[Repair] = []
        for attempt in range(_MAX_ATTEMPTS):
            # ONNX Runtime wants a suffix, and takes .ort for a format of its own.
            staged = Path(scratch.name, str(attempt), f"{out.stem}.onnx")
            staged.parent.mkdir()
            # What stays on the CPU may be too large for one file, as the original was.
            data_file = _free_name(out, sources) if has_external_data else ""
            settings = _writing(staged, dims, data_file, embed=embed, allow_cpu=allow_cpu)
            opened = session(model, settings, **options)
            provider = provider_of(opened)
            if not provider.nodes:
                reason = next(iter(provider.refusals()), "the model has no nodes")
                raise BackendError(f"the NPU takes no part of '{model}': {reason}")
            checked_on = _verify(opened, given)
            # A repair at run time is not in the file, so it is compiled again with those options.
            if not (late := [repair for node in provider.nodes for repair in node.repairs]):
                break
            repairs += late
            together = Repair("", [change for repair in late for change in repair.changes])
            repaired = together.applied_to(provider.options)
            options |= {key: getattr(repaired, key) for key in together.options}
            del opened  # Its graphs go before the next are compiled.
            shutil.rmtree(staged.parent)
        else:
            raise BackendError(f"'{model}' is still wrong after {len(repairs)} repairs: {late[0]}")
        state = provider.state()
        checked = {p.name: checked_on if p.check == "passed" else None for p in state.partitions}
        _note_checks(staged, checked, repairs)
        companions = sorted(f for f in staged.parent.iterdir() if f != staged and f.stat().st_size)
        files = [out.with_name(file.name) for file in companions]
        refuse_overwriting(files, lambda: sources)
        # The model goes last, so that it never names a file that is not there yet.
        for written, path in zip((*companions, staged), (*files, out), strict=True):
            put_in_place(written, path)
    return Compiled(
        (out, *files),
        state.soc_model,
        len(state.partitions),
        sum(len(partition.nodes) for partition in state.partitions),
        state.cpu_nodes,
        checked_on if all(checked.values()) else None,
        (*map(str, repairs), *state.repairs),
    )


def _free_name(out: Path, sources: Sequence[Path]) -> str:
    """For the weights that stay on the CPU. The original's own may have the first choice."""
    taken = {path.resolve() for path in sources}
    names = (f"{out.name}{'.cpu' * count}.data" for count in itertools.count())
    return next(name for name in names if out.with_name(name).resolve() not in taken)


def _writing(
    path: Path, dims: Mapping[str, int], data_file: str, *, embed: bool, allow_cpu: bool
) -> ort.SessionOptions:
    settings = fixed_dimensions(dims)
    for key, value in {
        "ep.context_enable": 1,
        "ep.context_embed_mode": int(embed),
        "ep.context_file_path": path,
        "session.disable_cpu_ep_fallback": int(not allow_cpu),
        "ep.context_model_external_initializers_file_name": data_file,
    }.items():
        settings.add_session_config_entry(key, str(value))
    return settings


def _verify(opened: ort.InferenceSession, given: Mapping[str, Array] | None) -> str | None:
    """Make the run that the self-check judges, and say on what."""
    if provider_of(opened).options.verify_mode == "off":
        return None
    try:
        run(opened, draw_inputs(input_specs(opened)) if given is None else given)
    except Exception as error:
        if not (is_from_onnxruntime(error) or isinstance(error, InputError | ValueError)):
            raise
        if given is not None:
            raise InputError(f"the model does not run on the inputs: {error}") from None
        message = f"the model is not checked, as it does not run on seeded inputs: {error}"
        warnings.warn(f"{message}; give inputs that suit it", QnnWarning, stacklevel=3)
        return None
    return "seeded inputs" if given is None else "given inputs"


def _note_checks(path: Path, checked: Mapping[str, str | None], repairs: Sequence[Repair]) -> None:
    import onnx

    model = onnx.load(path, format="protobuf", load_external_data=False)
    remedies = sorted({option for repair in repairs for option in repair.options})
    for node in (node for node in model.graph.node if node.op_type == "EPContext"):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        notes, name = json.loads(attributes["notes"].s), attributes["partition_name"].s.decode()
        notes[NOTES_KEY] |= {"checked_on": checked[name], "repaired_with": remedies}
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
