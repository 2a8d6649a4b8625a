"""Puts an application's sessions on our provider, although it asks for another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import qnn_ep
from qnn_ep.api import provider_of

_REAL_SESSION = ort.InferenceSession
_FAINTEST = 1e-4  # In power. A score near zero is judged against this, and not against itself.


def _settings() -> ort.SessionOptions:
    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return settings


def decibels(got: np.ndarray, want: np.ndarray) -> float:
    if got.shape != want.shape or not np.isfinite(got).all():
        return -np.inf
    power = max(np.sum(np.square(want, dtype="f8")), _FAINTEST)
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(power / np.sum(np.square(got.astype("f8") - want))))


class Twin:
    """Our session. It is warmed up on zeros, and the CPU provider then repeats each run."""

    def __init__(self, ours: ort.InferenceSession, cpu: ort.InferenceSession) -> None:
        self._ours, self._cpu, self.decibels = ours, cpu, list[float]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ours, name)

    def state(self) -> qnn_ep.SessionState:
        return provider_of(self._ours).state()

    def run(self, names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[np.ndarray]:
        if not self.decibels:  # A scalar is a setting, and stays. A list has to stay a list.
            zeros = {name: np.zeros_like(x) for name, x in feed.items() if np.ndim(x)}
            lists = {name: x.tolist() for name, x in zeros.items() if isinstance(feed[name], list)}
            self._ours.run(names, {**feed, **zeros, **lists})
        results = self._ours.run(names, feed)
        self.decibels.append(min(map(decibels, results, self._cpu.run(names, feed))))
        return results


class Opener:
    """Stands for `ort.InferenceSession`. Until it has `options`, it opens on the CPU provider."""

    def __init__(self) -> None:
        self.options: Mapping[str, str] | None = None
        self.twins: list[Twin] = []
        self._is_opening = False

    def __call__(self, model: str | Path | bytes, *arguments: Any, **keywords: Any) -> Any:
        if self._is_opening or isinstance(model, bytes):  # The provider's own sessions.
            return _REAL_SESSION(model, *arguments, **keywords)
        cpu = _REAL_SESSION(model, _settings(), ["CPUExecutionProvider"])
        if self.options is None:
            return cpu
        self._is_opening = True
        try:
            self.twins.append(Twin(qnn_ep.session(model, _settings(), **self.options), cpu))
        finally:
            self._is_opening = False
        return self.twins[-1]
