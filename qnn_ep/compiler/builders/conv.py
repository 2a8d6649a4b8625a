"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.maths import padded_on, require_float
from qnn_ep.compiler.toolkit.taps import spread_out
from qnn_ep.compiler.toolkit.window import Window, per_axis, span, split_padding


def _check_operands(x: Tensor, w: Tensor) -> None:
    require_float(x)
    require(3 <= x.rank <= 5, f"QNN convolves 1 to 3 spatial axes; this input has {x.rank - 2}")
    require(w.rank == x.rank, "the weights do not fit the input's rank")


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
    _check_operands(x, w)
    require(x.shape[1] == w.shape[1] * group, "the weights do not fit the input's channels")
    win = Window.resolve(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    if auto_pad.startswith("SAME"):
        # There ONNX Runtime's CPU provider departs from ONNX, so no answer is safe.
        skipped = max(size - 1 - win.positions(i)[-1, -1] for i, size in enumerate(win.sizes))
        require(skipped < 2, "SAME padding with windows that stop short of the end")
    if x.rank == 3:
        y = _convolve(b, b.unsqueeze(x, 2), b.unsqueeze(w, 2), bias, win.with_unit_height(), group)
        return b.squeeze(y, 2)
    return _convolve(b, x, w, bias, win, group)


def _convolve(
    b: Emitter, x: Tensor, w: Tensor, bias: Tensor | None, win: Window, group: int
) -> Tensor:
    batch, channels, filters = x.shape[0], x.shape[1], w.shape[0]
    params: dict[str, Any] = {
        "stride": win.strides,
        "dilation": [d if k > 1 else 1 for k, d in zip(win.kernel, win.dilations, strict=True)],
        "pad_amount": win.pad_pairs,
    }
    if x.rank == 4 and 1 < group == channels == filters:
        op = Op.DepthWiseConv2d
    else:
        op, params["group"] = (Op.Conv2d if x.rank == 4 else Op.Conv3d), group
    kernel = b.transpose(w, (*range(2, w.rank), 1, 0))
    shape = batch, *win.output, filters
    return b.moveaxis(b.emit(op, b.moveaxis(x, 1, -1), kernel, bias, shape=shape, **params), -1, 1)


@builder("ConvTranspose", limits="1 to 3 spatial axes")
def conv_transpose(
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
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> Tensor:
    _check_operands(x, w)
    require(x.shape[1] == w.shape[0], "the weights do not fit the input's channels")
    rank = x.rank - 2
    strides = per_axis(strides, rank, 1, "strides")
    dilations = per_axis(dilations, rank, 1, "dilations")
    extra = per_axis(output_padding, rank, 0, "output_padding")
    pads = per_axis(None if auto_pad == "VALID" else pads, 2 * rank, 0, "pads")
    require(min(pads) >= 0, "the padding is negative")
    crops, output = [], []
    for axis, (size, taps) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
        full = (size - 1) * strides[axis] + span(taps, dilations[axis])
        before, after = pads[axis], pads[rank + axis]
        wanted = full + extra[axis] - before - after
        if output_shape:
            wanted = output_shape[axis - rank]
        elif auto_pad.startswith("SAME"):
            wanted = min(size * strides[axis], full + extra[axis])
        if output_shape or auto_pad.startswith("SAME"):
            before = split_padding(max(0, full + extra[axis] - wanted), auto_pad)[0]
        require(wanted > 0, "the padding leaves no output")
        crops.append((before, full - before - wanted))
        output.append(wanted)
        w = spread_out(b, w, 2 + axis, dilations[axis])  # QNN's op has no dilation.

    if rank == 1:
        x, w = b.unsqueeze(x, 2), b.unsqueeze(w, 2)
        strides, crops, output = (1, *strides), [(0, 0), *crops], [1, *output]
    filters = w.shape[1] * group
    y = b.emit(
        Op.TransposeConv3d if rank == 3 else Op.TransposeConv2d,
        b.moveaxis(x, 1, -1),
        b.transpose(w, (*range(2, w.rank), 0, 1)),
        bias,
        shape=(x.shape[0], *output, filters),
        stride=strides,
        pad_amount=[(before, max(0, after)) for before, after in crops],
        output_padding=[max(0, -after) for _, after in crops],
        group=group,
    )
    y = b.moveaxis(y, -1, 1)
    return b.squeeze(y, 2) if rank == 1 else y


@builder("CausalConvWithState")
def causal_conv(
    b: Emitter,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    require(activation in ("none", "silu", "swish"), f"the activation '{activation}' is not known")
    history = span(w.shape[2], dilation) - 1
    joined = b.concat([past, x], 2) if past else padded_on(b, x, 2, history, 0)
    y = conv(b, joined, w, bias, group=x.shape[1], dilations=[dilation]) if x.size else x
    if activation != "none":
        y = b.emit(Op.ElementWiseMultiply, y, b.emit(Op.Sigmoid, y))
    return y, b.slice(joined, 2, x.shape[2], None)
