"""Operators that pool regions of an image, or put windows back into one."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from qnn_ep.compiler.toolkit import Const, Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.calc import Calc
from qnn_ep.compiler.toolkit.maths import add, at_least, multiply, reduced, require_float, subtract
from qnn_ep.compiler.toolkit.points import MAX_SIDE, sampled, taps_at
from qnn_ep.compiler.toolkit.taps import gather_taps, weighted_taps
from qnn_ep.compiler.toolkit.window import Window, per_axis
from qnn_ep.ir.tensor import FLOAT32, Array

_ROI_LIMITS = f"average mode; sides up to {MAX_SIDE}; a sampling ratio of 0 needs constant regions"


@builder("RoiAlign", since=16, limits=_ROI_LIMITS)
def roi_align(
    b: Emitter,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    """QNN's own op is not used: on both backends it is wrong for regions that cross an edge."""
    require_float(x)
    require(mode == "avg", "only the average mode is supported")
    require(x.size and rois.size and max(x.shape[2:]) <= MAX_SIDE, f"a side is not 1 to {MAX_SIDE}")
    require(sampling_ratio or rois.is_constant, "a sampling ratio of 0 needs constant regions")
    centred = coordinate_transformation_mode == "half_pixel"
    corners = add(b, multiply(b, b.cast(rois, FLOAT32), spatial_scale), -0.5 * centred)
    taps = []
    for axis, bins in enumerate((output_height, output_width)):
        start, end = (b.slice(corners, 1, i - axis, i - axis + 1) for i in (1, 3))
        extent = subtract(b, end, start) if centred else at_least(b, subtract(b, end, start), 1)
        counts = np.array([[sampling_ratio]]) if sampling_ratio else np.ceil(extent.value / bins)
        own = _samples(b, start, extent, bins, counts, x.shape[2 + axis])
        taps.append([(b.unsqueeze(at, 2 - axis), b.unsqueeze(w, 2 - axis)) for at, w in own])
    values = sampled(b, x, taps, b.reshape(batch_indices, (-1, 1, 1)))
    regions, height, _, channels = values.shape
    split = regions * output_height, height // output_height, output_width, -1, channels
    y = reduced(b, Op.ReduceSum, b.reshape(values, split), [1, 3])
    return b.moveaxis(b.reshape(y, (regions, output_height, output_width, channels)), -1, 1)


@builder("RoiAlign", since=10)
def roi_align_unshifted(
    b: Emitter, x: Tensor, rois: Tensor, indices: Tensor, **attributes: Any
) -> Tensor:
    attributes["coordinate_transformation_mode"] = "output_half_pixel"
    return roi_align(b, x, rois, indices, **attributes)


def _samples(
    b: Emitter, start: Tensor, extent: Tensor, bins: int, counts: Array, size: int
) -> list[tuple[Tensor, Tensor]]:
    """Taps of [region, bin * sample] on one axis. `counts` gives each region's samples to a bin."""
    which_bin, sample = np.indices((bins, max(1, int(counts.max())))).reshape(2, -1)
    divisors = np.maximum(counts, 1)
    position = add(b, start, multiply(b, extent, (which_bin + (sample + 0.5) / divisors) / bins))
    near = b.emit(Op.ElementWiseEqual, Calc(b).clip(position, -1, size), position)
    share = multiply(b, b.cast(near, FLOAT32), (sample < counts) / divisors)
    taps = taps_at(b, Calc(b).clip(position, 0, size - 1), "linear")
    return [(Calc(b).clip(at, 0, size - 1), multiply(b, share, weight)) for at, weight in taps]


