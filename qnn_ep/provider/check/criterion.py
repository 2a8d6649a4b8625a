"""Decides whether an output is wrong, or only as noisy as its arithmetic must be.

docs/self-check.md has the evidence for the thresholds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qnn_ep.ir.tensor import HALF_MAX, Array

# In dB. An output is wrong if it is under `_GOOD`, and that far below what rounding leaves of it.
_GOOD, _BELOW_HALF, _BELOW_QUANTIZATION = 30.0, 15.0, 10.0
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
    huge values are alike.
    """

    def __init__(self, expected: Array, *, is_quantized: bool, is_mask: bool) -> None:
        self._is_quantized, self._is_mask = is_quantized, is_mask
        self._centre = float(np.median(expected)) if is_quantized and expected.size else 0.0
        self._expected = self._real(expected)

    def _real(self, stored: Array) -> Array:
        real = stored.astype(np.float64).reshape(-1) - self._centre
        if self._is_mask:
            real[np.abs(real) >= HALF_MAX / 2] *= np.inf
        return real

    def deviation(
        self, actual: Array, is_defined: Array | None = None, slack: float = 1
    ) -> Deviation:
        """Elements for which the CPU provider has NaN have no right value, and do not count.

        Nor does a quantized one that is off by `slack` steps, as when a tie falls the other way.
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
            if not errors.any() or _is_dust(want, got):
                return Deviation(math.inf)
            power, noise = np.mean(np.square(want)), np.mean(np.square(errors))
            if not (0 < power < math.inf and noise < math.inf):
                return Deviation(-math.inf, math.inf, math.inf)
            errors /= np.maximum(np.abs(want), np.sqrt(power))
            typical = float(np.sqrt(np.mean(np.square(errors))))
            return Deviation(float(10 * np.log10(power / noise)), float(errors.max()), typical)

    def _floor(self, disturbed: Array, is_defined: Array) -> Deviation:
        """An element that is no number, as after 0 / 0, would excuse any error in the others."""
        return self.deviation(disturbed, is_defined & np.isfinite(disturbed), slack=0)

    def problem(self, actual: Array, floors: Callable[[], Floors]) -> str | None:
        """What is wrong with `actual`, in words. `floors` is dear, and only asked for in doubt."""
        if not _is_doubtful(self.deviation(actual)):
            return None
        in_half, unquantized, is_defined = floors()
        found, half = self.deviation(actual, is_defined), self._floor(in_half, is_defined)
        if not _is_doubtful(found):
            return None
        least, rounding = min(_GOOD, half.sqnr_db - _BELOW_HALF), half
        if unquantized is None:
            least = max(least, _LEAST_IN_FLOAT)
        else:
            steps = self._floor(unquantized, is_defined)
            least = least if half.sqnr_db < steps.sqnr_db - _FLIPPED_TIES else _GOOD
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


def _has_outliers(found: Deviation) -> bool:
    return found.largest > _LARGE_ERROR and found.peakiness > _STANDS_OUT


def _is_doubtful(found: Deviation) -> bool:
    return found.sqnr_db < _GOOD or _has_outliers(found)


def _is_dust(want: Array, got: Array) -> bool:
    """Whether both are only what rounding leaves of zero. An underflow gives less, not more."""
    expected, actual = np.abs(want).max(), np.abs(got).max()
    return bool(expected <= _FLOAT32_DUST and 8 * expected < actual <= _HALF_DUST)
