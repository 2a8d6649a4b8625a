"""Dumps by Qualcomm's Saver, which exist only as C: run one, and record the calls that it makes."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from qnn_ep.errors import InputError
from qnn_ep.saver import native
from qnn_ep.saver.engine import compile_program, run_child
from qnn_ep.saver.outcome import describe_exit
from qnn_ep.saver.reader import read_trace
from qnn_ep.saver.render import header_text
from qnn_ep.saver.trace import C_FILE, PARAMS_FILE, Config, Trace

_HEADER = "QnnInterface.h"
_SOC_OPTION = 0
_UNLIMITED = str(2**63)


def is_qualcomm_dump(folder: Path) -> bool:
    source = folder / C_FILE
    if not source.is_file():
        return False
    with source.open("rb") as file:
        return f'\n#include "{_HEADER}"'.encode() in file.read(4096)


def import_dump(folder: Path, scratch: Path, timeout: float | None) -> Trace:
    """Compile and run the C file, which may do anything, on a backend that computes nothing."""
    if not (folder / PARAMS_FILE).is_file():
        raise InputError(f"{folder / PARAMS_FILE} does not exist")
    (scratch / _HEADER).write_text(header_text(_HEADER), encoding="utf-8")
    program = compile_program(folder / C_FILE, scratch, f"-I{scratch}")
    environment = {
        "QNN_EP_RECORDER": str(native.recorder_path()),
        "QNN_EP_RECORD_BACKEND": "none",
        "QNN_EP_RECORD_DIR": str(scratch / "calls"),
        "QNN_EP_RECORD_MAX_RUNS": _UNLIMITED,
        "QNN_EP_RECORD_MAX_BYTES": _UNLIMITED,
    }
    # --logging makes it create a log, through which the backend can later give its reasons.
    status, printed = run_child(
        [program, "--logging", "error"], environment=environment, folder=folder, timeout=timeout
    )
    if status != 0:
        ending = "a timeout" if status is None else printed or describe_exit(status)
        raise InputError(f"the program in {folder} did not finish: {ending}")
    return replace(read_trace(scratch / "calls"), gaps=())


def with_soc(trace: Trace, soc_model: int) -> Trace:
    """Put back the SoC, which Qualcomm's Saver leaves out."""
    # The SoC is given twice, since releases of HTP read it at different offsets.
    configs = (Config(0, custom=(_SOC_OPTION, soc_model, soc_model)),)
    calls = (
        replace(call, configs=configs)
        if call.function == "deviceCreate" and not call.configs
        else call
        for call in trace.calls
    )
    return replace(trace, calls=tuple(calls))
