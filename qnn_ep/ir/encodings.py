"""Choosing encodings, and putting constants into them."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from qnn_ep.ir import constants
from qnn_ep.ir.tensor import INT32, Array, DType, Encoding, Shape, Tensor

INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
INT16, UINT16 = np.dtype(np.int16), np.dtype(np.uint16)
# HTP splits a 16-bit weight into two signed bytes, and this is the most that they add up to.
MAX_WEIGHT16 = 0x7F7F


class Grid(NamedTuple):
    """The real values that a tensor with one scale can hold."""

    dtype: DType
    scale: float
    zero_point: int

    @classmethod
    def of(cls, x: Tensor) -> Grid:
        assert x.encoding
        assert x.encoding.axis is None
        return cls(x.dtype, x.encoding.scales[0], x.encoding.zero_points[0])

    @classmethod
    def covering(cls, low: float, high: float, dtype: DType = UINT16) -> Grid:
        """An unsigned grid that has zero and reaches both bounds."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = _single((high - low) / (np.iinfo(dtype).max - 1)) or 1.0
        return cls(dtype, scale, int(np.ceil(-low / scale)))

    @classmethod
    def symmetric(cls, reach: float, dtype: DType) -> Grid:
        limits = np.iinfo(dtype)
        steps = MAX_WEIGHT16 if dtype.itemsize == 2 else 127
        return cls(dtype, _single(reach / steps) or 1.0, (limits.min + limits.max + 1) // 2)

    @property
    def encoding(self) -> Encoding:
        return Encoding((self.scale,), (self.zero_point,))

    @property
    def is_wide(self) -> bool:
        return self.dtype.itemsize == 2

    @property
    def is_centred(self) -> bool:
        return self.unsigned().zero_point == 1 << (8 * self.dtype.itemsize - 1)

    @property
    def bounds(self) -> tuple[float, float]:
        limits = np.iinfo(self.dtype)
        low, high = limits.min - self.zero_point, limits.max - self.zero_point
        return low * self.scale, high * self.scale

    @property
    def reach(self) -> float:
        return max(map(abs, self.bounds))

    def unsigned(self) -> Grid:
        """The same values, stored without a sign."""
        shifted = self.zero_point - np.iinfo(self.dtype).min
        return Grid(np.dtype(f"u{self.dtype.itemsize}"), self.scale, shifted)

    def widened(self) -> Grid:
        """An unsigned 16-bit grid that has all these values."""
        _, scale, zero_point = grid = self.unsigned()
        return grid if self.is_wide else Grid(UINT16, scale / 256, zero_point * 256)

    def holds(self, other: Grid) -> bool:
        """Whether `other` is these values in another type, or what they were widened from."""
        return self.unsigned() in (other.unsigned(), other.widened())

    def levels(self) -> Array:
        """All its real values, in order."""
        limits = np.iinfo(self.dtype)
        return self.encoding.dequantize(np.arange(limits.min, limits.max + 1))

    def nearest(self, real: float) -> int:
        return int(self.encoding.quantize(np.array(real, np.float32), self.dtype))

    def tensor(self, shape: Shape) -> Tensor:
        return Tensor(shape, self.dtype, self.encoding)

    def constant(self, x: Tensor) -> Tensor:
        """The constant `x`, real or quantized, rounded to this grid."""
        encoding, dtype = self.encoding, self.dtype
        rounded = constants.deferred(x.shape, dtype, lambda: encoding.quantize(real(x), dtype))
        return replace(rounded, encoding=encoding)


def _single(number: float) -> float:
    return float(np.float32(number))


def real(x: Tensor) -> Array:
    """The real values of a constant."""
    return x.encoding.dequantize(x.value) if x.encoding else x.value


def centred(x: Tensor) -> Array:
    """A quantized constant's integers, less their zero points."""
    assert x.encoding
    _, zero_points = x.encoding.broadcast(x.rank)
    wider = np.int16 if x.dtype.itemsize == 1 else np.int32
    return np.asarray(x.value.astype(wider) - zero_points.astype(wider))


def reach_by_channel(values: Array, axis: int | None) -> Array:
    """The greatest magnitude at each index of `axis`, or in all."""
    others = tuple(i for i in range(values.ndim) if i != axis)
    low, high = values.min(others).astype(np.float64), values.max(others).astype(np.float64)
    return np.atleast_1d(np.maximum(-low, high))


def symmetric_constant(x: Tensor, dtype: DType, scales: Array, axis: int | None) -> Tensor:
    """The constant `x`, rounded to a signed type with these scales."""
    encoding = Encoding(tuple(scales.astype(np.float32).tolist()), (0,) * scales.size, axis)

    def compute() -> Array:
        return encoding.quantize(real(x), dtype)

    # Several rules read weights of 8 bits, which take long to round and little room to keep.
    rounded = constants.deferred(x.shape, dtype, cache(compute) if dtype == INT8 else compute)
    return replace(rounded, encoding=encoding)


def exact_grid(values: Array) -> Grid | None:
    """An 8-bit grid that has all of these values, if their spacing shows one."""
    if np.unique(values.flat[:1024]).size > 256:
        return None
    levels = np.union1d(values, [0]).astype(np.float64)
    if levels.size == 1:
        return Grid(UINT8, 1.0, 0)
    extent = levels[-1] - levels[0]
    count = round(extent / np.diff(levels).min())
    if count > 255:
        return None
    scale = extent / (count * (255 // count))  # HTP is most exact on operands that fill their type.
    steps = levels / scale
    if np.abs(steps - np.rint(steps)).max() > 1e-3:
        return None
    return Grid(UINT8, _single(scale), round(-steps[0]))


def bias_constant(bias: Tensor, scales: Array) -> Tensor | None:
    """A bias vector as int32 with these scales, or None if it overflows."""
    scales = scales.astype(np.float32)
    if bias.encoding:  # In double precision, since float32 has too few bits for an int32.
        values = centred(bias) * np.array(bias.encoding.scales)
    else:
        values = bias.value.astype(np.float64)
    with np.errstate(all="ignore"):
        steps = np.rint(values / scales)
    if not (np.abs(steps) <= np.iinfo(INT32).max).all():
        return None
    axis = 0 if scales.size > 1 else None
    encoding = Encoding(tuple(scales.tolist()), (0,) * scales.size, axis)
    return Tensor(bias.shape, INT32, encoding, steps.astype(INT32))
