"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence

from qnn_ep.lowering import Emitter, Op, Tensor, builder, require
from qnn_ep.lowering.window import Window


@builder("MaxPool")
def max_pool(
    b: Emitter,
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Tensor:
    win = Window.resolve(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    require(x.rank == 4 and not ceil_mode and max(win.dilations) == 1, "only plain 2-D pooling")
    y = b.emit(
        Op.PoolMax2d,
        b.moveaxis(x, 1, -1),
        shape=(x.shape[0], *win.output, x.shape[1]),
        filter_size=win.kernel,
        stride=win.strides,
        pad_amount=win.pad_pairs,
    )
    return b.moveaxis(y, -1, 1)


@builder("GlobalAveragePool")
def global_average_pool(b: Emitter, x: Tensor) -> Tensor:
    require(x.rank == 4, "only 2-D pooling")
    y = b.emit(
        Op.PoolAvg2d,
        b.moveaxis(x, 1, -1),
        shape=(x.shape[0], 1, 1, x.shape[1]),
        filter_size=x.shape[2:],
        stride=(1, 1),
        pad_amount=((0, 0), (0, 0)),
    )
    return b.moveaxis(y, -1, 1)
