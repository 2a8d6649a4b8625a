"""Chooses each layer's precision, for the fewest cycles at a given noise.

The cycles here are a rough model that only proposes. The backend's estimate decides among the
proposals.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeAlias

import networkx

from qnn_ep.ir.chips import Chip
from qnn_ep.tools.measure.accuracy import db_of
from qnn_ep.tools.quantize.network import Activation, Layer, Network
from qnn_ep.tools.quantize.noises import Noises

# How many of each the NPU handles in one cycle, with 8-bit operands.
_WEIGHT_BYTES, _MULTIPLICATIONS, _ELEMENTS, _CONVERTED_ELEMENTS = 30, 16384, 96, 48
_OP_CYCLES = 1000
_FLOAT_CONVERSION = 4  # Converting to float costs this many conversions between 8 and 16 bits.
_PRICES = 3.0, 16.0  # The bounds on cycles for a unit of noise, as powers of ten.
_BISECTIONS = 12


class Precision(NamedTuple):
    """In bits. None for both is float, which HTP computes in half precision."""

    activations: int | None
    weights: int | None = None


FLOAT = Precision(None)
Precisions: TypeAlias = Mapping[Layer, Precision]


def uniform(network: Network, noises: Noises, bits: int) -> Precisions:
    plan = {x: Precision(bits, 8 if x.weights else None) for x in network.layers}
    return plan | dict.fromkeys(_unquantizable(network, noises), FLOAT)


def _unquantizable(network: Network, noises: Noises) -> list[Layer]:
    """The layers that read or write a tensor for which calibration found no range."""
    unbounded = (each for each in network.activations if each not in noises.activations)
    found = [layer for each in unbounded for layer in each.layers]
    return found + [x for x in network.layers if x.constants and x not in noises.constants]


def bits_of(activation: Activation, plan: Precisions) -> int | None:
    """The fewest bits that any of its layers rounds it to."""
    return min(filter(None, (plan[layer].activations for layer in activation.layers)), default=None)


def predicted_db(plan: Precisions, noises: Noises) -> float:
    total = sum(by_bits.get(bits_of(x, plan) or 0, 0) for x, by_bits in noises.activations.items())
    total += sum(_own_noise(layer, precision, noises) for layer, precision in plan.items())
    return db_of([max(total, 1e-15)])


def _own_noise(layer: Layer, precision: Precision, noises: Noises) -> float:
    of_constants = noises.constants.get(layer, {}).get(precision.activations or 0, 0.0)
    return of_constants + noises.weights.get(layer, {}).get(precision.weights or 0, 0.0)


def _cycles(layer: Layer, precision: Precision) -> float:
    stored = layer.weights.size if layer.weights else 0
    if precision.activations is None:
        width, passes, stored = 3, 4, 2 * stored
    else:
        width = precision.activations // 8
        passes = width * (1 if layer.weights and precision.weights != 16 else width)
        stored = stored * (precision.weights or 0) // 8
    work = passes * layer.multiplications / _MULTIPLICATIONS + width * layer.elements / _ELEMENTS
    return stored / _WEIGHT_BYTES + work


def _conversion(activation: Activation) -> float:
    return _OP_CYCLES + activation.elements / _CONVERTED_ELEMENTS


class Chooser:
    def __init__(
        self, network: Network, noises: Noises, chip: Chip, least_weight_bits: int
    ) -> None:
        self._network, self._noises = network, noises
        self._chip, self._least_weight_bits = chip, least_weight_bits
        self._unquantizable = set(_unquantizable(network, noises))

    def plan(self, least_db: float, widths: Collection[int]) -> Precisions:
        """The cheapest that is predicted to reach `least_db`, or else the most accurate."""
        low, high = _PRICES
        best = self._at_price(10**high, widths)
        for _ in range(_BISECTIONS):
            plan = self._at_price(10 ** (middle := (low + high) / 2), widths)
            if predicted_db(plan, self._noises) >= least_db:
                best, high = plan, middle
            else:
                low = middle
        return best

    def _at_price(self, price: float, widths: Collection[int]) -> Precisions:
        """The least of cycles plus `price` times noise."""

        def cost(layer: Layer, precision: Precision) -> float:
            return _cycles(layer, precision) + price * _own_noise(layer, precision, self._noises)

        def best(layer: Layer, bits: int) -> Precision:
            has_wide = bits == 16 and self._chip.has_wide_weights
            allowed = range(self._least_weight_bits, 17 if has_wide else 16)
            weights = [w for w in self._noises.weights.get(layer, ()) if w in allowed]
            options = [Precision(bits, each) for each in weights] or [Precision(bits)]
            return min(options, key=lambda precision: cost(layer, precision))

        layers = [x for x in self._network.layers if x not in self._unquantizable]
        wide: Collection[Layer] = layers
        if 8 in widths:
            wide = self._wide_layers(
                {x: cost(x, best(x, 16)) - cost(x, best(x, 8)) for x in layers}, price
            )
        plan = dict.fromkeys(self._network.layers, FLOAT)
        plan |= {layer: best(layer, 16 if layer in wide else 8) for layer in layers}
        if not self._chip.has_half:
            return plan
        # Half precision takes the layers around a tensor whose range is too much for 16 bits, and
        # those whose weights need more bits than the chip has.
        for activation, noise in self._noises.activations.items():
            around = [layer for layer in activation.layers if plan[layer] != FLOAT]
            edges = 2 * _FLOAT_CONVERSION * _conversion(activation)
            added = sum(cost(layer, FLOAT) - cost(layer, plan[layer]) + edges for layer in around)
            if added < price * noise.get(bits_of(activation, plan) or 0, 0):
                plan |= dict.fromkeys(around, FLOAT)
        return plan

    def _wide_layers(self, extra: Mapping[Layer, float], price: float) -> set[Layer]:
        """Those to give 16 bits, found as a minimum cut. `extra` is what that adds to each."""
        flow = networkx.DiGraph()
        flow.add_nodes_from(("wide", "narrow"))
        for layer, cost in extra.items():
            edge = (layer.node.index, "narrow") if cost > 0 else ("wide", layer.node.index)
            flow.add_edge(*edge, capacity=round(abs(cost)))
        for number, (activation, noise) in enumerate(self._noises.activations.items()):
            # It has the noise of 8 bits unless all of its layers are wide, and is converted unless
            # all are alike. An edge with no capacity cannot be cut.
            conversion, coarser = _conversion(activation), price * max(noise[8] - noise[16], 0)
            flow.add_edge("wide", ("all wide", number), capacity=round(conversion + coarser))
            flow.add_edge(("all narrow", number), "narrow", capacity=round(conversion))
            for layer in filter(extra.__contains__, activation.layers):
                flow.add_edge(("all wide", number), layer.node.index)
                flow.add_edge(layer.node.index, ("all narrow", number))
        _, (wide, _) = networkx.minimum_cut(flow, "wide", "narrow")
        return {layer for layer in extra if layer.node.index in wide}
