"""Padding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qnn_ep.compiler.toolkit import Const, Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.maths import around, padded, resized
from qnn_ep.compiler.toolkit.taps import EDGE, REFLECT, padded_by_gather
from qnn_ep.ir.tensor import MAX_RANK

Pairs = Sequence[Sequence[int]]


@builder("Pad", since=11, limits="constant pads and axes")
@builder("Pad", domain="com.microsoft", limits="constant pads")
def pad(
    b: Emitter,
    x: Tensor,
    pads: Const,
    value: Tensor | None = None,
    axes: Const | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    require(mode in ("constant", "reflect", "edge", "wrap"), f"the mode '{mode}' is not known")
    chosen = range(x.rank) if axes is None else [b.axis(x, axis) for axis in axes.reshape(-1)]
    require(pads.size == 2 * len(chosen), "the pads do not fit the axes")
    pairs = np.zeros((x.rank, 2), np.int64)
    pairs[list(chosen)] = pads.reshape(2, -1).T
    require(np.all(pairs.sum(axis=1) + x.shape >= 0), "the pads remove more than there is")
    if value is None or not value.size:
        value = b.scalar(0, like=x)
    if mode == "constant" and value.is_constant and x.rank <= MAX_RANK and x.is_float:
        return padded(b, x, pairs.tolist(), value.value.item())

    require(np.all(np.minimum(pairs, 0).sum(axis=1) + x.shape >= 0), "the crops overlap")
    x = padded(b, x, np.minimum(pairs, 0).tolist())
    growth = np.maximum(pairs, 0).tolist()
    if not any(map(any, growth)):
        return x
    if mode == "constant":
        return _bordered(b, x, growth, value)
    require(x.size, f"an empty tensor cannot be padded in {mode} mode")
    mirrors_once = all(max(pair) < size for pair, size in zip(growth, x.shape, strict=True))
    has_scheme = mode == "edge" or (mode == "reflect" and mirrors_once)
    if x.is_float and x.rank <= MAX_RANK and has_scheme:
        shape = [size + sum(pair) for size, pair in zip(x.shape, growth, strict=True)]
        scheme = EDGE if mode == "edge" else REFLECT
        return b.emit(Op.Pad, x, shape=shape, scheme=scheme, pad_amount=growth)
    return padded_by_gather(b, x, growth, mode)


@builder("Pad", since=2)
def pad_by_attributes(
    b: Emitter, x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return pad(b, x, np.array(pads), b.scalar(value, like=x), mode=mode)


def _bordered(b: Emitter, x: Tensor, pairs: Pairs, value: Tensor) -> Tensor:
    """Constant padding of any type and rank, with a value that may come at run time."""
    value = b.reshape(value, (1,))
    for axis, pair in enumerate(pairs):
        if any(pair):
            middle = around(b, x, axis)
            before, after = (b.broadcast_to(value, resized(middle.shape, 1, n)) for n in pair)
            y = b.concat([before, middle, after], 1)
            x = b.reshape(y, resized(x.shape, axis, y.shape[1]))
    return x