def _bins(start: int, end: int, count: int, size: int) -> tuple[Array, Array]:
    """The indices of each bin, [bin, tap], with the last repeated; and whether it has any."""
    width = np.float32(max(end - start + 1, 1)) / np.float32(count)
    edges = np.arange(count + 1, dtype=np.float32) * width
    first, stop = (
        (bounds.astype(int) + start).clip(0, size)
        for bounds in (np.floor(edges[:-1]), np.ceil(edges[1:]))
    )
    taps = np.minimum(first[:, None] + np.arange(max(1, (stop - first).max())), stop[:, None] - 1)
    return taps.clip(0, size - 1), stop > first


@builder("MaxRoiPool", limits="at most 256 regions, which are constant")
def max_roi_pool(
    b: Emitter, x: Tensor, rois: Const, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    require_float(x)
    require(0 < len(rois) <= 256, "there must be 1 to 256 regions")
    scaled = (rois[:, 1:] * np.float32(spatial_scale)).astype(float)
    corners, pooled = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int), []
    for image, (left, top, right, bottom) in zip(rois[:, 0].astype(int), corners, strict=True):
        require(0 <= image < x.shape[0], "a region's batch index is out of range")
        y, present = b.slice(x, 0, image, image + 1), []
        for axis, bounds in enumerate([(top, bottom), (left, right)]):
            taps, filled_bins = _bins(*bounds, pooled_shape[axis], x.shape[2 + axis])
            y = reduced(b, Op.ReduceMax, gather_taps(b, y, 2 + axis, taps), [2])
            y = b.reshape(y, (1, x.shape[1], pooled_shape[0], -1))
            present.append(filled_bins)
        mask = np.outer(*present)
        pooled.append(y if mask.all() else multiply(b, y, mask))
    return b.concat(pooled, 0)


@builder("Col2Im", limits="constant shapes; float types; dilation in 2-D only")
def col2im(
    b: Emitter,
    x: Tensor,
    image_shape: Const,
    block_shape: Const,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Each element of the image is the sum of the column elements that fall on it."""
    require_float(x)
    sizes, rank = image_shape.tolist(), image_shape.size
    win = Window.resolve(sizes, block_shape.tolist(), strides, dilations, pads, "NOTSET")
    # There ONNX Runtime's CPU provider departs from ONNX, so no answer is safe.
    require(rank == 2 or max(win.dilations) == 1, "only two axes can be dilated")
    fits = x.shape[2] == prod(win.output) and x.shape[1] % prod(win.kernel) == 0
    require(x.size and fits, "the columns do not fit the image")
    index = np.indices((*win.kernel, *win.output)).reshape(2 * rank, -1)
    at = np.array([win.positions(i)[index[rank + i], index[i]] for i in range(rank)])
    sources = np.flatnonzero(np.all((at >= 0) & (at < image_shape[:, None]), axis=0))
    targets = np.ravel_multi_index(tuple(at[:, sources]), sizes)
    counts = np.bincount(targets, minlength=prod(sizes))
    used = np.arange(max(1, counts.max())) < counts[:, None]
    positions = np.zeros(used.shape, int)
    positions[used] = sources[np.argsort(targets, kind="stable")]
    y = weighted_taps(b, b.reshape(x, (-1, index.shape[1])), 1, positions, used.astype(float))
    return b.reshape(y, (x.shape[0], -1, *sizes))


@builder("MaxUnpool", limits="constant output_shape")
def max_unpool(
    b: Emitter,
    x: Tensor,
    indices: Tensor,
    output_shape: Const | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    rank = x.rank - 2
    cropped = np.reshape(per_axis(pads, 2 * rank, 0, "pads"), (2, rank)).sum(axis=0)
    sizes = (np.array(x.shape[2:]) - 1) * per_axis(strides, rank, 1, "strides") + kernel_shape
    shape = [*x.shape[:2], *(sizes - cropped)] if output_shape is None else output_shape.tolist()
    zeros = b.full([prod(shape)], 0, x.dtype)
    y = b.onnx.ScatterElements(zeros, b.reshape(indices, (-1,)), b.reshape(x, (-1,)))
    return b.reshape(y, shape)
