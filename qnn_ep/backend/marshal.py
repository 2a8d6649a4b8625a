"""Tensors and nodes as QNN's descriptors."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import numpy as np

from qnn_ep import _native
from qnn_ep.backend.calls import TensorSpec
from qnn_ep.ir.graph import Node
from qnn_ep.ir.tensor import FLOAT16, FLOAT32, INT32, Array, DType, Tensor

# Op configs carry the values of constants up to this size, since validation reads them.
HELD_ELEMENTS = 256
_FAMILIES = {"i": 0, "u": 1, "f": 2, "b": 5}
_FIXED_POINT = 3  # Added to an integer's family.


class Role(IntEnum):
    INPUT = 0
    OUTPUT = 1
    INTERNAL = 3
    STATIC = 4


def data_type(dtype: DType, quantized: bool = False) -> int:
    family = _FAMILIES[dtype.kind] + _FIXED_POINT * quantized
    return family << 8 | int(str(dtype.itemsize * 8), 16)


def numpy_type(code: int) -> DType | None:
    """The inverse of `data_type`; None for a type that numpy lacks."""
    kind, bits = "iufiub"[code >> 8 : (code >> 8) + 1], f"{code & 0xFF:x}"
    if not kind or bits not in ("8", "16", "32", "64"):
        return None
    return np.dtype(f"{kind}{int(bits) // 8}")


def stored_data(tensor: Tensor) -> Array:
    value, dtype = tensor.value, tensor.stored_dtype
    narrows = (value.dtype, dtype) == (FLOAT32, FLOAT16)
    is_scattered = value.dtype == dtype and dtype.itemsize <= 4 and not value.flags.c_contiguous
    if value.size <= HELD_ELEMENTS or not (narrows or is_scattered):
        return np.ascontiguousarray(value, dtype)
    packed = np.empty(value.shape, dtype)
    _native.pack(value.squeeze(), packed.squeeze())
    return packed


def describe_tensor(tensor: Tensor, name: str, role: Role) -> TensorSpec:
    quantization = None
    if encoding := tensor.encoding:
        offsets = [-int(zero_point) for zero_point in encoding.zero_points]
        axis = None if encoding.axis is None else int(encoding.axis)
        blocks = encoding.blocks
        table = ((1, 1, blocks.size, 1), blocks.table.tobytes()) if blocks else ((), b"")
        quantization = list(map(float, encoding.scales)), offsets, axis, encoding.bits or 0, *table
    code = data_type(tensor.stored_dtype, encoding is not None)
    is_held = role is Role.STATIC and tensor.size <= HELD_ELEMENTS
    held = stored_data(tensor).tobytes() if is_held else None
    return TensorSpec(
        name, int(role), code, tuple(map(int, tensor.stored_shape)), quantization, held
    )


def describe_params(node: Node) -> Iterator[tuple[str, tuple[int, int] | Array]]:
    """A scalar is its type and its bits. An array needs a tensor, from `describe_array`."""
    for name, value in node.params.items():
        array = np.array(value, node.op.params[name] or _element_type(node.inputs[0]))
        bits = int.from_bytes(array.tobytes(), "little")
        yield name, array if array.ndim else (data_type(array.dtype), bits)


def _element_type(x: Tensor) -> DType:
    """For a parameter that is an element of `x`. HTP takes no half or fixed-point scalar."""
    return INT32 if x.encoding else FLOAT32 if x.is_float else x.stored_dtype


def describe_array(array: Array, name: str) -> TensorSpec:
    code = data_type(array.dtype)
    return TensorSpec(name, int(Role.STATIC), code, array.shape, held=array.tobytes())


def signature(node: Node) -> tuple[Any, ...]:
    """All that a validator can see of a node."""
    return (
        node.op,
        tuple(node.params.items()),
        tuple(map(_tensor_signature, node.inputs)),
        tuple(map(_tensor_signature, node.outputs)),
    )


def _tensor_signature(tensor: Tensor) -> tuple[Any, ...]:
    data: bytes | bool = tensor.is_constant
    if data and not tensor.is_float and tensor.size <= HELD_ELEMENTS:
        data = tensor.value.tobytes()
    return tensor.shape, tensor.stored_dtype, tensor.encoding, data
