"""Checks this machine's libraries, driver and chip, and runs a few small graphs on it."""

from __future__ import annotations

import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Literal

import numpy as np
import onnx

from qnn_ep import _native
from qnn_ep.api import provider_of, session
from qnn_ep.backend.discovery import find_backend, find_system_library
from qnn_ep.backend.driver import missing_parts
from qnn_ep.backend.library import Library, load_library
from qnn_ep.errors import Error
from qnn_ep.ir import chips
from qnn_ep.ir.source.cpu import ORT_ERRORS, cpu_session
from qnn_ep.options import parse_options
from qnn_ep.tools.deploy.compile import fixed_dimensions
from qnn_ep.tools.measure.trial import deviations, timed_run
from qnn_ep.tools.model.inputs import draw_inputs, input_specs
from qnn_ep.tools.results import Result, table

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
    findings = tuple(_findings(options))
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


def _findings(options: dict[str, str]) -> Iterator[Finding]:
    given = parse_options(options)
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
    for name, is_float, make in _graphs():
        if is_float and not has_half:
            yield Finding(name, "skipped", "this chip has no half precision; see `qnn-ep quantize`")
        else:
            yield _run(name, make(), options)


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


def _model(body: str, **constants: object) -> bytes:
    header = '<ir_version: 10, opset_import: ["": 21]> check (float[1, 16, 16, 32] x) => (y)'
    model = onnx.parser.parse_model(f"{header} {{ {body} }}")
    arrays = (onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    model.graph.initializer.extend(arrays)
    return bytes(model.SerializeToString())


def _graphs() -> Iterator[tuple[str, bool, Callable[[], bytes]]]:
    """Each with whether it is in float."""
    steps = np.random.default_rng(0).integers(-100, 100, (16, 16, 3, 3), np.int8)
    kernel = {"steps": steps, "weight_step": np.float32(1 / 700)}
    for dtype in (np.uint8, np.uint16):
        most = int(np.iinfo(dtype).max)
        grid = {"step": np.float32(10 / most), "zero": dtype(most // 2)}
        name = f"{most.bit_length()}-bit convolution"
        yield name, False, partial(_model, _QUANTIZED, **kernel, **grid)
    body = "c = Conv<pads=[1, 1, 1, 1]>(x, k)  y = Relu(c)"
    yield "float convolution", True, partial(_model, body, k=steps.astype(np.float32) / 700)
    yield "float attention", True, partial(_model, _ATTENTION, gain=np.full(32, 0.2, np.float32))


def _run(name: str, model: bytes, options: dict[str, str]) -> Finding:
    """With no repair, which would hide what a report should show."""
    unaided = {**options, "verify": "off", "offload_graph_io_quantization": False}
    try:
        with warnings.catch_warnings(action="ignore"):
            opened = session(model, fixed_dimensions({}), **unaided)
            feed = draw_inputs(input_specs(opened))
            (error,) = deviations(
                timed_run(cpu_session(model), feed)[0], timed_run(opened, feed)[0]
            )
    except Exception as failure:
        if not isinstance(failure, Error) and not isinstance(failure, ORT_ERRORS):
            raise
        return Finding(name, "problem", " ".join(str(failure).split()))
    if refusals := provider_of(opened).refusals():
        return Finding(name, "problem", f"the NPU does not take {refusals[0]}; please report this")
    if error.sqnr_db < _LEAST_DB:
        return Finding(name, "problem", f"wrong, at {error.sqnr_db:.1f} dB; please report this")
    return Finding(name, "ok", f"{min(error.sqnr_db, 99):.0f} dB against the CPU provider")
