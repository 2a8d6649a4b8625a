"""DFT and STFT, as products with the matrix of the transform."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.builders.matmul import matmul
from qnn_ep.compiler.toolkit import Const, Emitter, Tensor, builder, require
from qnn_ep.compiler.toolkit.maths import multiply, require_float
from qnn_ep.ir.tensor import Array

MAX_LENGTH = 2048
_LIMITS = f"constant lengths of at most {MAX_LENGTH}"


def _basis(inputs: int, outputs: int, length: int, sign: int) -> Array:
    require(0 < length <= MAX_LENGTH, f"the transform's length must be 1 to {MAX_LENGTH}")
    turns = np.outer(np.arange(inputs), np.arange(outputs)) % length
    return np.asarray(np.exp(sign * 2j * np.pi * np.arange(length) / length)[turns])


def _transformed(b: Emitter, x: Tensor, basis: Array, parts: int = 2) -> Tensor:
    """`x` is [..., inputs, 1 or 2]; the result has the real part, or both."""
    require_float(x)
    require(x.shape[-1] in (1, 2), "the last axis must hold a real or a complex number")
    rows = np.stack([basis, 1j * basis][: x.shape[-1]], axis=1)
    matrix = np.stack([rows.real, rows.imag][:parts], axis=-1).reshape(-1, basis.shape[1] * parts)
    y = matmul(b, b.reshape(x, (-1, len(matrix))), b.constant(matrix, x.dtype))
    return b.reshape(y, (*x.shape[:-2], basis.shape[1], parts))


@builder("DFT", since=20, limits=_LIMITS)
def dft(
    b: Emitter,
    x: Tensor,
    dft_length: Const | None = None,
    axis: Const | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    signal = b.axis(x, -2 if axis is None else axis.item())
    require(x.size and signal < x.rank - 1, "there is no signal on that axis")
    to_real, given = inverse and onesided, x.shape[signal]
    length = (2 * given - 2 if to_real else given) if dft_length is None else int(dft_length.item())
    half = length // 2 + 1
    require(not to_real or given == half, "the number of bins does not fit the length")
    used = min(given, length)
    basis = _basis(used, half if onesided and not inverse else length, length, 1 if inverse else -1)
    if to_real:  # Each bin but the first and the middle one stands for its mirror image too.
        basis = basis * np.where(2 * np.arange(used) % length, 2, 1)[:, None]
    moved = b.moveaxis(b.slice(x, signal, 0, used), signal, -2)
    y = _transformed(b, moved, basis / length if inverse else basis, 1 if to_real else 2)
    return b.moveaxis(y, -2, signal)


@builder("DFT", since=17, limits=_LIMITS)
def dft_with_axis_attribute(
    b: Emitter,
    x: Tensor,
    dft_length: Const | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    return dft(b, x, dft_length, np.array(axis), inverse=inverse, onesided=onesided)


@builder("STFT", limits=_LIMITS)
def stft(
    b: Emitter,
    signal: Tensor,
    frame_step: Const,
    window: Tensor | None = None,
    frame_length: Const | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = b.unsqueeze(signal, 2) if signal.rank == 2 else signal
    length = window.size if window else 0 if frame_length is None else int(frame_length.item())
    step = int(frame_step.item())
    require(step > 0 and 0 < length <= signal.shape[1], "the frames do not fit the signal")
    basis = _basis(length, length // 2 + 1 if onesided else length, length, -1)
    (batch, samples, parts) = signal.shape
    starts = np.arange(0, samples - length + 1, step)
    positions = (parts * starts[:, None] + np.arange(parts * length)).reshape(-1)
    frames = b.take(b.reshape(signal, (batch, samples * parts)), positions, 1)
    frames = b.reshape(frames, (batch, len(starts), length, parts))
    if window and window.is_constant:
        return _transformed(b, frames, basis * window.value[:, None])
    return _transformed(b, multiply(b, frames, window and b.unsqueeze(window, 1)), basis)
