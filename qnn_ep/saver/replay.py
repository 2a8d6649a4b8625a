"""Replay a dump, in Python or as its C program."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qnn_ep._util import resources
from qnn_ep._util.files import atomic_write
from qnn_ep._util.scratch import scratch_folder
from qnn_ep.backend.discovery import find_backend
from qnn_ep.errors import InputError
from qnn_ep.ir import chips
from qnn_ep.ir.target import BACKEND_KINDS
from qnn_ep.saver import native, qualcomm, values
from qnn_ep.saver.engine import compile_program, run_engine
from qnn_ep.saver.outcome import Outcome
from qnn_ep.saver.reader import dump_folder, read_trace
from qnn_ep.saver.render import render
from qnn_ep.saver.trace import C_FILE, TRACE_FILE, Trace

Arrays = dict[str, NDArray[Any]]


def backends_for(trace: Trace, chosen: str | None) -> list[Path]:
    """The libraries to replay on. A path in the dump is never loaded."""
    if chosen:
        return [find_backend(chosen)]
    for library in trace.libraries:
        if library.backend_id not in BACKEND_KINDS:
            raise InputError(f"the dump was recorded on {library.kind}; name it with --backend")
    kinds = dict.fromkeys(library.kind for library in trace.libraries) or ["htp"]
    return [find_backend(kind) for kind in kinds]


def without_op_packages(trace: Trace) -> Trace:
    """Registering one would load code that the dump names."""
    calls = tuple(call for call in trace.calls if not call.package)
    left_out = (
        f"the op package {call.package[0]} (only --c loads it)"
        for call in trace.calls
        if call.package
    )
    return replace(trace, calls=calls, gaps=(*trace.gaps, *left_out))


def _feed_arguments(trace: Trace, inputs: Mapping[str, NDArray[Any]], scratch: Path) -> list[str]:
    tensors = dict.fromkeys(buffer.tensor for run in trace.runs for buffer in run.inputs)
    in_order = list(dict.fromkeys(tensor.name for tensor in tensors))
    by_position = {f"arr_{index}": name for index, name in enumerate(in_order)}
    arguments = []
    for index, (key, array) in enumerate(inputs.items()):
        name = key if key in in_order else by_position.get(key, key)
        named = [tensor for tensor in tensors if tensor.name == name]
        if not named:
            names = ", ".join(f"'{known}'" for known in in_order)
            raise InputError(f"the dump has no input '{name}'; it has {names or 'no runs'}")
        tensor = next((t for t in named if values.fits_shape(t, array.shape)), None)
        if tensor is None:
            raise InputError(
                f"the input '{name}' has shape {list(named[0].dims)}, not {list(array.shape)}"
            )
        path = scratch / f"input{index}.raw"
        path.write_bytes(values.to_bytes(tensor, array))
        arguments += ["--input", name, str(path)]
    return arguments


def saved_output(folder: Path, call: int, index: int) -> bytes | None:
    """What the engine's --out wrote for an output of a run."""
    path = folder / f"call{call}_output{index}.raw"
    return path.read_bytes() if path.exists() else None


def _collect_outputs(trace: Trace, folder: Path) -> Arrays:
    """The last value of each output by its name, and any earlier ones as NAME@0, NAME@1..."""
    history: dict[str, list[NDArray[Any]]] = {}
    for run in trace.runs:
        for index, output in enumerate(run.outputs):
            if (data := saved_output(folder, run.number, index)) is not None:
                history.setdefault(output.tensor.name, []).append(
                    values.to_array(output.tensor, data)
                )
    earlier = {
        f"{name}@{index}": array
        for name, arrays in history.items()
        for index, array in enumerate(arrays[:-1])
    }
    return earlier | {name: arrays[-1] for name, arrays in history.items()}


def _save_arrays(path: Path, arrays: Arrays, trace: Trace) -> None:
    # Not np.savez, which reserves some names for its own arguments.
    with atomic_write(path, [trace.params]) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            text = name.encode("utf-8", "replace").decode()
            with archive.open(f"{text}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def _recorder_environment(source: Path, destination: Path, backends: list[Path]) -> dict[str, str]:
    if destination.exists() and destination.samefile(source):
        raise InputError("--record needs another folder than the dump that is being replayed")
    if len(backends) > 1:
        raise InputError("the dump uses several backends; choose one to record with --backend")
    folder = native.clear_folder(destination)
    return {"QNN_EP_RECORD_BACKEND": str(backends[0]), "QNN_EP_RECORD_DIR": str(folder)}


def replay(
    folder: Path | str,
    *,
    backend: str | None = None,
    compiled: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    inputs: Mapping[str, NDArray[Any]] | None = None,
    out: Path | None = None,
    record: Path | None = None,
    soc_model: int | None = None,
    timeout: float | None = None,
) -> Outcome:
    """The arguments are those of `qnn-ep replay`. Only with `compiled` is the dump's code run."""
    folder = dump_folder(folder)
    with scratch_folder() as scratch:
        program, notes = None, []
        if compiled and qualcomm.is_qualcomm_dump(folder):
            trace = qualcomm.import_dump(folder, scratch, timeout)
            if soc_model is None and not resources.is_arm64():
                soc_model = chips.DEFAULT_ON_EMULATOR
            if soc_model:
                trace = qualcomm.with_soc(trace, soc_model)
                notes.append(f"Qualcomm's Saver records no SoC; HTP is given SoC {soc_model}")
        elif soc_model is not None:
            raise InputError("--soc-model is for dumps by Qualcomm's Saver; ours hold their SoC")
        elif compiled and (folder / C_FILE).is_file() and not (folder / TRACE_FILE).exists():
            if inputs or out:
                raise InputError(f"--inputs and --out need {folder / TRACE_FILE}, for the shapes")
            trace, program = Trace(folder, (), ()), compile_program(folder / C_FILE, scratch)
        else:
            trace = read_trace(folder)
            if not compiled:
                trace = without_op_packages(trace)
            elif (folder / C_FILE).is_file():
                program = compile_program(folder / C_FILE, scratch)
            else:  # The recording process did not live to write it.
                program = compile_program(render(trace, scratch)[-1], scratch)

        backends, environment = backends_for(trace, backend), {}
        arguments = _feed_arguments(trace, inputs or {}, scratch)
        for option, value in (("--rtol", rtol), ("--atol", atol), ("--out", out and scratch)):
            arguments += [] if value is None else [option, str(value)]
        if record:
            environment = _recorder_environment(folder, record.expanduser(), backends)
            backends = [native.recorder_path()]

        outcome = run_engine(
            trace,
            [*backends, *arguments],
            program=program,
            environment=environment,
            timeout=timeout,
        )
        outcome.notes += notes
        if inputs:
            outcome.notes.append("runs with other inputs than the recorded ones are not compared")
        if out:
            _save_arrays(out.expanduser(), _collect_outputs(trace, scratch), trace)
        if record:
            recorded = read_trace(environment["QNN_EP_RECORD_DIR"])
            if recorded.write_failed:
                raise InputError(f"the dump in {recorded.folder} is incomplete: a write failed")
            render(recorded)
            outcome.notes.append(f"recorded to {recorded.folder}")
        return outcome
