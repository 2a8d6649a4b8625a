"""Operators that only rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from qnn_ep.compiler.toolkit import Const, Emitter, Op, Tensor, Unsupported, builder, require


@builder("Identity")
def identity(b: Emitter, x: Tensor) -> Tensor:
    return x


@builder("Dropout", limits="not in training mode, unless the ratio is 0")
def dropout(
    b: Emitter,
    x: Tensor,
    rate: Tensor | None = None,
    training_mode: Const | None = None,
    *,
    seed: int = 0,
    ratio: float = 0.5,
) -> tuple[Tensor, Tensor]:
    drops_none = rate is not None and rate.is_constant and not rate.value.any()
    require(not training_mode or drops_none, "QNN cannot draw ONNX Runtime's random numbers")
    require(b.opset >= 12 or not b.wants(1), "before opset 12 the mask has no defined value")
    return x, b.full(x.shape, True, bool)


@builder("Reshape", since=5)
def reshape(b: Emitter, x: Tensor, shape: Const, *, allowzero: int = 0) -> Tensor:
    sizes = shape.reshape(-1).tolist()
    if not allowzero:
        require(0 not in sizes[x.rank :], "a size of 0 copies an axis that the input lacks")
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return b.reshape(x, sizes)


@builder("Reshape")
def reshape_by_attribute(b: Emitter, x: Tensor, *, shape: Sequence[int]) -> Tensor:
    return reshape(b, x, np.array(shape))


@builder("Flatten")
def flatten(b: Emitter, x: Tensor, *, axis: int = 1) -> Tensor:
    return b.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@builder("Squeeze", since=13)
def squeeze(b: Emitter, x: Tensor, axes: Const | None = None) -> Tensor:
    if axes is None or not axes.size:
        return b.reshape(x, (size for size in x.shape if size != 1))
    dropped = b.axes(x, axes)
    require(all(x.shape[axis] == 1 for axis in dropped), "only an axis of size 1 can be squeezed")
    return b.reshape(x, (size for axis, size in enumerate(x.shape) if axis not in dropped))


@builder("Squeeze")
def squeeze_by_attribute(b: Emitter, x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    return squeeze(b, x, np.array(axes))


@builder("Unsqueeze", since=13)
def unsqueeze(b: Emitter, x: Tensor, axes: Const) -> Tensor:
    rank = x.rank + axes.size
    added = {axis % rank for axis in axes.reshape(-1).tolist() if -rank <= axis < rank}
    require(len(added) == axes.size, "an axis is repeated or out of range")
    sizes = iter(x.shape)
    return b.reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


@builder("Unsqueeze")
def unsqueeze_by_attribute(b: Emitter, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return unsqueeze(b, x, np.array(axes))


@builder("Transpose")
def transpose(b: Emitter, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return b.transpose(x, perm or reversed(range(x.rank)))


@builder("Concat")
def concat(b: Emitter, *parts: Tensor, axis: int = 1) -> Tensor:
    return b.concat(parts, axis)


@builder("Slice", since=10)
def slice_(
    b: Emitter,
    x: Tensor,
    starts: Const,
    ends: Const,
    axes: Const | None = None,
    steps: Const | None = None,
) -> Tensor:
    sliced = range(starts.size) if axes is None else [b.axis(x, axis) for axis in axes.flat]
    strides = [1] * starts.size if steps is None else steps.reshape(-1).tolist()
    require(starts.size == ends.size == len(sliced) == len(strides), "the bounds differ in length")
    require(len(set(sliced)) == len(sliced) <= x.rank, "an axis is repeated")
    require(all(strides), "a step is 0")
    ranges = [range(size) for size in x.shape]
    for axis, start, end, step in zip(sliced, starts.flat, ends.flat, strides, strict=True):
        ranges[axis] = _clamped(x.shape[axis], int(start), int(end), step)
    return b.select_ranges(x, ranges)


def _clamped(size: int, start: int, end: int, step: int) -> range:
    if step > 0 or not size:
        return range(size)[start:end:step]
    # Going backwards, ONNX Runtime takes the largest integer to mean "through the first element".
    unbounded = end in (2**31 - 1, 2**63 - 1)
    return range(size)[max(start, -size) : None if unbounded else end : step]


@builder("Slice")
def slice_by_attribute(
    b: Emitter,
    x: Tensor,
    *,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
) -> Tensor:
    return slice_(b, x, np.array(starts), np.array(ends), None if axes is None else np.array(axes))


@builder("Split")
def split(
    b: Emitter,
    x: Tensor,
    sizes: Const | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    split: Sequence[int] = (),
) -> list[Tensor]:
    length, count = x.shape[b.axis(x, axis)], num_outputs or b.output_count
    parts = list(split) if sizes is None or not sizes.size else sizes.reshape(-1).tolist()
    if not parts:
        require(num_outputs or length % count == 0, f"{length} does not split into {count}")
        most = -(-length // count)
        parts = [most] * (count - 1) + [length - most * (count - 1)]
    require(min(parts) >= 0 and sum(parts) == length, f"the sizes do not add up to {length}")
    return [b.slice(x, axis, *bounds) for bounds in pairwise(accumulate(parts, initial=0))]


@builder("Expand")
def expand(b: Emitter, x: Tensor, shape: Const) -> Tensor:
    sizes = shape.reshape(-1).tolist()
    try:
        return b.broadcast_to(x, np.broadcast_shapes(x.shape, sizes))
    except ValueError:
        raise Unsupported(f"cannot expand {list(x.shape)} to {sizes}") from None


@builder("Tile", since=6)
def tile(b: Emitter, x: Tensor, repeats: Const) -> Tensor:
    multiples = repeats.reshape(-1).tolist()
    require(len(multiples) == x.rank and min(multiples, default=0) >= 0, "the repeats do not fit")
    if all(count == 1 for count in multiples):
        return x
    return b.emit(Op.Tile, x, shape=np.multiply(x.shape, multiples), multiples=multiples)


_BLOCK_MODES = {"DCR": 0, "CRD": 1}


def _block_mode(x: Tensor, blocksize: int, mode: str) -> int:
    require(x.rank == 4 and blocksize > 0, "it needs four axes and a positive block size")
    require(mode in _BLOCK_MODES, f"there is no mode '{mode}'")
    return _BLOCK_MODES[mode]


@builder("DepthToSpace")
def depth_to_space(b: Emitter, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    code, k = _block_mode(x, blocksize, mode), blocksize
    n, depth, h, w = x.shape
    require(depth % k**2 == 0, "the channels do not divide into blocks")
    c = depth // k**2
    if x.is_float and not x.is_constant and k > 1:
        shape, last = (n, h * k, w * k, c), b.moveaxis(x, 1, -1)
        y = b.emit(Op.DepthToSpace, last, shape=shape, block_size=(k, k), mode=code)
        return b.moveaxis(y, -1, 1)
    if mode == "DCR":
        y = b.transpose(b.reshape(x, (n, k, k, c, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        y = b.transpose(b.reshape(x, (n, c, k, k, h, w)), (0, 1, 4, 2, 5, 3))
    return b.reshape(y, (n, c, h * k, w * k))


@builder("SpaceToDepth")
def space_to_depth(b: Emitter, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    code, k = _block_mode(x, blocksize, mode), blocksize
    require(x.shape[2] % k == x.shape[3] % k == 0, "the image does not divide into blocks")
    n, c, h, w = *x.shape[:2], x.shape[2] // k, x.shape[3] // k
    if x.is_float and not x.is_constant and k > 1:
        shape, last = (n, h, w, c * k * k), b.moveaxis(x, 1, -1)
        y = b.emit(Op.SpaceToDepth, last, shape=shape, block_size=(k, k), mode=code)
        return b.moveaxis(y, -1, 1)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return b.reshape(b.transpose(b.reshape(x, (n, c, h, k, w, k)), order), (n, c * k * k, h, w))


@builder("CenterCropPad")
def center_crop_pad(
    b: Emitter, x: Tensor, shape: Const, *, axes: Sequence[int] | None = None
) -> Tensor:
    changed = range(x.rank) if axes is None else [b.axis(x, axis) for axis in axes]
    require(len(changed) == shape.size and (shape >= 0).all(), "the shape does not fit the axes")
    for axis, size in zip(changed, shape.reshape(-1).tolist(), strict=True):
        margin = abs(size - x.shape[axis])
        if size <= x.shape[axis]:
            x = b.slice(x, axis, margin // 2, margin // 2 + size)
            continue
        before, after = (
            b.full((*x.shape[:axis], width, *x.shape[axis + 1 :]), 0, x.dtype)
            for width in (margin // 2, margin - margin // 2)
        )
        x = b.concat([before, x, after], axis)
    return x
