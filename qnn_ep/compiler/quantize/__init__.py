"""Finds quantized layers among the ONNX nodes, and makes quantized QNN ops of them."""

from qnn_ep.errors import Unsupported


class StaysFloat(Unsupported):
    """A unit cannot be computed accurately in fixed point."""
