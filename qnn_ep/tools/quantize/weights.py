"""Rounds the weights of a product so that its results change least."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from qnn_ep.ir.encodings import MAX_WEIGHT16
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.quantize.network import Layer, Network, Weights
from qnn_ep.tools.quantize.statistics import Channels

_STEPS = {4: 7, 8: 127, 16: MAX_WEIGHT16}
_SHRINKS = {4: np.linspace(1, 0.5, 6), 8: np.linspace(1, 0.85, 4), 16: np.ones(1)}
_SMOOTHING_POWERS = 0, 0.25, 0.5, 0.75
_MOST_SMOOTHING = 16  # The largest factor over the least. More harms the norm's own weights.


class Rounded(NamedTuple):
    constants: Mapping[str, Array]  # The weights as real values, and the bias that corrects them.
    scales: Array
    axis: int | None


def _by_channel(w: Array, axis: int | None) -> Array:
    """As [outputs, inputs, taps]."""
    if axis is None:
        return w.reshape(1, 1, -1)
    moved = np.moveaxis(w, axis, 0)
    return moved.reshape(*moved.shape[:2], -1)


def _for_each_weight(statistic: Array, w: Array, groups: int) -> Array:
    """A figure of each input channel, to go with weights of [outputs, inputs, taps]."""
    by_group = statistic.reshape(groups, -1, 1).astype(np.float32)
    return by_group if groups == 1 else by_group.repeat(len(w) // groups, 0)


def rounded(graph: OnnxGraph, weights: Weights, inputs: Channels | None, bits: int) -> Rounded:
    """Symmetric. Each output channel has its own scale, except with 16 bits."""
    stored, axis = np.asarray(graph.constant(weights.name)), weights.axis if bits < 16 else None
    w, steps = _by_channel(stored, axis), _STEPS[bits]
    is_known = inputs is not None and axis is not None
    importance = (
        _for_each_weight(inputs.mean_square, w, weights.groups) if inputs and is_known else 1
    )
    widest = np.maximum(np.abs(w).max((1, 2), keepdims=True), 1e-12) / np.float32(steps)

    def nearest(scales: Array) -> Array:
        return np.asarray(np.clip(np.rint(w / scales), -steps, steps) * scales)

    tried = [widest * np.float32(shrink) for shrink in _SHRINKS[bits]]
    errors = [(np.square(nearest(scales) - w) * importance).sum((1, 2)) for scales in tried]
    scales = np.take_along_axis(np.array(tried), np.argmin(errors, 0).reshape(1, -1, 1, 1), 0)[0]
    result = nearest(scales)
    moved_shape = np.moveaxis(stored, axis or 0, 0).shape
    constants = {weights.name: np.moveaxis(result.reshape(moved_shape), 0, axis or 0)}
    if inputs and is_known and weights.bias:
        shift = ((w - result) * _for_each_weight(inputs.mean, w, weights.groups)).sum((1, 2))
        constants[weights.bias] = graph.constant(weights.bias) + shift
    return Rounded(constants, scales.ravel(), axis)


def smoothed(
    graph: OnnxGraph, network: Network, inputs: Mapping[Layer, Channels]
) -> Iterator[tuple[str, Array]]:
    """New constants that move the outliers of a LayerNormalization into the weights after it.

    Its large channels then no longer magnify the rounding of their weights, nor take up the range.
    """
    for activation in network.activations:
        norm, readers = activation.source, [layer for layer, _ in activation.readers]
        if not norm or norm.node.op != "LayerNormalization" or norm.followers:
            continue
        parameters = [graph.constant(name) for name in norm.node.reads[1:]]
        products = [x.weights for x in readers if x.weights and x.weights.input_axis == -1]
        every_reader = {node for name in activation.names for node in graph.readers[name]}
        others = every_reader - {layer.node for layer in readers} - set(activation.moves)
        if (
            not readers
            or len(products) < len(readers)
            or any(node.op != "Shape" for node in others)
            or any(node.op != "Reshape" for node in activation.moves)
            or not set(activation.names).isdisjoint(graph.outputs)
            or any(
                layer not in inputs or p is None or p.shape != inputs[layer].mean.shape
                for layer in readers
                for p in parameters
            )
        ):
            continue
        matrices = [np.asarray(graph.constant(each.name)) for each in products]
        rows = [
            np.moveaxis(w, each.axis or 0, 0) for w, each in zip(matrices, products, strict=True)
        ]
        factors = _smoothing_factors(np.concatenate(rows), inputs[readers[0]].mean_square)
        for name, parameter in zip(norm.node.reads[1:], parameters, strict=True):
            yield name, parameter / factors
        for w, each in zip(matrices, products, strict=True):
            yield each.name, w * (factors if each.axis == 0 else factors[:, None])


def _smoothing_factors(w: Array, mean_square: Array) -> Array:
    """For weights of [outputs, inputs]. They are all 1 where smoothing does not pay."""
    sizes = np.sqrt(np.maximum(mean_square, 1e-12))

    def factors(power: float) -> Array:
        relative = (sizes / np.median(sizes)) ** power
        return np.asarray(np.clip(relative, 1 / 4, _MOST_SMOOTHING / 4), np.float32)

    def rounding_noise(factors: Array) -> float:
        steps = np.abs(w * factors).max(1)
        return float(np.square(steps).sum() * (mean_square / np.square(factors)).sum())

    return min(map(factors, _SMOOTHING_POWERS), key=rounding_noise)
