"""What the calibration samples show of each tensor, and the ranges that follow from it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qnn_ep._util import progress
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.samples import Samples
from qnn_ep.tools.quantize.network import Activation, Layer, Network
from qnn_ep.tools.quantize.prepare import runs

_BINS = 1024
_SHRINKS = np.linspace(1, 0.3, 15)
# Other inputs will go beyond what the samples reached, and 16 bits have steps to spare.
_HEADROOM = 1.5
_BOUNDED = {"HardSigmoid": (0, 1), "Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1)}


class Range(NamedTuple):
    low: float
    high: float

    def step(self, bits: int) -> float:
        return max(self.high - self.low, 1e-4) / float(2**bits - 1)


class Channels(NamedTuple):
    """Of a product's input, for each channel."""

    mean: Array
    mean_square: Array


def input_channels(graph: OnnxGraph, network: Network, samples: Samples) -> dict[Layer, Channels]:
    axes = {
        layer: layer.weights.input_axis
        for layer in network.layers
        if layer.weights and layer.weights.input_axis is not None
    }
    sums: defaultdict[Layer, Array] = defaultdict(lambda: np.zeros((2, 1)))
    for values in runs(graph, [layer.node.reads[0] for layer in axes], samples):
        for layer, axis in axes.items():
            x = np.moveaxis(values[layer.node.reads[0]], axis, 0)
            if x.size:
                rows = x.reshape(len(x), -1).astype(np.float64)
                sums[layer] = sums[layer] + [rows.mean(1), np.square(rows).mean(1)]
    finite = {layer: each for layer, each in sums.items() if np.isfinite(each).all()}
    return {layer: Channels(*each / len(samples)) for layer, each in finite.items()}


def activation_ranges(
    graph: OnnxGraph, network: Network, samples: Samples, held: Mapping[str, float]
) -> dict[Activation, dict[int, Range]]:
    """By bits. `held` has values that a tensor must be able to hold.

    One that is not finite has no entry, nor has one that is zero in every sample.
    """
    names = [name for each in network.activations for name in each.names]
    seen = dict.fromkeys(network.activations, Range(0.0, 0.0))
    for number, values in enumerate(runs(graph, names, samples), 1):
        progress.advance(f"sample {number} of {len(samples)}")
        for each, (low, high) in seen.items():
            pairs = [(values[x].min(initial=low), values[x].max(initial=high)) for x in each.names]
            seen[each] = Range(float(np.min(pairs)), float(np.max(pairs)))
    seen = {each: ends for each, ends in seen.items() if np.isfinite(ends.high - ends.low)}
    counts = {each: np.zeros(_BINS) for each in seen}
    for values in runs(graph, [each.names[0] for each in seen], samples):
        for each, ends in seen.items():
            fractions = (values[each.names[0]].ravel() - ends.low) / (ends.step(8) * 255)
            bins = np.clip((fractions * _BINS).astype(np.int32), 0, _BINS - 1)
            counts[each] += np.bincount(bins, minlength=_BINS)
    ranges = {}
    for each, ends in seen.items():
        if needed := [held[name] for name in each.names if name in held]:
            whole = Range(min(ends.low, *needed), max(ends.high, *needed))
            ranges[each] = dict.fromkeys((8, 16), whole)
        elif any(ends):
            op = maker.op if (maker := graph.producers.get(each.names[0])) else ""
            ranges[each] = {8: _least_error(ends, counts[each]), 16: widened(ends, op)}
    return ranges


def _least_error(seen: Range, counts: Array) -> Range:
    """The 8-bit range whose rounding and clipping add up to the least squared error."""
    centres = seen.low + (np.arange(_BINS) + 0.5) * (seen.high - seen.low) / _BINS
    lows, highs = seen.low * _SHRINKS, seen.high * _SHRINKS
    below = np.square(np.maximum(lows[:, None] - centres, 0)) @ counts
    above = np.square(np.maximum(centres - highs[:, None], 0)) @ counts
    rounding = np.square((highs - lows[:, None]) / 255) / 12 * counts.sum()
    errors = below[:, None] + above + rounding
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return Range(float(lows[low]), float(highs[high]))


def range_of(x: Array) -> Range:
    return Range(float(x.min()), float(x.max()))


def widened(seen: Range, op: str = "") -> Range:
    """The 16-bit range for the result of an op."""
    if op in _BOUNDED:
        return Range(*_BOUNDED[op])
    if op == "Clip":  # The range takes the place of the node.
        return seen
    return Range(seen.low * _HEADROOM, seen.high * _HEADROOM)
