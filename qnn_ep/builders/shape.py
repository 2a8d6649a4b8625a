"""Operators that only rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from qnn_ep.lowering import Const, Emitter, Tensor, builder


@builder("Identity")
def identity(b: Emitter, x: Tensor) -> Tensor:
    return x


@builder("Reshape", since=5)
def reshape(b: Emitter, x: Tensor, shape: Const, *, allowzero: int = 0) -> Tensor:
    return b.reshape(
        x, (x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(shape))
    )


@builder("Flatten")
def flatten(b: Emitter, x: Tensor, *, axis: int = 1) -> Tensor:
    return b.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@builder("Unsqueeze", since=13)
def unsqueeze(b: Emitter, x: Tensor, axes: Const) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(axes.reshape(-1) % (x.rank + axes.size)):
        shape.insert(axis, 1)
    return b.reshape(x, shape)


@builder("Unsqueeze")
def unsqueeze_by_attribute(b: Emitter, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return unsqueeze(b, x, b.constant(axes).value)


@builder("Transpose")
def transpose(b: Emitter, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return b.transpose(x, perm or reversed(range(x.rank)))


@builder("Concat")
def concat(b: Emitter, *parts: Tensor, axis: int = 1) -> Tensor:
    return b.concat(parts, axis)
