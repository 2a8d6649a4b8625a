"""Operators whose result depends on shapes and constants alone."""

from __future__ import annotations

from math import ceil, isfinite

import numpy as np

from qnn_ep.compiler.toolkit import Const, Emitter, Tensor, builder, require
from qnn_ep.ir import constants
from qnn_ep.ir.source import DTYPES
from qnn_ep.ir.tensor import INT64, Array

_FLOAT_ZERO = np.zeros(1, np.float32)


@builder("Shape")
def shape_of(b: Emitter, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return b.constant(x.shape[start:end], INT64)


@builder("Size")
def size_of(b: Emitter, x: Tensor) -> Tensor:
    return b.constant(x.size, INT64)


@builder("ConstantOfShape")
def constant_of_shape(b: Emitter, shape: Const, *, value: Array | None = _FLOAT_ZERO) -> Tensor:
    require(value is not None, "QNN has no counterpart of the value's type")
    require((shape >= 0).all(), "a size is negative")
    filler = np.asarray(value)
    return b.full(shape.reshape(-1), filler.item(), filler.dtype)


@builder("Range")
def range_(b: Emitter, start: Const, limit: Const, delta: Const, *, stash_type: int = 1) -> Tensor:
    first, step = start.item(), delta.item()
    # Floats are subtracted in their own precision, which can decide the count.
    length = (limit - start).item() if start.dtype == np.float32 else limit.item() - first
    require(step and isfinite(length / step), "the range has no end")
    count = max(0, ceil(length / step))
    return constants.deferred((count,), start.dtype, lambda: first + np.arange(count) * step)


@builder("EyeLike")
def eye_like(b: Emitter, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require(x.rank == 2, "the input must have two axes")
    require(dtype is None or dtype in DTYPES, f"QNN has no counterpart of ONNX type {dtype}")
    rows, columns = x.shape
    return b.constant(np.eye(rows, columns, k, x.dtype if dtype is None else DTYPES[dtype]))
