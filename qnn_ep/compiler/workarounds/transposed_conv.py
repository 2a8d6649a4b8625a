"""Transposed convolutions that a backend miscomputes."""

from __future__ import annotations

from math import prod

import numpy as np

from qnn_ep.compiler.rule import Editor, Outputs, on_cpu, on_htp, rule
from qnn_ep.compiler.toolkit import Op, Tensor, require
from qnn_ep.compiler.toolkit.maths import add, padded
from qnn_ep.ir.graph import Node


@rule(
    Op.TransposeConv2d, when=on_htp,
    fault="TransposeConv2d leaves its output padding unwritten, or computes it wrongly.",
)  # fmt: skip
def transposed_conv_output_padding(b: Editor, node: Node) -> Outputs:
    """No input reaches the output padding, so it holds just the bias."""
    (x, w, *bias), extra = node.inputs, node.params.get("output_padding", (0, 0))
    if not any(extra):
        return None
    require(x.is_float, "HTP has no correct quantized form of output padding")
    margins = [(0, 0), *((0, amount) for amount in extra), (0, 0)]
    shape = [size - after for size, (_, after) in zip(node.output.shape, margins, strict=True)]
    require(min(shape) > 0, "the whole output is padding")
    core = b.emit(node.op, x, w, shape=shape, **{**node.params, "output_padding": (0, 0)})
    return add(b, padded(b, core, margins), next(iter(bias), None))


@rule(Op.TransposeConv2d, when=on_cpu, fault="A grouped TransposeConv2d crashes the process.")
def grouped_transposed_conv(b: Editor, node: Node) -> Outputs:
    return _by_phases(b, node) if node.params.get("group", 1) > 1 else None


@rule(
    Op.TransposeConv2d, when=on_cpu,
    fault="TransposeConv2d misreads a bias that is not constant.",
)  # fmt: skip
def run_time_bias(b: Editor, node: Node) -> Outputs:
    x, w, *bias = node.inputs
    if not bias or bias[0].is_constant:
        return None
    return add(b, b.emit(node.op, x, w, shape=node.output.shape, **node.params), bias[0])


@rule(
    Op.TransposeConv3d,
    fault="Most forms of TransposeConv3d are wrong on HTP, and crash or fail to finalize on the "
    "CPU backend.",
)  # fmt: skip
def transposed_conv3d(b: Editor, node: Node) -> Tensor:
    return _by_phases(b, node)


def _by_phases(b: Editor, node: Node) -> Tensor:
    """Output `stride * m + r` is a convolution with every stride-th tap, from tap `r`.

    One convolution computes every phase `r`, as channels. They are then interleaved.
    """
    (x, w, *bias), y = node.inputs, node.output
    require(x.is_float, "the backend has no correct quantized form of this transposed convolution")
    strides, group = node.params["stride"], node.params.get("group", 1)
    starts = [before for before, _ in node.params["pad_amount"]]
    kernel = _phase_kernel(b, w, strides, group)
    pads, steps = [], []
    for axis, stride in enumerate(strides):
        size, taps = x.shape[1 + axis], kernel.shape[axis]
        needed = -(-(starts[axis] + y.shape[1 + axis]) // stride)
        steps.append(min(max(size, needed), size + taps - 1))
        pads.append((taps - 1, steps[-1] - size))
    phases = b.emit(
        Op.Conv2d if x.rank == 4 else Op.Conv3d,
        x,
        kernel,
        shape=(x.shape[0], *steps, kernel.shape[-1]),
        stride=[1] * len(strides),
        pad_amount=pads,
        group=group,
    )
    if group > 1:
        phases = b.transpose(
            b.reshape(phases, (-1, group, prod(strides), w.shape[-1])), (0, 2, 1, 3)
        )
    for axis, stride in enumerate(strides[:-1]):
        outer = x.shape[0] * prod(steps[: axis + 1]) * prod(strides[:axis])
        split = b.reshape(phases, (outer, prod(steps[axis + 1 :]), stride, -1))
        phases = b.transpose(split, (0, 2, 1, 3))
    whole = b.reshape(phases, (x.shape[0], *np.multiply(steps, strides), y.shape[-1]))
    margins = [
        (-s, s + n - m) for s, n, m in zip((0, *starts, 0), y.shape, whole.shape, strict=True)
    ]
    return add(b, padded(b, whole, margins), next(iter(bias), None))


def _phase_kernel(b: Editor, w: Tensor, strides: tuple[int, ...], group: int) -> Tensor:
    """From [*taps, channels, filters / group] to [*fewer taps, channels / group, all phases]."""
    *taps, channels, filters = w.shape
    fewer, zero = [-(-k // s) for k, s in zip(taps, strides, strict=True)], prod(taps)
    growth = [(0, n * s - k) for n, s, k in zip(fewer, strides, taps, strict=True)]
    numbers = np.pad(np.arange(zero).reshape(taps), growth, constant_values=zero)
    numbers = numbers.reshape([n for pair in zip(fewer, strides, strict=True) for n in pair])
    steps, phases = range(0, numbers.ndim, 2), range(1, numbers.ndim, 2)
    order = np.flip(numbers, tuple(steps)).transpose(*steps, *phases).reshape(-1)
    rows = b.concat([b.reshape(w, (zero, -1)), b.full((1, channels * filters), 0, w.dtype)], 0)
    chosen = b.reshape(b.take(rows, order, 0), (prod(fewer), prod(strides), group, -1, filters))
    return b.reshape(b.transpose(chosen, (0, 3, 2, 1, 4)), (*fewer, channels // group, -1))
