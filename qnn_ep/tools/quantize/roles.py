"""Checks the samples, and decides which to calibrate on and which to hold out."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from qnn_ep._util import progress
from qnn_ep.errors import InputError
from qnn_ep.tools.model.samples import Samples

_MOST_CALIBRATED = 128  # Calibration reads every tensor of each, several times.
_MOST_HELD_OUT = 4  # Each runs on the emulator, once for each candidate.


class Roles(NamedTuple):
    """The numbers are places in `samples`, all of which are screened."""

    samples: Samples
    calibration: Sequence[int]
    held_out: Sequence[int]


def assign_roles(given: Samples, masks: Container[str]) -> Roles:
    """Repeats count once, so that none has both roles. `masks` may hold minus infinity."""
    first, loudness = dict[bytes, int](), list[float]()
    for number, feed in enumerate(given):
        progress.advance(f"sample {number + 1} of {len(given)}")
        for name, x in feed.items():
            if (odd := x[~np.isfinite(x) & ~(np.isneginf(x) & (name in masks))]).size:
                what = "NaN" if np.isnan(odd).any() else "infinity"
                raise InputError(f"{given.each[number].label}: input '{name}' has {what}")
        content = b"".join(repr(x.shape).encode() + x.tobytes() for x in feed.values())
        if first.setdefault(hashlib.sha256(content).digest(), number) == number:
            signals = (x for name, x in feed.items() if name not in masks)
            loudness.append(sum(np.log1p(np.abs(x.astype(float)).max(initial=0)) for x in signals))
    if (count := len(first)) < 2:
        raise InputError(
            f"at least 2 different samples are needed, to calibrate on and to judge by; found "
            f"{count}"
        )
    # A rare loud sample sets the ranges. Among few, the loudest is just one more unseen input.
    loudest = {int(np.argmax(loudness))} if count > 3 * _MOST_HELD_OUT else set()
    others = [number for number in range(count) if number not in loudest]
    held_out = _spread(others, min(max(count // 3, 1), _MOST_HELD_OUT))
    others = [number for number in others if number not in held_out]
    calibration = sorted({*_spread(others, _MOST_CALIBRATED - 1), *loudest})
    return Roles(given.picked(first.values()), calibration, held_out)


def _spread(numbers: Sequence[int], count: int) -> list[int]:
    """One from each stretch. A fixed stride could keep hitting the same of several classes."""
    random, stretches = np.random.default_rng(0), np.array_split(numbers, min(count, len(numbers)))
    return [int(random.choice(stretch)) for stretch in stretches]
