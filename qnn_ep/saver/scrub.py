"""Take out of a piece what its owner may not share: names, weights and inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qnn_ep._util.search import minimize
from qnn_ep.saver import values
from qnn_ep.saver.piece import Piece
from qnn_ep.saver.trace import Blob, Tensor, TensorType


def _renamed(piece: Piece) -> Piece:
    """Equal names stay equal, since a repeated name may be what makes it fail."""
    names: dict[str, dict[str, str]] = {"tensor": {}, "op": {}}

    def alias(kind: str, name: str) -> str:
        return names[kind].setdefault(name, f"{kind}{len(names[kind])}")

    piece = piece.map(lambda tensor: replace(tensor, name=alias("tensor", tensor.name)))
    return replace(
        piece,
        ops=tuple(replace(op, name=alias("op", op.name)) for op in piece.ops),
        setup=tuple(replace(call, name="graph") if call.name else call for call in piece.setup),
    )


def _noise_like(array: NDArray[Any], seed: int) -> NDArray[Any]:
    """Keeps only the rough size of the values, and whether any is negative."""
    random = np.random.default_rng(seed)
    if array.dtype.kind != "f":
        low, high = int(array.min(initial=0)), int(array.max(initial=0))
        return random.integers(low, high, array.shape, array.dtype, endpoint=True)
    finite = np.abs(array[np.isfinite(array)], dtype="f8")
    typical = float(finite.mean()) if finite.any() else 1.0
    noise = random.uniform(-1 if (array < 0).any() else 0.25, 1, array.shape)
    largest = np.finfo(array.dtype).max
    return np.asarray(np.ldexp(noise, math.frexp(typical)[1]).clip(-largest, largest), array.dtype)


def _private_tensors(piece: Piece) -> list[Tensor]:
    """Tensor parameters, such as strides, are the structure of the graph and stay."""
    operands = {tensor.of: tensor for op in piece.ops for tensor in op.inputs}
    operands |= {tensor.of: tensor for tensor in piece.unused}
    fed = {tensor.of for tensor in piece.of_type(TensorType.INPUT)} & piece.contents.keys()
    return [tensor for tensor in operands.values() if tensor.data or tensor.of in fed]


def _with_noise(piece: Piece, kept: Collection[Tensor]) -> Piece:
    noise = {}
    for seed, tensor in enumerate(_private_tensors(piece)):
        if tensor not in kept:
            real = piece.source.read(tensor.data or piece.contents[tensor.of])
            stored = _noise_like(values.to_array(tensor, real), seed).tobytes()
            noise[tensor.of] = Blob.of(stored.ljust(len(real), b"\0"))
    piece = piece.map(lambda t: replace(t, data=noise[t.of]) if t.data and t.of in noise else t)
    return replace(piece, contents={of: noise.get(of, blob) for of, blob in piece.contents.items()})


def scrub(piece: Piece, fails: Callable[[Piece], bool]) -> tuple[Piece, list[str]]:
    """The scrubbed piece, which still fails, and what had to stay in it."""
    piece = replace(piece, source=replace(piece.source, sessions=(), gaps=()))
    kept: list[Tensor] = []
    if not fails(_with_noise(piece, kept)):
        kept = minimize(
            _private_tensors(piece),
            lambda real: fails(_with_noise(piece, real)),
            name=lambda tensor: tensor.name,
        ).items
    piece = _with_noise(piece, kept)
    left = [f"the values of '{tensor.name}'" for tensor in kept]
    return (renamed, left) if fails(renamed := _renamed(piece)) else (piece, [*left, "the names"])
