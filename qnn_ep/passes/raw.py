"""Lets a builder that knows nothing of encodings read a quantized tensor's integers."""

from __future__ import annotations

from qnn_ep.errors import Unsupported
from qnn_ep.lowering import Emitter, Tensor


def raw_integers(b: Emitter, x: Tensor) -> Tensor:
    raise Unsupported("it reads a quantized tensor without DequantizeLinear")
