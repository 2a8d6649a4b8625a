"""MatMulInteger and ConvInteger, outside the patterns of dynamic quantization.

Their int32 sums must be exact, which no QNN product is. So they multiply and add elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from qnn_ep.compiler.emitter import broadcast_shape
from qnn_ep.compiler.toolkit import Emitter, Tensor, builder, require
from qnn_ep.compiler.toolkit.window import Window
from qnn_ep.ir.tensor import INT32

_MAX_TERMS = 1 << 20
_LIMITS = "up to 2^20 multiplications; any size after DynamicQuantizeLinear, in float"


def _centred(b: Emitter, x: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    """A vector of zero points lies along `axis`, which is negative."""
    x = b.cast(x, INT32)
    if zero_point is None:
        return x
    zeros = b.cast(zero_point, INT32)
    if zeros.rank == 1 and zeros.size > 1:
        zeros = b.reshape(zeros, (-1, *[1] * (-1 - axis)))
    y: Tensor = b.onnx.Sub(x, zeros)
    return y


def _dot(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    """Sums of products along the last axis."""
    terms = prod(broadcast_shape(x, y))
    require(terms <= _MAX_TERMS, f"an exact integer product of {terms} terms would be too slow")
    total: Tensor = b.onnx.ReduceSum(b.onnx.Mul(x, y), [-1], keepdims=0)
    return total


@builder("MatMulInteger", limits=_LIMITS)
def matmul_integer(
    b: Emitter,
    x: Tensor,
    y: Tensor,
    x_zero_point: Tensor | None = None,
    y_zero_point: Tensor | None = None,
) -> Tensor:
    x, y = _centred(b, x, x_zero_point, -2), _centred(b, y, y_zero_point, -1)
    if y.rank == 1:
        return _dot(b, x, y)
    if x.rank == 1:
        return _dot(b, x, b.moveaxis(y, -1, -2))
    return _dot(b, b.unsqueeze(x, -2), b.unsqueeze(b.moveaxis(y, -1, -2), -3))


@builder("ConvInteger", limits=_LIMITS)
def conv_integer(
    b: Emitter,
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
) -> Tensor:
    win = Window.resolve(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    batch, filters, places, depth = x.shape[0], w.shape[0], prod(win.output), prod(w.shape[1:])
    terms = batch * filters * places * depth
    require(terms <= _MAX_TERMS, f"an exact integer product of {terms} terms would be too slow")
    # Where each window's elements lie in an image, with padding pointing at an extra zero.
    size = prod(x.shape[1:])
    positions = np.arange(size).reshape(x.shape[1:])
    positions = np.pad(positions, ((0, 0), *win.pad_pairs), constant_values=size)
    extents = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], win.dilations, strict=True)]
    spatial = range(1, x.rank - 1)
    windows = np.lib.stride_tricks.sliding_window_view(positions, extents, tuple(spatial))
    windows = windows[
        (slice(None), *(slice(None, None, n) for n in (*win.strides, *win.dilations)))
    ]
    windows = windows.reshape(group, w.shape[1], places, -1).swapaxes(1, 2)

    images = b.reshape(_centred(b, x, x_zero_point, -1), (batch, size))
    images = b.concat([images, b.full((batch, 1), 0, INT32)], 1)
    patches = b.reshape(b.take(images, windows.ravel(), 1), (batch, group, 1, places, depth))
    kernel = b.reshape(_centred(b, w, w_zero_point, -w.rank), (1, group, -1, 1, depth))
    return b.reshape(_dot(b, patches, kernel), (batch, filters, *win.output))
