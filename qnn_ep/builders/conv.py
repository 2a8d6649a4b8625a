"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qnn_ep.lowering import Emitter, Op, Tensor, builder, require
from qnn_ep.lowering.window import Window


@builder("Conv", limits="1 to 3 spatial axes")
def conv(
    b: Emitter,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
) -> Tensor:
    require(3 <= x.rank <= 5, f"QNN convolves 1 to 3 spatial axes; this input has {x.rank - 2}")
    win = Window.resolve(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    if x.rank == 3:  # A 1-D convolution is a 2-D one of height 1.
        flat = win.with_unit_height()
        return b.squeeze(
            conv(b, b.unsqueeze(x, 2), b.unsqueeze(w, 2), bias, group=group, **flat), 2
        )

    batch, channels, filters = x.shape[0], x.shape[1], w.shape[0]
    params: dict[str, Any] = {
        "stride": win.strides,
        "dilation": win.dilations,
        "pad_amount": win.pad_pairs,
    }
    if x.rank == 4 and group == channels == filters:
        op = Op.DepthWiseConv2d
    else:
        op, params["group"] = (Op.Conv2d if x.rank == 4 else Op.Conv3d), group
    kernel = b.transpose(w, (*range(2, w.rank), 1, 0))
    y = b.emit(
        op, b.moveaxis(x, 1, -1), kernel, bias, shape=(batch, *win.output, filters), **params
    )
    return b.moveaxis(y, -1, 1)
