"""Tensors, ops and calls as short text."""

from __future__ import annotations

import struct

from qnn_ep.backend.status import status_name
from qnn_ep.ir.chips import chip
from qnn_ep.ir.target import BACKEND_IDS
from qnn_ep.saver import values
from qnn_ep.saver.trace import CREATORS, Call, Config, Op, Param, Tensor, Trace

_VALUES_SHOWN = 12
_ROLES = {0: "input", 1: "output", 3: "internal", 4: "constant", 5: "absent"}


def tensor_text(tensor: Tensor) -> str:
    dims = ",".join(map(str, tensor.dims))
    text = f"'{tensor.name}' {values.type_name(tensor.data_type)}[{dims}]"
    encoding = tensor.quantization
    if encoding and encoding.scale:
        return f"{text} scale {encoding.scale:.6g} zero {-encoding.offset}"
    if encoding and encoding.scales:
        how = "by block" if encoding.encoding >= 4 else f"along axis {encoding.axis}"
        return f"{text} scaled {how}"
    return text


def _param_text(trace: Trace, param: Param) -> str:
    if param.text is not None:
        return repr(param.text)
    if not param.tensor:
        stored = struct.pack("<Q", param.bits)
        return str(values.to_array(Tensor("", 0, param.data_type, (0,)), stored)[0])
    data = param.tensor.data
    if data and data.size <= _VALUES_SHOWN * values.dtype_of(param.tensor.data_type).itemsize:
        return str(values.to_array(param.tensor, trace.read(data)).tolist())
    return tensor_text(param.tensor)


def op_text(trace: Trace, op: Op) -> str:
    arguments = [tensor_text(tensor) for tensor in op.inputs]
    arguments += [f"{param.name}={_param_text(trace, param)}" for param in op.params]
    return f"{op.type}({', '.join(arguments)}) -> {', '.join(map(tensor_text, op.outputs))}"


def _config_text(trace: Trace, call: Call, config: Config) -> str:
    if not config.custom:
        return f"option {config.option} = {config.value}"
    is_htp = trace.libraries[call.library].backend_id == BACKEND_IDS["htp"]
    if is_htp and call.function.startswith("device") and config.custom[0] == 0:
        return f"SoC {chip(config.custom[-1]).name}"
    return f"custom option {config.custom[0]} = {list(config.custom[2:])}"


def arguments_text(trace: Trace, call: Call) -> str:
    parts = [f"{kind} {getattr(call, kind)}" for kind in CREATORS if getattr(call, kind)]
    if call.name is not None:
        parts.append(f"'{call.name}'")
    parts += [_config_text(trace, call, config) for config in call.configs] + list(call.package)
    if call.level:
        parts.append(f"level {call.level}")
    if call.binary:
        parts.append(f"{call.binary.size} bytes")
    if call.tensor:
        role = _ROLES.get(call.tensor.type, f"type {call.tensor.type}")
        parts.append(f"{role} {tensor_text(call.tensor)}")
    if call.op:
        parts.append(f"'{call.op.name}': {op_text(trace, call.op)}")
    if call.inputs or call.outputs:
        sides = (
            ", ".join(tensor_text(b.tensor) for b in side) for side in (call.inputs, call.outputs)
        )
        parts.append(" -> ".join(sides))
    return ", ".join(parts)


def status_text(call: Call) -> str:
    return (
        "never returned" if call.status is None else f"{status_name(call.status)} ({call.status})"
    )
