"""The measure of how far a result is from the right one."""

from __future__ import annotations

import numpy as np

from qnn_ep.ir.tensor import Array


def sqnr(expected: Array, actual: Array) -> float:
    """Signal over error in dB: infinite when equal, minus infinity when beyond comparison."""
    if expected.shape != actual.shape:
        return -np.inf
    with np.errstate(all="ignore"):
        signal, result = expected.astype(np.float64), actual.astype(np.float64)
        differs = (signal != result) & ~(np.isnan(signal) & np.isnan(result))
        if not differs.any():
            return np.inf
        power = np.square(signal[np.isfinite(signal)]).sum()
        ratio = float(10 * np.log10(power / np.square((signal - result)[differs]).sum()))
    return -np.inf if np.isnan(ratio) else ratio
