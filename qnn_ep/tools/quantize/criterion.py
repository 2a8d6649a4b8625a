"""One sample's accuracy in dB, by the self-check's criterion: each channel at its own scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from qnn_ep.ir.tensor import Array
from qnn_ep.provider.check.criterion import FEW_NUMBERS, Output, small_channels
from qnn_ep.provider.check.probabilities import probability_makers
from qnn_ep.tools.measure.accuracy import worst_float_db
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.inputs import Feed

_LEAST_IN_A_CHANNEL = 16  # Over the samples. Among thousands, some with fewer are small by chance.


class Criterion:
    """`examples` are the float model's outputs for some samples."""

    def __init__(self, graph: OnnxGraph, examples: Iterable[Feed]) -> None:
        self._graph = graph
        sizes: dict[str, list[float]] = {}
        squares: dict[str, Array | None] = {}  # Their sum, while the shape stays the same.
        self.mixed: set[str] = set()  # The outputs that have channels of different scale.
        self.numbers: list[int] = []  # How many each example is judged on.
        for outputs in examples:
            floats = _floats(outputs)
            self.numbers.append(min((y.size for y in (floats or outputs).values()), default=0))
            for name, y in floats.items():
                if 0 < y.size < FEW_NUMBERS:
                    sizes.setdefault(name, []).append(float(np.abs(y).max()))
                own, total = np.square(y, dtype=np.float64), squares.get(name, np.zeros(y.shape))
                squares[name] = None if total is None or total.shape != y.shape else total + own
                self.mixed.update([name] if small_channels(own, _LEAST_IN_A_CHANNEL) else ())
        self._typical = {name: float(np.median(each)) for name, each in sizes.items()}
        least = math.ceil(_LEAST_IN_A_CHANNEL / len(self.numbers))
        self._channels = {
            (name, total.shape): small_channels(total, least)
            for name, total in squares.items()
            if total is not None
        }
        self.mixed.update(name for (name, _), found in self._channels.items() if found)

    def channels(self, name: str, expected: Array) -> Sequence[Array]:
        """Masks of an output's small ones: in all examples, or if shapes differ, in this one."""
        if (found := self._channels.get((name, expected.shape))) is not None:
            return found
        return small_channels(np.square(expected, dtype=np.float64), _LEAST_IN_A_CHANNEL)

    def against(self, expected: Feed) -> Callable[[Feed], float]:
        """Gives the SQNR of a result's worst part."""
        if not (floats := _floats(expected)):
            return partial(worst_float_db, expected)
        judges = {name: self._judge_of(name, y) for name, y in floats.items()}
        return lambda actual: min(judge(actual[name]) for name, judge in judges.items())

    def _judge_of(self, name: str, want: Array) -> Callable[[Array], float]:
        has_probabilities = bool(probability_makers(name, self._graph.producers))
        output = Output(
            want,
            is_quantized=False,
            is_mask=False,
            has_probabilities=has_probabilities,
            is_probability=has_probabilities and self._graph.producers[name].op != "Softmax",
        )
        least = self._typical.get(name, 0) if want.size < FEW_NUMBERS else 0
        channels = self.channels(name, want)
        return lambda y: output.worst_db(y, channels, least) if y.shape == want.shape else -math.inf


def _floats(outputs: Feed) -> Feed:
    return {name: y for name, y in outputs.items() if y.dtype.kind == "f"}
