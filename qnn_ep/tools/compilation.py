"""Compiles a model ahead of time, into one that any QNN provider can run."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from qnn_ep._util.files import check_readable
from qnn_ep._util.text import did_you_mean
from qnn_ep.api import provider_of, session
from qnn_ep.errors import BackendError, InputError
from qnn_ep.ir.source import DTYPES
from qnn_ep.tools.inputs import InputSpec


@dataclass(frozen=True, slots=True)
class Compiled:
    files: tuple[Path, ...]  # The model, then the files that must stay beside it.
    soc_model: int
    partitions: int
    backend_nodes: int
    cpu_nodes: Mapping[str, str]  # Each with its reason.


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

    `dims` fixes the symbolic dimensions. The other keywords are provider options.
    """
    model, out = Path(model).expanduser(), Path(out).expanduser()
    if out.is_dir() or out.resolve() == model.resolve():
        raise InputError(f"cannot write the compiled model over '{out}'")
    inputs, has_external_data = read_outline(model)
    check_dimensions(inputs, dims or {})
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent)
    except OSError as error:
        raise InputError(f"cannot write '{out}': {error.strerror}") from None
    with scratch:
        staged = Path(scratch.name, out.name)
        settings = fixed_dimensions(dims)
        for key, value in {
            "ep.context_enable": 1,
            "ep.context_embed_mode": int(embed),
            "ep.context_file_path": staged,
            "session.disable_cpu_ep_fallback": int(not allow_cpu),
            # What stays on the CPU may be too large for one file, as the original was.
            "ep.context_model_external_initializers_file_name": f"{out.name}.data"
            * has_external_data,
        }.items():
            settings.add_session_config_entry(key, str(value))
        opened = session(model, settings, **options)
        provider = provider_of(opened)
        state = provider.state()
        if not state.partitions:
            reason = next(iter(provider.refusals()), "the model has no nodes")
            raise BackendError(f"the NPU takes no part of '{model}': {reason}")
        del opened
        companions = sorted(f for f in staged.parent.iterdir() if f != staged and f.stat().st_size)
        # The model goes last, so that it never names a file that is not there yet.
        files = [file.replace(out.with_name(file.name)) for file in (*companions, staged)]
    nodes = sum(len(partition.nodes) for partition in state.partitions)
    return Compiled(
        (out, *files[:-1]), state.soc_model, len(state.partitions), nodes, state.cpu_nodes
    )


def read_outline(model: Path) -> tuple[list[InputSpec], bool]:
    """The inputs, and whether the model has external data."""
    import onnx

    check_readable(model, "model")
    try:
        graph = onnx.load(model, format="protobuf", load_external_data=False).graph
    except Exception as error:  # Protobuf raises its own kinds.
        raise InputError(f"'{model}' is not an ONNX model: {error}") from None
    constants = {tensor.name for tensor in graph.initializer}
    specs = [
        InputSpec(
            info.name,
            DTYPES.get(info.type.tensor_type.elem_type, DTYPES[1]),
            tuple(
                dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
                for dim in info.type.tensor_type.shape.dim
            ),
        )
        for info in graph.input
        if info.name not in constants
    ]
    return specs, any(tensor.external_data for tensor in graph.initializer)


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
