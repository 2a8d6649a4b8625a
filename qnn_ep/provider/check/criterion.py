"""Decides whether an output is wrong, or only as noisy as its arithmetic must be.

The thresholds part two groups. Of 103 models, the seven that HTP miscomputes are under 26 dB, and
18 to 52 dB below what half precision leaves. The others have 31 dB or more, or, as 8-bit
transformers, are within 15 dB of it. That floor ignores overflow, so an overflow is a mismatch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qnn_ep.ir.tensor import HALF_MAX, Array

# In dB. An output is wrong if it is under `GOOD_DB`, and that far below what rounding leaves of it.
GOOD_DB, _BELOW_HALF, _BELOW_QUANTIZATION = 30.0, 15.0, 10.0
_BEST_IN_HALF = 60.0
# In a quantized model, any small change rounds many ties the other way. That costs up to this much
# more than quantizing does, and is then no sign that half precision itself is lacking.
_FLIPPED_TIES = 6.0
# With no quantization to excuse it, less is of no use, whatever half precision does to it.
_LEAST_IN_FLOAT = 25.0
# A few wrong elements hardly move the SQNR. They show as errors that are a real share of their
# element, far above the other errors, and far above what rounding does anywhere.
_LARGE_ERROR, _STANDS_OUT, _BEYOND_ROUNDING = 0.1, 12.0, 5.0
# Deep float models that are right come out up to 11 times as noisy as rounding each value explains.
_BEYOND_HALF = 15.0
# Where terms cancel, float32 leaves up to the first, and half precision up to the second.
_FLOAT32_DUST, _HALF_DUST = 2.0**-20, 2.0**-11
# Channels that are this many times smaller than their tensor are judged apart, at their own scale.
_SMALLER, _MOST_GROUPS, _MOST_CHANNELS = 16.0, 4, 4096
# It takes so many rows to tell, or twice as many among more channels, lest one be small by chance.
_LEAST_ROWS, _FEW_CHANNELS = 4, 32
# They take up noise from the large ones, so in dB they need less: the first, unless they are within
# the second of what rounding leaves, and in any case the third.
_GOOD_APART, _BELOW_HALF_APART, _LEAST_APART = 20.0, 20.0, 12.0
FEW_NUMBERS = 4  # An output of fewer, such as one logit, may be near zero by chance.
# A smaller signal counts as this much: in such channels, and in probabilities.
_LEAST_CHANNEL, _LEAST_PROBABILITY = 1e-3, 0.05


class Deviation(NamedTuple):
    """Errors are relative to their element, or to a typical one if that is larger."""

    sqnr_db: float
    largest: float = 0.0
    typical: float = 0.0  # Their root mean square.

    @property
    def peakiness(self) -> float:
        return self.largest / self.typical if self.typical else 0.0


class Floors(NamedTuple):
    """What the CPU provider makes of an output when it rounds more, or less."""

    in_half: Array
    unquantized: Array | None  # None if it quantizes no activation.
    is_defined: Array  # False where the output depends on an attention row that is all masked.


class Output:
    """One output of the CPU provider, ready to be compared with.

    A quantized one is taken about its median, which stands for its zero point. In a mask, all
    huge values are alike. One that `has_probabilities` may hold other numbers beside them.
    `terms` gives the largest magnitude that the output was computed from. An output of few numbers
    counts as at least its `usual_size`. Both are dear, and only asked for in doubt.
    """

    def __init__(
        self,
        expected: Array,
        *,
        is_quantized: bool,
        is_mask: bool,
        has_probabilities: bool = False,
        is_probability: bool = False,
        terms: Callable[[], float] = lambda: 1.0,
        usual_size: Callable[[], float] | None = None,
    ) -> None:
        self._is_quantized, self._is_mask, self._shape = is_quantized, is_mask, expected.shape
        self._terms, self._usual_size = terms, usual_size
        self._least_signal = _LEAST_PROBABILITY * is_probability
        self._least_channel = _LEAST_PROBABILITY if has_probabilities else _LEAST_CHANNEL
        self._centre = float(np.median(expected)) if is_quantized and expected.size else 0.0
        self._expected = self._real(expected)

    def _real(self, stored: Array) -> Array:
        real = stored.astype(np.float64).reshape(-1) - self._centre
        if self._is_mask:
            real[np.abs(real) >= HALF_MAX / 2] *= np.inf
        return real

    def deviation(
        self, actual: Array, is_defined: Array | None = None, slack: float = 1, least: float = 0
    ) -> Deviation:
        """Elements for which the CPU provider has NaN have no right value, and do not count.

        Nor does a quantized one that is off by `slack` steps, as when a tie falls the other way.
        A signal under `least` counts as that.
        """
        want, got = self._expected, self._real(actual)
        counts = ~np.isnan(want) & ~(np.isinf(want) & (want == got))
        if is_defined is not None:
            counts &= is_defined.reshape(-1)
        if not counts.all():
            want, got = want[counts], got[counts]
        with np.errstate(all="ignore"):
            errors = np.abs(got - want)
            if self._is_quantized:
                errors[errors <= slack] = 0
            if not errors.any() or _is_dust(want, got, self._terms):
                return Deviation(math.inf)
            power = max(float(np.mean(np.square(want))), least**2, self._least_signal**2)
            noise = np.mean(np.square(errors))
            if not (0 < power < math.inf and noise < math.inf):
                return Deviation(-math.inf, math.inf, math.inf)
            if self._usual_size and noise * 10 ** (GOOD_DB / 10) > power:
                power = max(power, self._usual_size() ** 2)
            errors /= np.maximum(np.abs(want), np.sqrt(power))
            typical = float(np.sqrt(np.mean(np.square(errors))))
            return Deviation(float(10 * np.log10(power / noise)), float(errors.max()), typical)

    def _floor(self, disturbed: Array, is_defined: Array, least: float = 0) -> Deviation:
        """An element that is no number, as after 0 / 0, would excuse any error in the others."""
        return self.deviation(disturbed, is_defined & np.isfinite(disturbed), 0, least)

    @cached_property
    def _small_channels(self) -> Sequence[Array]:
        return small_channels(np.square(self._expected).reshape(self._shape))

    def _is_small_by_chance(self, group: Array) -> bool:
        """As channels are that are mostly zero, after a Relu."""
        return bool(2 * np.count_nonzero(self._expected[group.reshape(-1)]) <= group.sum())

    def worst_db(self, actual: Array, channels: Sequence[Array], least: float = 0) -> float:
        """Of the whole, and of each mask of `channels`. A signal under `least` counts as that."""
        groups = (x for x in channels if not self._is_small_by_chance(x))
        parts = (self.deviation(actual, x, 1, self._least_channel) for x in groups)
        return min(each.sqnr_db for each in (self.deviation(actual, least=least), *parts))

    def is_under(self, actual: Array, least_db: float) -> bool:
        """Whether any part of it has less, or that much less than is good for small channels."""
        found, apart = self.deviation(actual), least_db - GOOD_DB + _GOOD_APART
        groups = (self.deviation(actual, x, 1, self._least_channel) for x in self._small_channels)
        is_low = found.sqnr_db < least_db or _has_outliers(found)
        return is_low or any(group.sqnr_db < apart for group in groups)

    def problem(self, actual: Array, floors: Callable[[], Floors]) -> str | None:
        """What is wrong with `actual`, in words. `floors` is dear, and only asked for in doubt."""
        problems = (self._channels_problem(actual, x, floors) for x in self._small_channels)
        return self._whole_problem(actual, floors) or next(filter(None, problems), None)

    def _channels_problem(
        self, actual: Array, group: Array, floors: Callable[[], Floors]
    ) -> str | None:
        if self.deviation(actual, group, 1, self._least_channel).sqnr_db >= _GOOD_APART:
            return None
        in_half, unquantized, is_defined = floors()
        counts, scale = group & is_defined, self._least_channel
        found = self.deviation(actual, counts, 1, scale).sqnr_db
        least = self._floor(in_half, counts, scale).sqnr_db - _BELOW_HALF_APART
        if unquantized is not None:
            least = min(least, self._floor(unquantized, counts, scale).sqnr_db - _BELOW_HALF_APART)
        elif not self._is_small_by_chance(group):
            least = max(least, _LEAST_APART)
        if found >= min(least, _GOOD_APART):
            return None
        return f"has {found:.1f} dB against the CPU provider in its channels of small values"

    def _whole_problem(self, actual: Array, floors: Callable[[], Floors]) -> str | None:
        if not _is_doubtful(self.deviation(actual)):
            return None
        in_half, unquantized, is_defined = floors()
        found, half = self.deviation(actual, is_defined), self._floor(in_half, is_defined)
        if not _is_doubtful(found):
            return None
        least, rounding = max(min(GOOD_DB, half.sqnr_db - _BELOW_HALF), _LEAST_IN_FLOAT), half
        if unquantized is not None:
            steps = self._floor(unquantized, is_defined)
            least = least if half.sqnr_db < steps.sqnr_db - _FLIPPED_TIES else GOOD_DB
            least, rounding = min(least, steps.sqnr_db - _BELOW_QUANTIZATION), min(half, steps)
        figures = f"{found.sqnr_db:.1f} dB against the CPU provider"
        if found.sqnr_db < least:
            floor = min(rounding.sqnr_db, _BEST_IN_HALF)
            return f"has {figures}, where rounding alone would leave {floor:.1f} dB"
        times = _BEYOND_HALF if unquantized is None else _BEYOND_ROUNDING
        is_beyond = found.largest > times * rounding.largest
        if _has_outliers(found) and is_beyond and found.peakiness > rounding.peakiness:
            return f"has {figures}, with a few elements off by up to {found.largest:.0%}"
        return None


def small_channels(squares: Array, least_rows: int = 0) -> list[Array]:
    """Masks of the elements in channels of like size. Any axis may be that of the channels."""
    squares = np.nan_to_num(squares, nan=0, posinf=0)
    found: list[Array] = []
    for axis, count in enumerate(squares.shape):
        least = least_rows or (_LEAST_ROWS if count <= _FEW_CHANNELS else 2 * _LEAST_ROWS)
        if not 1 < count <= min(_MOST_CHANNELS, squares.size // least):
            continue
        others = tuple(a for a in range(squares.ndim) if a != axis)
        if not _levels(squares.mean(others)).any():
            continue
        rows = _distinct(np.moveaxis(squares, axis, -1).reshape(-1, count))
        levels = np.expand_dims(_levels(rows.mean(0)) * (len(rows) >= least), others)
        groups = (levels == level for level in np.unique(levels[levels >= 1]))
        found += (np.broadcast_to(group, squares.shape) for group in groups)
    return found


def _levels(powers: Array) -> Array:
    """How many times over each channel is `_SMALLER` than the whole."""
    with np.errstate(all="ignore"):
        levels = np.floor(np.log(powers.mean() / powers) / np.log(_SMALLER**2))
    return np.where(powers > 0, np.clip(levels, 0, _MOST_GROUPS), 0)


def _distinct(rows: Array) -> Array:
    """Padding and constant inputs repeat a row, in which some elements are small by chance."""
    marks = np.sqrt(rows) @ np.random.default_rng(0).standard_normal(rows.shape[1])
    leading_bits = marks.view(np.int64) >> 39  # 13 of the mantissa's, so that noise is ignored.
    return rows[np.unique(leading_bits, return_index=True)[1]]


def _has_outliers(found: Deviation) -> bool:
    return found.largest > _LARGE_ERROR and found.peakiness > _STANDS_OUT


def _is_doubtful(found: Deviation) -> bool:
    return found.sqnr_db < GOOD_DB or _has_outliers(found)


def _is_dust(want: Array, got: Array, terms: Callable[[], float]) -> bool:
    """Whether both are only what rounding leaves of zero. An underflow gives less, not more."""
    expected, actual = np.abs(want).max(), np.abs(got).max()
    if not (expected <= _FLOAT32_DUST and 8 * expected < actual <= _HALF_DUST):
        return False
    size = terms() or 1  # Small terms leave less.
    return bool(expected <= _FLOAT32_DUST * size and actual <= _HALF_DUST * size)
