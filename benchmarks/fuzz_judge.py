"""The fuzzer's judge, which shares nothing with the self-check.

An output is wrong if its error is over a tenth of it (20 dB), or one element's is over half, and
that is several times the network's own noise: what quantizing costs, and what jittering does.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from fuzz_graphs import to_onnx
from fuzz_runs import Case, on_cpu

_WHOLE, _ONE_ELEMENT, _TIMES_NOISE = 0.1, 0.5, 4.0
_NEGLIGIBLE = 1e-3  # For inputs of 1 or more. Smaller ones may be squared, and so is this.
# A whole output is excused only where float32 is unsteady, and one element where half precision is.
_FLOAT_JITTER, _HALF_JITTER = 2.0**-20, 2.0**-10


def rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(array))))


def wrongness(arrays: Sequence[np.ndarray], negligible: float) -> str | None:
    """`arrays` are ours, then the CPU provider's: plain, unquantized, and with either jitter."""
    if arrays[0].shape != arrays[1].shape:
        return "another shape"
    stacked = np.array(arrays, "f8")
    stacked = stacked[:, np.isfinite(stacked[1:]).all(0)]  # Without what overflows float32.
    got, want = stacked[:2]
    if not got.size:
        return None
    if not np.isfinite(got).all():
        return "not finite"
    error, costs = np.abs(got - want), np.abs(stacked[2:] - want)
    if rms(error) > max(_WHOLE * rms(want), _TIMES_NOISE * rms(costs[:2].max(0)), negligible):
        return f"an error of {rms(error):.3g} on {rms(want):.3g}"
    room = max(_TIMES_NOISE * costs.max(), negligible)
    if (far := (error > _ONE_ELEMENT * np.maximum(np.abs(want), rms(want))) & (error > room)).any():
        return f"{far.sum()} of {far.size} elements, first {got[far][0]:.3g} for {want[far][0]:.3g}"
    return None


def judge(case: Case, results: Sequence[Sequence[np.ndarray]]) -> str | None:
    expected = on_cpu(case.model, case.feeds)
    if not first_fault(case, results, expected, expected, expected):
        return None  # As most are, which saves measuring the noise.
    models = (to_onnx(case.network, case.ranges, jitter=j) for j in (_FLOAT_JITTER, _HALF_JITTER))
    return first_fault(case, results, expected, *(on_cpu(m, case.feeds) for m in models))


def first_fault(case: Case, *results: Sequence[Sequence[np.ndarray]]) -> str | None:
    """An ArgMax is judged by the values that it picks, so that a near tie may go either way."""
    makers = {node.output: node for node in case.network.nodes}
    runs = zip(case.magnitudes, case.in_float, *results, strict=True)
    for number, (magnitude, values, *run) in enumerate(runs, 1):
        is_small = 0 < magnitude < 1 and case.network.format == "float"
        negligible = _NEGLIGIBLE * (magnitude**2 if is_small else 1)
        for name, *arrays in zip(case.network.outputs, *run, strict=True):
            arrays.insert(2, values[name])
            where = f"run {number}, at magnitude {magnitude:.1g}, {name}"
            if makers[name].op == "ArgMax":
                scores = values[str(makers[name].inputs[0])]
                if arrays[0].min() < 0 or arrays[0].max() >= scores.shape[-1]:
                    return f"{where}: an index is out of range"
                arrays = [np.take_along_axis(scores, indices, -1) for indices in arrays]
            if why := wrongness(arrays, negligible):
                return f"{where}: {why}"
    return None
