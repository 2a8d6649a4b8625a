"""Checks this machine's libraries, driver and chip, and runs a few small graphs on it."""

from __future__ import annotations

import platform
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal

import numpy as np

from qnn_ep import _native
from qnn_ep.backend.discovery import find_backend, find_system_library
from qnn_ep.backend.driver import missing_parts
from qnn_ep.backend.library import Library, load_library
from qnn_ep.errors import Error
from qnn_ep.ir import chips
from qnn_ep.ir.source.cpu import KNOWN_ERRORS
from qnn_ep.options import Options, parse_options
from qnn_ep.tools.measure.accuracy import compare
from qnn_ep.tools.measure.runners import Cpu, Npu
from qnn_ep.tools.model.editing import model_from_text
from qnn_ep.tools.model.inputs import draw_inputs, input_specs, settings_for
from qnn_ep.tools.results import Result, one_line, table

_LEAST_DB = 30.0
_QUANTIZED = """
    q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
    k = DequantizeLinear(steps, weight_step)  c = Conv<pads=[1, 1, 1, 1]>(d, k)
    r = QuantizeLinear(c, step, zero)  y = DequantizeLinear(r, step, zero)
"""
_ATTENTION = """
    n = LayerNormalization(x, gain)  t = Transpose<perm=[0, 1, 3, 2]>(n)  s = MatMul(x, t)
    p = Softmax(s)  y = MatMul(p, x)
"""


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    status: Literal["ok", "problem", "skipped"]
    detail: str  # For a problem, what to mend.


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    ok: bool
    system: str
    versions: dict[str, str | None]
    findings: tuple[Finding, ...]

    def _lines(self, everything: bool) -> Iterator[str]:
        yield self.system
        yield ", ".join(f"{name} {number or 'missing'}" for name, number in self.versions.items())
        rows = [(each.check, each.status, each.detail) for each in self.findings]
        yield from table(("Check", "Result", ""), rows, 0)
        yield "All is well." if self.ok else "Mend the first problem, and run this again."


def diagnose(options: dict[str, str]) -> Diagnosis:
    """`options` are provider options, such as `backend_path`."""
    findings = tuple(_findings(parse_options(options)))
    versions = {"Python": platform.python_version(), "qnn-ep": _native.VERSION}
    packages = {
        name: _version(name) for name in ("onnxruntime", "onnxruntime-qnn", "onnx", "numpy")
    }
    system = f"{platform.platform()}, {platform.machine()}; {sys.version.partition('[')[2][:-1]}"
    ok = all(each.status != "problem" for each in findings)
    return Diagnosis(ok, system, versions | packages, findings)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _findings(given: Options) -> Iterator[Finding]:
    try:
        library = load_library(find_backend(given.backend_path or given.backend_type or "htp"))
        system = find_system_library(library.path)
    except Error as error:
        yield Finding("libraries", "problem", f"{error}; `pip install onnxruntime-qnn` has them")
        return
    api = ".".join(map(str, library.native.api_version))
    detail = f"QNN {library.native.build_id}, API {api}: {library.path}, {system.name}"
    yield Finding("libraries", "ok", detail)
    yield from (hardware := list(_hardware(library)))
    if any(each.status == "problem" for each in hardware):
        yield Finding("graphs", "skipped", "the NPU cannot be reached")
        return
    emulated = chips.chip(given.soc_model or chips.EMULATED_BY_ARCHITECTURE[given.htp_arch])
    has_half = (library.chip or emulated).has_half
    for name, is_float, model in _graphs():
        if is_float and not has_half:
            yield Finding(name, "skipped", "this chip has no half precision; see `qnn-ep quantize`")
        else:
            yield _run(name, model, given)


def _hardware(library: Library) -> Iterator[Finding]:
    if not library.is_on_device:
        what = "Qualcomm's emulator" if library.kind == "htp" else f"the {library.kind} backend"
        yield Finding("chip", "ok", f"none: this is {what}, whose speed says nothing of an NPU")
        return
    if found := library.chip:
        name = " / ".join((*found.products, found.name))
        yield Finding(
            "chip", "ok", f"{name}, HTP v{found.architecture}, {found.vtcm_mb} MB of VTCM"
        )
    else:
        yield Finding("chip", "problem", "QNN knows no NPU here; upgrade onnxruntime-qnn")
    problems = list(missing_parts(library.path, found.architecture if found else 0))
    yield from (Finding("driver", "problem", problem) for problem in problems)
    if not problems:
        yield Finding("driver", "ok", "no file is missing")


def _model(body: str, **constants: Any) -> bytes:
    header = '<ir_version: 10, opset_import: ["": 21]> check (float[1, 16, 16, 32] x) => (y)'
    return model_from_text(f"{header} {{ {body} }}", constants)


def _graphs() -> Iterator[tuple[str, bool, bytes]]:
    """Their names, whether they compute in float, and the models."""
    steps = np.random.default_rng(0).integers(-100, 100, (16, 16, 3, 3), np.int8)
    kernel = {"steps": steps, "weight_step": np.float32(1 / 700)}
    for dtype in (np.uint8, np.uint16):
        most = int(np.iinfo(dtype).max)
        grid = {"step": np.float32(10 / most), "zero": dtype(most // 2)}
        name = f"{most.bit_length()}-bit convolution"
        yield name, False, _model(_QUANTIZED, **kernel, **grid)
    body = "c = Conv<pads=[1, 1, 1, 1]>(x, k)  y = Relu(c)"
    yield "float convolution", True, _model(body, k=steps.astype(np.float32) / 700)
    yield "float attention", True, _model(_ATTENTION, gain=np.full(32, 0.2, np.float32))


def _run(name: str, model: bytes, options: Options) -> Finding:
    """The self-check is off, because its repairs would hide a fault that should be reported."""
    unaided = replace(options, verify="off", offload_graph_io_quantization=False)
    try:
        with warnings.catch_warnings(action="ignore"):
            npu = Npu(model, unaided, settings_for())
            sqnr_db = compare(Cpu(model), npu, [draw_inputs(input_specs(npu.session))]).worst_db
    except KNOWN_ERRORS as failure:
        return Finding(name, "problem", one_line(failure))
    if refusals := npu.provider.refusals():
        return Finding(name, "problem", f"the NPU does not take {refusals[0]}; please report this")
    if sqnr_db < _LEAST_DB:
        return Finding(name, "problem", f"wrong, at {sqnr_db:.1f} dB; please report this")
    return Finding(name, "ok", f"{min(sqnr_db, 99):.0f} dB against the CPU provider")
