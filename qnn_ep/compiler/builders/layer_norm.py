"""Layer norm, RMS norm, and the operators that are built on them.

QNN's own ops keep their sums of squares in more than half precision, so every form ends in one.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod, sqrt

from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.maths import (
    add,
    at_least,
    divide,
    multiply,
    power,
    reduced,
    require_float,
    subtract,
)
from qnn_ep.ir.source import FUSED
from qnn_ep.ir.tensor import FLOAT32, HALF_MIN_NORMAL

Outputs = tuple[Tensor | None, ...]


@builder("Normalize", domain=FUSED)
def normalize(
    b: Emitter,
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axes: Sequence[int],
    epsilon: float,
    centred: bool = True,
) -> Tensor:
    """Over any axes. `scale` and `bias` broadcast against `x` as in Mul and Add."""
    require_float(x)
    inner = sorted({b.axis(x, axis) for axis in axes})
    outer = [axis for axis in range(x.rank) if axis not in inner]
    width = prod(x.shape[axis] for axis in inner)

    def as_vector(parameter: Tensor | None) -> Tensor | None:
        """None unless the parameter is the same for every row."""
        if parameter is None or parameter.rank > x.rank:
            return None
        sizes = (1,) * (x.rank - parameter.rank) + parameter.shape
        if any(sizes[a] not in ((1, x.shape[a]) if a in inner else (1,)) for a in range(x.rank)):
            return None
        row = b.reshape(parameter, [sizes[axis] for axis in inner])
        return b.reshape(b.broadcast_to(row, [x.shape[axis] for axis in inner]), (width,))

    gamma = as_vector(scale)
    beta = as_vector(bias) if centred and (gamma or not scale) else None
    moved = b.transpose(x, outer + inner)
    leading = moved.shape[: len(outer)]
    rows = b.reshape(moved, (*(leading if 0 < len(outer) < 4 else [prod(leading)]), width))
    y = b.emit(
        Op.LayerNorm if centred else Op.RmsNorm,
        rows,
        gamma or b.full([width], 1, x.dtype),
        beta or b.full([width], 0, x.dtype),
        shape=rows.shape,
        axes=[rows.rank - 1],
        epsilon=epsilon,
    )
    y = b.transpose(b.reshape(y, moved.shape), [(outer + inner).index(a) for a in range(x.rank)])
    return add(b, multiply(b, y, None if gamma else scale), None if beta else bias)


def _inverse_rms(b: Emitter, x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """1 / sqrt(mean(x * x) + epsilon), from fractions of the largest element."""
    floor = b.scalar(sqrt(epsilon), like=x)
    peak = reduced(b, Op.ReduceMax, b.emit(Op.ElementWiseAbs, x), axes)
    peak = at_least(b, peak, max(sqrt(epsilon), HALF_MIN_NORMAL))
    mean = reduced(b, Op.ReduceMean, power(b, divide(b, x, peak), 2), axes)
    shifted = add(b, mean, power(b, divide(b, floor, peak), 2))
    return divide(b, b.emit(Op.ElementWiseRsqrt, shifted), peak)


def _statistics(b: Emitter, x: Tensor, axes: Sequence[int], epsilon: float) -> Outputs:
    """The optional second and third outputs: the mean, and the inverse standard deviation."""
    if not (b.wants(1) or b.wants(2)):
        return None, None
    mean = reduced(b, Op.ReduceMean, x, axes)
    inverse = _inverse_rms(b, subtract(b, x, mean), axes, epsilon)
    return b.cast(mean, FLOAT32), b.cast(inverse, FLOAT32)


@builder("LayerNormalization")
def layer_norm(
    b: Emitter,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Outputs:
    axes = range(b.axis(x, axis), x.rank)
    y = normalize(b, b.cast(x, scale.dtype), scale, bias, axes=axes, epsilon=epsilon)
    return y, *_statistics(b, x, axes, epsilon)


@builder("RMSNormalization")
@builder("SimplifiedLayerNormalization")
def rms_norm(
    b: Emitter,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Outputs:
    axes = range(b.axis(x, axis), x.rank)
    y = normalize(b, b.cast(x, scale.dtype), scale, axes=axes, epsilon=epsilon, centred=False)
    return y, b.cast(_inverse_rms(b, x, axes, epsilon), FLOAT32) if b.wants(1) else None


@builder("SkipLayerNormalization", domain="com.microsoft")
def skip_layer_norm(
    b: Emitter,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Outputs:
    summed = add(b, add(b, x, skip), bias)
    y = normalize(b, summed, gamma, beta, axes=[-1], epsilon=epsilon)
    return y, *_statistics(b, summed, [-1], epsilon), summed


@builder("SkipSimplifiedLayerNormalization", domain="com.microsoft", limits="no mean output")
def skip_rms_norm(
    b: Emitter,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Outputs:
    summed = add(b, add(b, x, skip), bias)
    y = normalize(b, summed, gamma, axes=[-1], epsilon=epsilon, centred=False)
    inverse = b.cast(_inverse_rms(b, summed, [-1], epsilon), FLOAT32) if b.wants(2) else None
    return y, None, inverse, summed


@builder("EmbedLayerNormalization", domain="com.microsoft")
def embed_layer_norm(
    b: Emitter,
    ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    positions: Tensor | None = None,
    segments: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Outputs:
    require(words and positions, "an embedding table is missing")
    position_ids = position_ids or b.constant(range(ids.shape[1]), ids.dtype)
    summed = add(b, b.onnx.Gather(words, ids), b.onnx.Gather(positions, position_ids))
    if segment_ids:
        summed = add(b, summed, b.onnx.Gather(segments, segment_ids))
    lengths = b.full(ids.shape[:1], 0, ids.dtype)
    if mask and b.wants(1):
        lengths = b.onnx.ReduceSum(mask, [1], keepdims=0)
    return normalize(b, summed, gamma, beta, axes=[-1], epsilon=epsilon), lengths, summed


@builder("MeanVarianceNormalization", since=9)
def mean_variance_norm(b: Emitter, x: Tensor, *, axes: Sequence[int] = (0, 2, 3)) -> Tensor:
    return normalize(b, x, axes=axes, epsilon=1e-18)  # ONNX adds 1e-9 to the deviation.


@builder("MeanVarianceNormalization")
def legacy_mean_variance_norm(
    b: Emitter, x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1
) -> Tensor:
    axes = [axis for axis in range(x.rank) if axis != 1 or across_channels]
    if normalize_variance:
        return mean_variance_norm(b, x, axes=axes)
    return subtract(b, x, reduced(b, Op.ReduceMean, x, axes))
