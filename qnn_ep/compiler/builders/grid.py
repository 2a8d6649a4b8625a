"""Sampling an image at positions that are themselves a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from qnn_ep.compiler.builders.matmul import matmul
from qnn_ep.compiler.toolkit import Const, Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.maths import add, multiply, require_float
from qnn_ep.compiler.toolkit.points import MAX_SIDE, moved_inside, sampled, taps_at
from qnn_ep.compiler.toolkit.window import Window
from qnn_ep.ir.tensor import FLOAT32

_FINE_SIZE = 32  # Half precision resolves 1/64 of an element up to here.
_PADDINGS = ("zeros", "border", "reflection")  # In the order of QNN's numbers.


@builder("GridSample", domain="com.microsoft")
@builder(
    "GridSample",
    limits=f"on HTP, a run-time grid that is not 2-D and linear takes sides up to {_FINE_SIZE}",
)
def grid_sample(
    b: Emitter,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    require_float(x)
    mode, sizes = mode.removeprefix("bi"), x.shape[2:]
    require(mode in ("linear", "nearest", "cubic"), f"the mode '{mode}' is not known")
    require(padding_mode in _PADDINGS, f"the padding mode '{padding_mode}' is not known")
    require(
        x.size and grid.size and grid.shape[-1] == len(sizes), "the grid does not fit the input"
    )
    shape = *grid.shape[:-1], x.shape[1]
    if len(sizes) == 2 and mode == "linear" and not grid.is_constant:
        y = b.emit(
            Op.GridSample,
            b.moveaxis(x, 1, -1),
            b.cast(grid, x.dtype),
            shape=shape,
            mode=0,
            padding_mode=_PADDINGS.index(padding_mode),
            align_corners=bool(align_corners),
        )
        return b.moveaxis(y, -1, 1)
    precise = grid.is_constant or not b.target.is_htp or max(sizes) <= _FINE_SIZE
    require(precise, f"half precision is too coarse for positions beyond {_FINE_SIZE}")
    points, taps = b.reshape(b.cast(grid, FLOAT32), (x.shape[0], -1, len(sizes))), []
    for axis, size in enumerate(sizes):
        column = len(sizes) - 1 - axis
        unit = b.squeeze(b.slice(points, 2, column, column + 1), 2)
        position = add(b, multiply(b, unit, (size - align_corners) / 2), (size - 1) / 2)
        own = taps_at(b, position, mode)
        taps.append([moved_inside(b, tap, size, padding_mode, bool(align_corners)) for tap in own])
    return b.moveaxis(b.reshape(sampled(b, x, taps), shape), -1, 1)


@builder("AffineGrid", limits="constant size")
def affine_grid(b: Emitter, theta: Tensor, size: Const, *, align_corners: int = 0) -> Tensor:
    batch, _, *sizes = size.tolist()
    require(theta.shape == (batch, len(sizes), len(sizes) + 1), "theta does not fit the size")
    require(not align_corners or min(sizes) > 1, "one element has no two corners to align")
    axes = [np.linspace(-1, 1, n) * (1 if align_corners else (n - 1) / n) for n in sizes]
    columns = [*reversed(np.meshgrid(*axes, indexing="ij")), np.ones(sizes)]
    points = b.constant(np.reshape(columns, (len(columns), -1)), theta.dtype)
    return b.reshape(b.moveaxis(matmul(b, theta, points), 1, 2), (batch, *sizes, len(sizes)))


@builder("DeformConv", limits=f"sides of at most {MAX_SIDE}")
def deform_conv(
    b: Emitter,
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> Tensor:
    """Every tap is sampled into a channel of its own, and a 1 x 1 convolution follows."""
    require_float(x)
    (batch, channels), rank = x.shape[:2], x.rank - 2
    win = Window.resolve(x.shape[2:], w.shape[2:], strides, dilations, pads, "NOTSET")
    require(x.size and max(win.sizes) <= MAX_SIDE, f"the sides must be 1 to {MAX_SIDE}")
    images, area = batch * offset_group, prod(win.kernel)
    shifts = b.reshape(b.cast(offset, FLOAT32), (images, area, rank, -1))
    index, taps = np.indices((*win.kernel, *win.output)).reshape(2 * rank, -1), []
    for axis, size in enumerate(win.sizes):
        base = win.positions(axis)[index[rank + axis], index[axis]]
        shift = b.reshape(b.slice(shifts, 2, axis, axis + 1), (images, -1))
        moved = [(add(b, at, base), weight) for at, weight in taps_at(b, shift, "linear")]
        taps.append([moved_inside(b, tap, size, "zeros") for tap in moved])
    values = sampled(b, b.reshape(x, (images, -1, *win.sizes)), taps)
    values = multiply(b, values, mask and b.reshape(mask, (images, -1, 1)))
    columns = b.reshape(b.moveaxis(values, 2, 1), (batch, channels * area, -1))
    y = b.onnx.Conv(columns, b.reshape(w, (w.shape[0], -1, 1)), bias, group=group)
    return b.reshape(y, (batch, w.shape[0], *win.output))
