"""Measures what each choice of precision would add to the error of the outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np

from qnn_ep._util import progress
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.measure.sensitivity import Rounding, Sensitivity
from qnn_ep.tools.measure.subject import Feed
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.quantize.network import Activation, Layer, Network
from qnn_ep.tools.quantize.statistics import Channels, Range
from qnn_ep.tools.quantize.weights import rounded

# The work of all runs together, in multiplications: a minute or two of one core. It is not a
# time, so that the same inputs give the same model.
_BUDGET = 4e12
_ELEMENT_WORK = 50  # Of an element of any result, in multiplications.
_MOST_SAMPLES = 2
_LEAST_4_BIT_WEIGHTS = 1 << 16  # Fewer do not stay small on the NPU.
_SATURATED = 0.1  # A larger noise says little about what finer steps would give.
ByBits: TypeAlias = dict[int, float]


@dataclass(eq=False)
class Noises:
    """Each is a share of the outputs' energy."""

    activations: dict[Activation, ByBits]
    constants: dict[Layer, ByBits]
    weights: dict[Layer, ByBits]


class _Change(NamedTuple):
    roundings: Mapping[str, Rounding]
    constants: Mapping[str, Array]


class _Trial(NamedTuple):
    noises: ByBits  # To be filled.
    change: Callable[[int], _Change]  # For a number of bits.
    others: Mapping[int, float]  # The noise of other widths, over that of 8 bits.


def measure_noises(
    graph: OnnxGraph,
    network: Network,
    ranges: Mapping[Activation, Mapping[int, Range]],
    inputs: Mapping[Layer, Channels],
    samples: Sequence[Feed],
) -> Noises:
    """Measured at 8 bits. Other widths follow from the size of their steps."""

    def of_activation(activation: Activation, bits: int) -> _Change:
        rounding = Rounding.covering(*ranges[activation][bits], bits)
        return _Change({activation.names[0]: rounding}, {})

    def of_constants(layer: Layer, bits: int) -> _Change:
        arrays = {name: np.asarray(graph.constant(name)) for name in layer.constants}
        grids = (
            Rounding.covering(x.min(initial=0), x.max(initial=0), bits) for x in arrays.values()
        )
        return _Change(
            {}, {name: grid(arrays[name]) for name, grid in zip(arrays, grids, strict=True)}
        )

    def of_weights(layer: Layer, bits: int) -> _Change:
        assert layer.weights
        return _Change({}, rounded(graph, layer.weights, inputs.get(layer), bits).constants)

    noises, trials = Noises({}, {}, {}), []
    for each, by_bits in ranges.items():
        finer = {16: (by_bits[16].step(16) / by_bits[8].step(8)) ** 2}
        trials.append(
            _Trial(noises.activations.setdefault(each, {}), partial(of_activation, each), finer)
        )
    changed = []
    for layer in network.layers:
        if layer.constants and all(np.isfinite(graph.constant(x)).all() for x in layer.constants):  # type: ignore[arg-type]
            filled = noises.constants.setdefault(layer, {})
            trials.append(_Trial(filled, partial(of_constants, layer), {16: 2.0**-16}))
            changed += layer.constants
        if weights := layer.weights:
            others = {16: 2.0**-14}  # With one scale for all channels.
            if (
                weights.size >= _LEAST_4_BIT_WEIGHTS
                and weights.axis is not None
                and weights.groups == 1
            ):
                others[4] = 2.0**8
            trials.append(
                _Trial(noises.weights.setdefault(layer, {}), partial(of_weights, layer), others)
            )
            changed += filter(None, (weights.name, weights.bias))

    work = sum(x.multiplications + _ELEMENT_WORK * x.elements for x in network.layers) * len(trials)
    count = int(np.clip(_BUDGET // max(work, 1), 1, _MOST_SAMPLES))
    sensitivity = Sensitivity(graph, (each.names[0] for each in ranges), changed, samples[:count])
    _run(sensitivity, trials, together=int(work // _BUDGET) + 1)
    return noises


def _run(sensitivity: Sensitivity, trials: Sequence[_Trial], together: int) -> None:
    """In a large model, neighbours are tried `together`, and share the noise equally."""

    def noise(group: Sequence[_Trial], bits: int) -> float:
        roundings, constants = zip(*(trial.change(bits) for trial in group), strict=True)
        merged = (dict(chain(*(each.items() for each in part))) for part in (roundings, constants))
        return sensitivity.noise(*merged) / len(group)

    for start in range(0, len(trials), together):
        progress.advance(f"tensor {start + 1} of {len(trials)}")
        group = trials[start : start + together]
        coarse = noise(group, 8)
        fine = {16: noise(group, 16)} if coarse * len(group) > _SATURATED else {}
        for trial in group:
            scaled = {bits: coarse * ratio for bits, ratio in trial.others.items()}
            trial.noises.update({8: coarse, **scaled, **fine})
