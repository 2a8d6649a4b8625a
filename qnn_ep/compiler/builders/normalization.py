"""Normalizations with parameters for each channel, and those by a length."""

from __future__ import annotations

from math import prod

import numpy as np

from qnn_ep.compiler.builders.layer_norm import normalize
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.maths import (
    add,
    at_least,
    divide,
    lp_norm,
    multiply,
    power,
    reduced,
    require_float,
    subtract,
)
from qnn_ep.ir.ops import OpDef
from qnn_ep.ir.tensor import FLOAT32, HALF_MIN_NORMAL


def _on_image(b: Emitter, op: OpDef, x: Tensor, *operands: Tensor, **params: float) -> Tensor:
    """Run an op that takes [batch, height, width, channels] on [batch, channels, ...]."""
    require_float(x)
    require(x.rank >= 2, "the input has no channel axis")
    if x.rank == 2 and op is Op.Batchnorm:  # One image with a row of pixels is faster than many.
        return b.reshape(b.emit(op, b.with_rank(x, 4), *operands), x.shape)
    image = b.reshape(x, (*x.shape[:2], prod(x.shape[2:-1]), prod(x.shape[2:][-1:])))
    image = b.moveaxis(image, 1, -1)
    y = b.emit(op, image, *operands, shape=image.shape, dtype=None, **params)
    return b.reshape(b.moveaxis(y, -1, 1), x.shape)


def _for_channels(b: Emitter, parameter: Tensor, x: Tensor) -> Tensor:
    """The parameter, shaped to broadcast against `x` from its second axis."""
    return b.reshape(parameter, parameter.shape + (1,) * max(0, x.rank - 1 - parameter.rank))


@builder("BatchNormalization", since=7, limits="training mode from opset 14")
def batch_norm(
    b: Emitter,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor | tuple[Tensor, ...]:
    if training_mode:
        return _train(b, x, scale, bias, mean, variance, epsilon, momentum)
    require(b.output_count == 1, "training mode is supported from opset 14")
    scale, bias, mean, variance = (b.cast(p, FLOAT32) for p in (scale, bias, mean, variance))
    gain = multiply(b, scale, b.emit(Op.ElementWiseRsqrt, add(b, variance, epsilon)))
    if gain.rank == 1 and x.rank > 1 and all(p.is_constant for p in (gain, mean, bias)):
        offset = subtract(b, bias, multiply(b, mean, gain))
        return _on_image(b, Op.Batchnorm, x, b.cast(gain, x.dtype), b.cast(offset, x.dtype))
    gain, bias, mean = (_for_channels(b, b.cast(p, x.dtype), x) for p in (gain, bias, mean))
    return add(b, multiply(b, subtract(b, x, mean), gain), bias)


def _train(
    b: Emitter,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    momentum: float,
) -> tuple[Tensor, ...]:
    def updated(running: Tensor, current: Tensor) -> Tensor:
        current = b.cast(b.reshape(current, running.shape), running.dtype)
        return add(b, multiply(b, running, momentum), multiply(b, current, 1 - momentum))

    axes = [axis for axis in range(x.rank) if axis != 1]
    scale, bias = (_for_channels(b, b.cast(p, x.dtype), x) for p in (scale, bias))
    centre = reduced(b, Op.ReduceMean, x, axes)
    spread = reduced(b, Op.ReduceMean, power(b, subtract(b, x, centre), 2), axes)
    y = normalize(b, x, scale, bias, axes=axes, epsilon=epsilon)
    return y, updated(mean, centre), updated(variance, spread)


@builder("InstanceNormalization", since=6)
def instance_norm(
    b: Emitter, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return _on_image(b, Op.InstanceNorm, x, scale, bias, epsilon=epsilon)


@builder("GroupNormalization", since=18)
def group_norm(
    b: Emitter,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    channels = x.shape[1]
    require(num_groups > 0 and channels % num_groups == 0, "the groups do not divide the channels")
    if scale.size != channels:  # Before opset 21, a group's channels share their parameters.
        groups = np.arange(channels) // (channels // num_groups)
        scale, bias = b.take(scale, groups, 0), b.take(bias, groups, 0)
    return _on_image(b, Op.GroupNorm, x, scale, bias, epsilon=epsilon, group=num_groups)


@builder("LpNormalization")
def lp_normalization(b: Emitter, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require_float(x)
    require(p in (1, 2), "p must be 1 or 2")
    moved = b.moveaxis(x, axis, -1)
    rows = moved if x.rank <= 4 else b.reshape(moved, (prod(moved.shape[:-1]), moved.shape[-1]))
    y = b.emit(Op.L2Norm, rows, axis=rows.rank - 1, epsilon=1e-12)
    if p == 1:  # Rows of length one have sums that are in range, and only zero if they are zero.
        y = divide(b, y, at_least(b, lp_norm(b, y, -1, 1), HALF_MIN_NORMAL))
    return b.moveaxis(b.reshape(y, moved.shape), -1, axis)


@builder("LRN", limits="an odd size")
def lrn(
    b: Emitter, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require(size % 2, "the size must be odd")
    return _on_image(b, Op.Lrn, x, alpha=alpha / size, beta=beta, bias=bias, radius=size // 2)
