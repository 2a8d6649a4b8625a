"""Making and moving constants. A move keeps the encoding, and remaps its axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from qnn_ep.errors import Unsupported
from qnn_ep.ir.tensor import Array, Blocks, DType, Shape, Tensor

# Larger constants are computed when they are handed to the backend, and freed at once.
_EAGER_ELEMENTS = 1 << 14
# Unless that takes more steps than this. An operand counts each time that it is read, so without a
# limit the work would double with every op that reads one twice.
_MOST_DEFERRED_STEPS = 12


@dataclass(eq=False)
class _Deferred:
    evaluate: Callable[[], Array]
    steps: int

    def __call__(self) -> Array:
        return self.evaluate()


def deferred(shape: Shape, dtype: DType, compute: Callable[[], Array], *operands: Tensor) -> Tensor:
    """A constant whose elements `compute` makes of `operands`, in any shape of the right size."""

    def evaluate() -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(compute()).astype(dtype, copy=False).reshape(shape)

    steps = 1 + sum(x.data.steps for x in operands if isinstance(x.data, _Deferred))
    is_eager = prod(shape) <= _EAGER_ELEMENTS or steps > _MOST_DEFERRED_STEPS
    return Tensor(shape, dtype, data=evaluate() if is_eager else _Deferred(evaluate, steps))


def transposed(x: Tensor, perm: Sequence[int]) -> Tensor:
    moved = deferred(tuple(x.shape[i] for i in perm), x.dtype, lambda: x.value.transpose(perm), x)
    encoding = x.encoding
    if encoding and encoding.axis is not None:
        encoding = replace(encoding, axis=list(perm).index(encoding.axis))
    quantized = x.quantized and transposed(x.quantized, perm)
    blocks = x.blocks and Blocks(
        transposed(x.blocks.steps, perm),
        x.blocks.scales.transpose(perm),
        x.blocks.zero_points.transpose(perm),
        list(perm).index(x.blocks.axis),
        x.blocks.size,
    )
    return Tensor(moved.shape, x.dtype, encoding, moved.data, quantized, x.pinned, blocks)


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    encoding = x.encoding
    if encoding and encoding.axis is not None:
        axis = _same_axis(x.shape, encoding.axis, shape)
        if axis is None:
            raise Unsupported("the reshape breaks up the axis of a per-channel encoding")
        encoding = replace(encoding, axis=axis)
    try:
        quantized = x.quantized and reshaped(x.quantized, shape)
    except Unsupported:
        quantized = None  # The float values remain.
    data = deferred(shape, x.dtype, lambda: x.value, x).data
    return Tensor(shape, x.dtype, encoding, data, quantized, x.pinned)


def taken(x: Tensor, indices: Array, axis: int) -> Tensor:
    """The elements at a vector of indices along one axis."""
    shape = (*x.shape[:axis], indices.size, *x.shape[axis + 1 :])
    encoding = x.encoding
    if encoding and encoding.axis == axis:
        scales, zero_points = (np.take(v, indices) for v in (encoding.scales, encoding.zero_points))
        encoding = replace(
            encoding, scales=tuple(scales.tolist()), zero_points=tuple(zero_points.tolist())
        )
    data = deferred(shape, x.dtype, lambda: x.value.take(indices, axis), x).data
    quantized = x.quantized and taken(x.quantized, indices, axis)
    return Tensor(shape, x.dtype, encoding, data, quantized, x.pinned)


def _same_axis(old: Shape, axis: int, new: Shape) -> int | None:
    before = prod(old[:axis])
    return next((i for i, n in enumerate(new) if n == old[axis] and prod(new[:i]) == before), None)
