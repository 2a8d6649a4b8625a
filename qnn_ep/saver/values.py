"""Between a tensor's bytes and arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qnn_ep.errors import InputError
from qnn_ep.saver.trace import Tensor

FLOAT16, FLOAT32 = 0x0216, 0x0232

# By the high byte of a data type: its name, and the kind of its numpy type.
_FAMILIES = {
    0: ("int", "i"),
    1: ("uint", "u"),
    2: ("float", "f"),
    3: ("sfixed", "i"),
    4: ("ufixed", "u"),
    5: ("bool", "b"),
}


def type_name(data_type: int) -> str:
    family = _FAMILIES.get(data_type >> 8)
    return f"{family[0]}{data_type & 0xFF:x}" if family else f"type {data_type:#x}"


def dtype_of(data_type: int) -> np.dtype[Any]:
    """How elements are stored. Whatever numpy lacks is taken as bytes."""
    kind = _FAMILIES.get(data_type >> 8, ("", ""))[1]
    size = {0x08: 1, 0x16: 2, 0x32: 4, 0x64: 8}.get(data_type & 0xFF)
    if not kind or not size or (kind == "f" and size == 1) or (kind == "b" and size > 1):
        return np.dtype(np.uint8)
    return np.dtype(f"<{kind}{size}")


def is_fixed_point(tensor: Tensor) -> bool:
    return tensor.data_type >> 8 in (3, 4)


def byte_size(tensor: Tensor) -> int:
    return math.prod(tensor.dims) * dtype_of(tensor.data_type).itemsize


def scale_and_offset(tensor: Tensor) -> tuple[float, int]:
    """A stored value stands for `(stored + offset) * scale`."""
    encoding = tensor.quantization
    if is_fixed_point(tensor) and encoding and encoding.scale:
        return encoding.scale, encoding.offset
    return 1.0, 0


def to_array(tensor: Tensor, data: bytes) -> NDArray[Any]:
    """The stored values, in the tensor's shape if they fill it."""
    dtype = dtype_of(tensor.data_type)
    flat = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    return flat.reshape(tensor.dims) if flat.size and flat.size == math.prod(tensor.dims) else flat


def to_real(tensor: Tensor, stored: NDArray[Any]) -> NDArray[np.float64]:
    scale, offset = scale_and_offset(tensor)
    return (stored.astype(np.float64) + offset) * scale


def from_real(tensor: Tensor, real: NDArray[Any]) -> NDArray[Any]:
    """The nearest values that the tensor can store."""
    dtype = dtype_of(tensor.data_type)
    with np.errstate(invalid="ignore", over="ignore"):
        if is_fixed_point(tensor):
            scale, offset = scale_and_offset(tensor)
            steps = np.rint(real.astype(np.float32) / np.float32(scale)).astype(np.float64)
            real = np.clip(steps - offset, np.iinfo(dtype).min, np.iinfo(dtype).max)
        return real.astype(dtype)


def fits_shape(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Axes of length 1 do not count: QNN has no scalars."""
    return [n for n in shape if n != 1] == [n for n in tensor.dims if n != 1]


def to_bytes(tensor: Tensor, array: NDArray[Any]) -> bytes:
    """A user's array as the tensor stores it. Floats are quantized; no integer is wrapped."""
    dtype = dtype_of(tensor.data_type)
    if array.dtype.kind not in "biuf":
        raise InputError(f"the input '{tensor.name}' needs numbers, not {array.dtype}")
    if is_fixed_point(tensor) and array.dtype.kind == "f" and not np.isnan(array).any():
        return from_real(tensor, array).tobytes()
    with np.errstate(invalid="ignore", over="ignore"):
        stored = array.astype(dtype)
    kept = np.isfinite(stored) == np.isfinite(array) if dtype.kind == "f" else stored == array
    if not np.all(kept):
        raise InputError(f"the values for the input '{tensor.name}' do not fit its {dtype}")
    return stored.tobytes()
