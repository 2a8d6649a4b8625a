"""QNN ops in numpy, for operands that are all known when the graph is built."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qnn_ep.ir.ops import Op, OpDef
from qnn_ep.ir.tensor import Array


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _slice(x: Array, *, ranges: Any) -> Array:
    return x[tuple(slice(start, None if end < 0 else end, step) for start, end, step in ranges)]


def _pad(x: Array, *, scheme: int, pad_amount: Any, pad_constant_value: Any = 0) -> Any:
    if scheme == 0:
        return np.pad(x, pad_amount, constant_values=pad_constant_value)
    mode: Any = ("symmetric", "reflect", "edge")[scheme - 1]
    return np.pad(x, pad_amount, mode)


def _reduce(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *, axes, keep_dims=False: function(x, axis=tuple(axes))


def _matmul(a: Array, b: Array, bias: Any = 0, **flags: bool) -> Any:
    a = a.swapaxes(-1, -2) if flags.get("transpose_in0") else a
    return a @ (b.swapaxes(-1, -2) if flags.get("transpose_in1") else b) + bias


def _cumulative_sum(x: Array, *, axis: int, exclusive: bool, reverse: bool) -> Array:
    terms = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        terms = np.concatenate([np.zeros_like(terms[:1]), terms[:-1]])
    return np.moveaxis(terms.cumsum(0)[:: -1 if reverse else 1], 0, axis)


def _along(indices: Array, axis: int) -> tuple[Array, ...]:
    """The full coordinates of indices that count along one axis."""
    grid = np.indices(indices.shape, sparse=True)
    return (*grid[:axis], indices, *grid[axis + 1 :])


def _gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Any:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return x[(*batch, *np.moveaxis(indices, -1, 0))]


def _scatter(x: Array, where: tuple[Array, ...], updates: Array, reduction: int) -> Array:
    y = x.copy()
    if reduction:
        (np.add, np.multiply, np.maximum)[reduction - 1].at(y, where, updates)
    else:
        y[where] = updates
    return y


def _scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: int = 0) -> Array:
    return _scatter(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


def _is_inf(x: Array, *, detect_negative: bool, detect_positive: bool) -> Any:
    return np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


def _power(x: Array, y: Array) -> Any:
    whole = x.dtype.kind != "f" and y.dtype.kind != "f" and (y >= 0).all()
    return x ** y.astype(x.dtype) if whole else np.float_power(x, y)


# Each takes the op's inputs and parameters. The caller fixes the result's shape and type.
FOLDS: dict[OpDef, Callable[..., Any]] = {
    Op.Argmax: lambda x, *, axis, keep_dims: x.argmax(axis),
    Op.Argmin: lambda x, *, axis, keep_dims: x.argmin(axis),
    Op.BoundedDivide: _divide,
    Op.Cast: lambda x: x,
    Op.Concat: lambda *xs, axis: np.concatenate(xs, axis),
    Op.CumulativeSum: _cumulative_sum,
    Op.ElementWiseAbs: np.abs,
    Op.ElementWiseAdd: np.add,
    Op.ElementWiseAnd: np.logical_and,
    Op.ElementWiseAtan: np.arctan,
    Op.ElementWiseCeil: np.ceil,
    Op.ElementWiseCos: np.cos,
    Op.ElementWiseDivide: _divide,
    Op.ElementWiseEqual: np.equal,
    Op.ElementWiseExp: np.exp,
    Op.ElementWiseFloor: np.floor,
    Op.ElementWiseFloorDiv: np.floor_divide,
    Op.ElementWiseFmod: np.fmod,
    Op.ElementWiseGreater: np.greater,
    Op.ElementWiseGreaterEqual: np.greater_equal,
    Op.ElementWiseLess: np.less,
    Op.ElementWiseLessEqual: np.less_equal,
    Op.ElementWiseLog: np.log,
    Op.ElementWiseMaximum: np.maximum,
    Op.ElementWiseMinimum: np.minimum,
    Op.ElementWiseMod: np.mod,
    Op.ElementWiseMultiply: np.multiply,
    Op.ElementWiseNeg: np.negative,
    Op.ElementWiseNot: np.logical_not,
    Op.ElementWiseNotEqual: np.not_equal,
    Op.ElementWiseOr: np.logical_or,
    Op.ElementWisePower: _power,
    Op.ElementWiseRound: np.rint,
    Op.ElementWiseRsqrt: lambda x: 1 / np.sqrt(x),
    Op.ElementWiseSelect: np.where,
    Op.ElementWiseSign: np.sign,
    Op.ElementWiseSin: np.sin,
    Op.ElementWiseSquareRoot: np.sqrt,
    Op.ElementWiseSubtract: np.subtract,
    Op.ElementWiseXor: np.logical_xor,
    Op.Elu: lambda x, *, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    Op.Gather: lambda x, indices, *, axis: np.take(x, indices, axis),
    Op.GatherElements: lambda x, indices, *, axis: x[_along(indices, axis)],
    Op.GatherNd: _gather_nd,
    Op.Gelu: lambda x: x * np.vectorize(math.erfc, otypes="d")(-x / math.sqrt(2)) / 2,
    Op.HardSwish: lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    Op.IsInf: _is_inf,
    Op.IsNan: np.isnan,
    Op.MatMul: _matmul,
    Op.Pad: _pad,
    Op.Prelu: lambda x, slope: np.where(x > 0, x, x * slope),
    Op.ReduceMax: _reduce(np.max),
    Op.ReduceMean: _reduce(np.mean),
    Op.ReduceMin: _reduce(np.min),
    Op.ReduceProd: _reduce(np.prod),
    Op.ReduceSum: _reduce(np.sum),
    Op.Relu: lambda x: np.maximum(x, 0),
    Op.ReluMinMax: lambda x, *, min_value, max_value: np.clip(x, min_value, max_value),
    Op.ScatterNd: _scatter_nd,
    Op.Sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    Op.StridedSlice: _slice,
    Op.Tanh: np.tanh,
    Op.Tile: lambda x, *, multiples: np.tile(x, multiples),
}
