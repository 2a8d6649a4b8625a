"""Rounds a matrix of [inputs, outputs] to 4 or 8 bits.

The 4-bit form is LPBQ, low-power block quantization: each block of inputs has a scale that is 1 to
16 times its output channel's. The libraries' GPTQ chooses free scales, which cannot be rounded to
such multiples afterwards without a large loss.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qnn_ep.ir.tensor import Array

BLOCK = 32
_LARGEST_MULTIPLE = 16
_SHRINKS = 1, 0.92, 0.84, 0.76  # Clipping a block's largest weight gives the others finer steps.
_DAMPING = 0.01  # Of the mean of the Hessian's diagonal.
_BATCH = 128  # Rows whose errors are passed on in one product.
_COLUMNS = 4096  # Rounded at a time, since a head has a billion bytes.


class Matrix(NamedTuple):
    steps: Array  # int8, [inputs, outputs]
    scales: Array  # [blocks, outputs], or [1, outputs]

    def values(self) -> Array:
        blocks = self.steps.reshape(len(self.scales), -1, self.steps.shape[1])
        return np.asarray(blocks * self.scales[:, None]).reshape(self.steps.shape)


def in_8_bits(w: Array) -> Matrix:
    """With a scale for each output channel."""
    steps, scales = np.empty(w.shape, np.int8), np.empty((1, w.shape[1]), np.float32)
    for start in range(0, w.shape[1], _COLUMNS):
        own = np.s_[:, start : start + _COLUMNS]
        scales[own] = np.maximum(np.abs(w[own]).max(0), 1e-12) / 127
        steps[own] = np.rint(w[own] / scales[own])
    return Matrix(steps, scales)


class Gptq:
    """Rounds one row after another, and lets the later rows make up for the error of each.

    `hessian` is the sum of the inputs' outer products, H = L Lᵀ. An error e in the weights costs
    |Lᵀe|², whose term k has only the rows from k on. So the rows are rounded from the last to the
    first, each to the step that makes its term least. The inputs with most energy come last in H.
    """

    def __init__(self, hessian: Array) -> None:
        self._energy = np.diag(hessian) + max(_DAMPING * np.diag(hessian).mean(), 1e-12)
        self._order = np.argsort(self._energy)
        ordered = hessian[np.ix_(self._order, self._order)]
        np.fill_diagonal(ordered, self._energy[self._order])
        lower = np.linalg.cholesky(ordered)
        self._feedback = np.ascontiguousarray((lower / np.diag(lower)).T, np.float32)

    def in_4_bits(self, w: Array) -> Matrix:
        scales, order = _block_scales(w, self._energy), self._order
        steps, errors = np.empty(w.shape, np.int8), np.empty_like(w)
        for stop in range(len(w), 0, -_BATCH):
            start = max(stop - _BATCH, 0)
            wanted = w[order[start:stop]] + self._feedback[start:stop, stop:] @ errors[stop:]
            for k in reversed(range(start, stop)):
                row, scale = order[k], scales[order[k] // BLOCK]
                made_up = wanted[k - start] + self._feedback[k, k + 1 : stop] @ errors[k + 1 : stop]
                steps[row] = nearest = np.rint(made_up / scale).clip(-8, 7)
                errors[k] = w[row] - nearest * scale
        return Matrix(steps, scales)


def _block_scales(w: Array, energy: Array) -> Array:
    """For each block, the multiple with which plain rounding costs least."""
    blocks, importance = w.reshape(-1, BLOCK, w.shape[1]), energy.reshape(-1, 1, BLOCK)
    widest = np.maximum(blocks.max(1) / 7, blocks.min(1) / -8)
    units = np.maximum(widest.max(0), 1e-12) / _LARGEST_MULTIPLE
    tried = [units * np.rint(widest / units * x).clip(1, _LARGEST_MULTIPLE) for x in _SHRINKS]
    costs = []
    for scales in tried:
        exact = blocks / scales[:, None]
        exact -= np.rint(exact).clip(-8, 7)
        costs.append((importance @ np.square(exact, out=exact))[:, 0] * np.square(scales))
    return np.asarray(np.choose(np.argmin(costs, 0), tried), np.float32)
