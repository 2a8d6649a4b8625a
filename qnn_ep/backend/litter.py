"""Leaves random bytes in the emulator's on-chip memory, which starts out as zeros.

Some graphs that HTP miscompiles read memory that they have not written. They are right in a new
process, and wrong after any other graph, as they would be on a device.
"""

from __future__ import annotations

import random
import struct
from math import prod

from qnn_ep import _native
from qnn_ep.backend.calls import (
    NO_CHECKS,
    AddNode,
    AddTensor,
    PortSpec,
    ProgramSpec,
    TensorSpec,
    build,
)

_SHAPE = 1, 64, 64, 128  # A larger one takes longer, and has shown nothing more.
_INPUT, _OUTPUT, _INTERNAL, _STATIC = 0, 1, 3, 4
_QUANTIZED_BYTE, _UINT32, _BOOL, _ONNX_BYTE = 0x0408, 0x0132, 0x0508, 2


def litter(context: _native.Context) -> None:
    """Runs `y - max(y)` for `y = x + x`, which keeps all of `y` on the chip at once."""

    def image(name: str, role: int, scale: float, shape: tuple[int, ...] = _SHAPE) -> AddTensor:
        zero_point = 255 if role == _OUTPUT else 0
        encoding = [scale], [-zero_point], None, 0, (), b""
        return AddTensor(TensorSpec(name, role, _QUANTIZED_BYTE, shape, encoding))

    reduction = ("axes", "axes"), ("keep_dims", (_BOOL, 1))
    calls = (
        image("x", _INPUT, 1),
        image("y", _INTERNAL, 2),
        image("most", _INTERNAL, 2, (1, 1, 1, _SHAPE[-1])),
        image("z", _OUTPUT, 2),
        AddTensor(TensorSpec("axes", _STATIC, _UINT32, (2,), held=struct.pack("<2I", 1, 2))),
        AddNode("sum", "qti.aisw", "ElementWiseAdd", (), ("x", "x"), ("y",)),
        AddNode("maximum", "qti.aisw", "ReduceMax", reduction, ("y",), ("most",)),
        AddNode("difference", "qti.aisw", "ElementWiseSubtract", (), ("y", "most"), ("z",)),
    )
    graph = _native.Graph(context, "litter", [], 0, False)
    tensors = build(graph, calls)
    x, z = (PortSpec(0, name, _SHAPE, _ONNX_BYTE, _ONNX_BYTE, name, None) for name in "xz")
    program = ProgramSpec([x], [z], NO_CHECKS).native(graph, tensors)
    program.run([random.Random(0).randbytes(prod(_SHAPE))])
