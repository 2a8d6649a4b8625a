"""Measures what each choice of precision would add to the error of the outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from qnn_ep._util import progress
from qnn_ep.tools.measure.sensitivity import Changes, Comparer, Rounding, Sensitivity
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.samples import Samples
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


class _Probe(NamedTuple):
    noises: ByBits  # To be filled.
    change: Callable[[int], Changes]  # For a number of bits.
    others: Mapping[int, float]  # The noise of other widths, over that of 8 bits.


def measure_noises(
    graph: OnnxGraph,
    network: Network,
    ranges: Mapping[Activation, Mapping[int, Range]],
    inputs: Mapping[Layer, Channels],
    samples: Samples,
    against: Comparer,
) -> Noises:
    """Measured at 8 bits, on the hardest sample and a typical one. Other widths are derived."""

    def of_activation(activation: Activation, bits: int) -> Changes:
        return {activation.names[0]: Rounding.covering(*ranges[activation][bits], bits)}

    def of_constants(layer: Layer, bits: int) -> Changes:
        arrays = {name: np.asarray(graph.constant(name)) for name in layer.constants}
        return {
            name: Rounding.covering(x.min(initial=0), x.max(initial=0), bits)(x)
            for name, x in arrays.items()
        }

    def of_weights(layer: Layer, bits: int) -> Changes:
        assert layer.weights
        return rounded(graph, layer.weights, inputs.get(layer), bits).constants

    noises, probes = Noises({}, {}, {}), []
    for each, by_bits in ranges.items():
        finer = {16: (by_bits[16].step(16) / by_bits[8].step(8)) ** 2}
        probes.append(
            _Probe(noises.activations.setdefault(each, {}), partial(of_activation, each), finer)
        )
    changed = []
    for layer in network.layers:
        if layer.constants and all(np.isfinite(graph.constant(x)).all() for x in layer.constants):  # type: ignore[arg-type]
            filled = noises.constants.setdefault(layer, {})
            probes.append(_Probe(filled, partial(of_constants, layer), {16: 2.0**-16}))
            changed += layer.constants
        if weights := layer.weights:
            others = {16: 2.0**-14}  # With one scale for all channels.
            if (
                weights.size >= _LEAST_4_BIT_WEIGHTS
                and weights.axis is not None
                and weights.groups == 1
            ):
                others[4] = 2.0**8
            probes.append(
                _Probe(noises.weights.setdefault(layer, {}), partial(of_weights, layer), others)
            )
            changed += filter(None, (weights.name, weights.bias))

    work = sum(x.multiplications + _ELEMENT_WORK * x.elements for x in network.layers) * len(probes)
    count = int(np.clip(_BUDGET // max(work, 1), 1, _MOST_SAMPLES))
    sensitivity = Sensitivity(graph, (each.names[0] for each in ranges), changed, against)
    coarse = {name: x for each in ranges for name, x in of_activation(each, 8).items()}
    ranked = np.argsort([-sensitivity.on([feed])(coarse) for feed in samples])
    telling = [*dict.fromkeys((ranked[0], ranked[len(ranked) // 2]))][:count]
    _run(sensitivity.on([*samples.picked(telling)]), probes, together=int(work // _BUDGET) + 1)
    return noises


def _run(noise_from: Callable[[Changes], float], probes: Sequence[_Probe], together: int) -> None:
    """In a large model, neighbours are tried `together`, and share the noise equally."""

    def noise(group: Sequence[_Probe], bits: int) -> float:
        changes = {name: x for probe in group for name, x in probe.change(bits).items()}
        return noise_from(changes) / len(group)

    for start in range(0, len(probes), together):
        progress.advance(f"tensor {start + 1} of {len(probes)}")
        group = probes[start : start + together]
        coarse = noise(group, 8)
        fine = {16: noise(group, 16)} if coarse * len(group) > _SATURATED else {}
        for probe in group:
            scaled = {bits: coarse * ratio for bits, ratio in probe.others.items()}
            probe.noises.update({8: coarse, **scaled, **fine})
