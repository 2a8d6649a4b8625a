"""Write traces that no client made: reduced ones, and the expected outputs of tests."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qnn_ep.errors import InputError
from qnn_ep.saver import native, values
from qnn_ep.saver.destination import render_dump
from qnn_ep.saver.reader import read_trace
from qnn_ep.saver.trace import CREATORS, Blob, Buffer, Call, Tensor, Trace


def _real(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def _append_expect(
    dump: native.Dump, call: int, index: int, data: bytes, rtol: float, atol: float
) -> None:
    tolerances = {"rtol": _real(rtol), "atol": _real(atol)}
    dump.append({"expect": call, "output": index, "values": dump.store(data), **tolerances})


def append_expected(
    dump: native.Dump, name: str, expected: ArrayLike, rtol: float, atol: float
) -> None:
    """Integers for a quantized output are stored values, and `atol` is then in steps."""
    array = np.asarray(expected)
    for run in reversed(read_trace(dump.folder).runs):
        for index, tensor in enumerate(output.tensor for output in run.outputs):
            if tensor.name != name:
                continue
            if array.size != math.prod(tensor.dims):
                raise InputError(f"the output '{name}' has shape {tensor.dims}, not {array.shape}")
            if array.dtype.kind != "f":
                array = values.to_real(tensor, array)
                atol = atol * values.scale_and_offset(tensor)[0] * (1 + 1e-9)
            return _append_expect(
                dump, run.number, index, array.astype("<f8").tobytes(), float(rtol), float(atol)
            )
    raise InputError(f"no recorded run has an output '{name}'")


class _Writer:
    def __init__(self, trace: Trace, dump: native.Dump) -> None:
        self._trace, self._dump = trace, dump
        self._numbers = {call.number: index for index, call in enumerate(trace.calls, 1)}
        self._created = {call.number: call.tensor for call in trace.calls if call.tensor}

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Blob):
            return self._dump.store(self._trace.read(value))
        if isinstance(value, Tensor) and value.of:
            same = value == self._created[value.of]
            return {"of": self._numbers[value.of], **({} if same else self._members(value, "of"))}
        if isinstance(value, Buffer):
            return self._members(value, "expected", "rtol", "atol")
        if isinstance(value, tuple):
            return [self._encode(item) for item in value]
        if isinstance(value, float):
            return _real(value)
        return self._members(value) if dataclasses.is_dataclass(value) else value

    def _members(self, record: Any, *left_out: str) -> dict[str, Any]:
        members = (
            (name, getattr(record, name)) for name in record.__slots__ if name not in left_out
        )
        return {name: self._encode(value) for name, value in members if value or value == ""}

    def write_call(self, call: Call) -> None:
        number = self._numbers[call.number]
        enter = {"enter": number, **self._members(call, "number", "status", "tensor", "outputs")}
        enter |= {kind: self._numbers[enter[kind]] for kind in CREATORS if kind in enter}
        if call.tensor:
            enter["tensor"] = self._members(call.tensor, "of")
        if call.outputs:
            enter["outputs"] = [self._encode(Buffer(o.tensor, o.size)) for o in call.outputs]
        self._dump.append(enter)
        if call.status is not None:
            leave: dict[str, Any] = {"leave": number, "status": call.status}
            if call.outputs:
                leave["outputs"] = [self._encode(output.data) for output in call.outputs]
            self._dump.append(leave)
        for index, output in enumerate(call.outputs):
            if output.expected:
                data = self._trace.read(output.expected)
                _append_expect(self._dump, number, index, data, output.rtol, output.atol)


def check_destination(trace: Trace, folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    if folder.exists() and folder.samefile(trace.folder):
        raise InputError(f"{folder} holds the dump that is being read; choose another folder")


def write_dump(trace: Trace, folder: Path) -> Trace:
    """Write `trace` as a whole dump, with its calls renumbered and only the data that it uses."""
    check_destination(trace, folder)
    dump = native.Dump.open(folder)
    try:
        for index, library in enumerate(trace.libraries):
            dump.append({"library": index, **dataclasses.asdict(library)})
        for options in trace.sessions:
            dump.append({"session": dict(options)})
        for gap in trace.gaps:
            dump.append({"gap": gap})
        writer = _Writer(trace, dump)
        for call in trace.calls:
            writer.write_call(call)
        dump.stop()
        render_dump(dump)
    finally:
        dump.release()
    return read_trace(dump.folder)
