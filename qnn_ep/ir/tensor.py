"""Tensors and their quantization."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL, FLOAT16, FLOAT32 = np.dtype(bool), np.dtype(np.float16), np.dtype(np.float32)
INT32, INT64, UINT32 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.uint32)
MAX_RANK = 5
HALF_MAX, HALF_MIN_NORMAL = 65504.0, 2.0**-14


@dataclass(frozen=True, slots=True, eq=False)
class BlockScales:
    """For the weights of a 1x1 convolution, whose filters are cut into blocks of `size` channels.

    `table` is [filters, blocks] of uint8, which multiply each filter's own scale, or else
    [filters, blocks, 2] of float32, with real = (stored + table[..., 1]) * table[..., 0].
    """

    size: int
    table: Array


@dataclass(frozen=True, slots=True, eq=False)
class Blocks:
    """A matrix as the model stores it: integers, in blocks of `size` along `axis`."""

    steps: Tensor
    scales: Array
    zero_points: Array  # One for each scale.
    axis: int
    size: int


@dataclass(frozen=True, slots=True)
class Encoding:
    """real = scale * (stored - zero point), for the whole tensor or for each index on `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None
    bits: int | None = None  # Set where fewer than the stored type's.
    blocks: BlockScales | None = None  # Only the backend reads these, not the methods below.

    def quantize(self, real: Array, dtype: DType) -> Array:
        """For types of up to 16 bits."""
        scales, zero_points = self.broadcast(real.ndim)
        limits = np.iinfo(dtype)
        with np.errstate(over="ignore"):
            steps = np.asarray(real / scales)
        # In place, since fresh arrays of a weight's size take most of the time.
        np.rint(steps, out=steps)
        steps += zero_points
        return np.clip(steps, limits.min, limits.max, out=steps).astype(dtype)

    def dequantize(self, stored: Array) -> Array:
        scales, zero_points = self.broadcast(stored.ndim)
        values = np.asarray(np.subtract(stored, zero_points, dtype=np.float32))
        values *= scales
        return values

    def broadcast(self, rank: int) -> tuple[Array, Array]:
        """The scales and zero points, shaped to go with a tensor of this rank."""
        shape = () if self.axis is None else (-1,) + (1,) * (rank - 1 - self.axis)
        scales = np.array(self.scales, np.float32).reshape(shape)
        return scales, np.array(self.zero_points, np.float32).reshape(shape)


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A value in a graph, with ONNX's shape and type. Tensors compare by identity."""

    shape: Shape
    dtype: DType
    encoding: Encoding | None = None
    # A constant's elements. A function puts off the work, and the memory, until they are needed.
    data: Array | Callable[[], Array] | None = None
    # For a float constant that was dequantized: the same values as the model stores them.
    quantized: Tensor | None = None
    # The backend sees `dtype` itself, rather than the 32-bit type that usually carries it.
    pinned: bool = False
    # For a matrix that was expanded from blocks, exactly or not: those blocks.
    blocks: Blocks | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def height(self) -> int:
        """HTP takes any tensor for [batch, height, width, channels], with leading axes of 1."""
        return self.shape[-3] if self.rank >= 3 else 1

    @property
    def width(self) -> int:
        return self.shape[-2] if self.rank >= 2 else 1

    @property
    def is_integer(self) -> bool:
        """Not so if its integers stand for quantized reals."""
        return self.dtype.kind in "iu" and not self.encoding

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def value(self) -> Array:
        """A constant's elements. They may be a read-only view of the model, in any order."""
        if self.data is None:
            raise ValueError("the tensor is not a constant")
        return self.data() if callable(self.data) else self.data

    @property
    def stored_dtype(self) -> DType:
        """The type in the backend, which computes integers in int32 and has no float64."""
        if self.pinned or self.encoding or self.dtype.kind == "b":
            return self.dtype
        if self.is_float:
            return FLOAT16 if self.dtype == FLOAT16 else FLOAT32
        return INT32

    @property
    def stored_shape(self) -> Shape:
        """The shape in the backend, which has no scalars and at most five axes."""
        if self.rank > MAX_RANK:
            # Four: HTP's compiler moves ops across a Reshape from five axes, and then lacks them.
            return (prod(self.shape[:-3]), *self.shape[-3:])
        return self.shape or (1,)

    def like(self, shape: Shape | None = None) -> Tensor:
        """A new run-time tensor of the same type and encoding."""
        shape = self.shape if shape is None else shape
        return Tensor(shape, self.dtype, self.encoding, pinned=self.pinned)

    def __repr__(self) -> str:
        kind = f"q{self.dtype}" if self.encoding else self.dtype
        return f"{'const ' if self.is_constant else ''}{kind}{list(self.shape)}"
