"""A piece in float32, for the types that the CPU backend lacks, such as 16-bit ones."""

from __future__ import annotations

import itertools
import struct
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qnn_ep.errors import InputError
from qnn_ep.saver import values
from qnn_ep.saver.piece import Piece, map_op
from qnn_ep.saver.trace import Blob, Op, Param, Tensor, TensorType, Trace

_PER_TENSOR, _PER_AXIS, _NARROW_PER_TENSOR, _NARROW_PER_AXIS = range(4)
_ONE_SCALE = (_PER_TENSOR, _NARROW_PER_TENSOR)
_CONVERSIONS = ("Quantize", "Dequantize", "Convert")


def _is_narrow(tensor: Tensor) -> bool:
    return values.is_fixed_point(tensor) or tensor.data_type == values.FLOAT16


def _real_values(trace: Trace, tensor: Tensor, blob: Blob) -> NDArray[Any]:
    stored, encoding = values.to_array(tensor, trace.read(blob)), tensor.quantization
    if encoding and stored.dtype.kind in "iu" and 0 < encoding.bitwidth < 8 * stored.itemsize:
        spare = 8 * stored.itemsize - encoding.bitwidth  # Only the low bits count.
        stored = stored << spare >> spare
    if not (encoding and values.is_fixed_point(tensor)) or encoding.encoding in _ONE_SCALE:
        return values.to_real(tensor, stored)
    if encoding.scales and encoding.encoding in (_PER_AXIS, _NARROW_PER_AXIS):
        words = values.to_array(
            replace(tensor, data_type=values.FLOAT32, dims=(0,)), trace.read(encoding.scales)
        )
        if encoding.encoding == _PER_AXIS:
            scales, offsets = words[::2], words[1::2].view("<i4")
        else:
            extra = trace.read(encoding.extra) if encoding.extra else b""
            scales = words
            offsets = np.frombuffer(extra.ljust(words.nbytes, b"\0"), "<i4", words.size)
        has_axis = 0 <= encoding.axis < stored.ndim
        if has_axis and stored.shape[encoding.axis] == scales.size == offsets.size:
            shape = [-1 if axis == encoding.axis else 1 for axis in range(stored.ndim)]
            steps = stored.astype("f8") + offsets.reshape(shape)
            return np.asarray(steps * scales.reshape(shape))
    raise InputError(f"the quantization of '{tensor.name}' has no float form to compare with")


def _float_param(name: str, value: float) -> Param:
    return Param(name, None, values.FLOAT32, int.from_bytes(struct.pack("<f", value), "little"))


def _saturation(narrow: Tensor, unclipped: Tensor, clipped: Tensor) -> Op:
    """Clip to the quantized tensor's range, which models use in place of a Relu."""
    limits = np.iinfo(values.dtype_of(narrow.data_type))
    low, high = values.to_real(narrow, np.array([limits.min, limits.max])).clip(-3e38, 3e38)
    params = _float_param("min_value", low), _float_param("max_value", high)
    return Op(f"{narrow.name}:range", "qti.aisw", "ReluMinMax", params, (unclipped,), (clipped,))


def widen(piece: Piece) -> Piece:
    """Quantized values still saturate, but are not rounded."""
    tensors = piece.tensors()

    def as_floats(tensor: Tensor, blob: Blob) -> Blob:
        if not _is_narrow(tensor):
            return blob
        return Blob.of(_real_values(piece.source, tensor, blob).astype("<f4").tobytes())

    def wide(tensor: Tensor) -> Tensor:
        if not _is_narrow(tensor):
            return tensor
        data = tensor.data and as_floats(tensor, tensor.data)
        return replace(tensor, data_type=values.FLOAT32, quantization=None, data=data)

    fresh = itertools.count(max(tensors, default=0) + 1)
    ops: list[Op] = []
    for op in piece.ops:
        widened = map_op(op, wide)
        outputs, clips = list(widened.outputs), []
        for index, narrow in enumerate(op.outputs):
            if values.is_fixed_point(narrow):
                clipped = outputs[index]
                outputs[index] = replace(
                    clipped,
                    name=f"{narrow.name}:unclipped",
                    of=next(fresh),
                    type=int(TensorType.INTERNAL),
                )
                clips.append(_saturation(narrow, outputs[index], clipped))
        if op.type in _CONVERSIONS:
            widened = replace(widened, type="Reshape", params=())
        ops += [replace(widened, outputs=tuple(outputs)), *clips]
    inputs = (tensor for tensor in piece.of_type(TensorType.INPUT) if tensor.of in piece.contents)
    contents = {tensor.of: as_floats(tensor, piece.contents[tensor.of]) for tensor in inputs}
    return replace(piece, ops=tuple(ops), unused=tuple(map(wide, piece.unused)), contents=contents)
