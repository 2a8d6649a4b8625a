"""For each ONNX operator, how it computes the true elements right on padded operands."""

from qnn_ep.compiler.padding.rules import (  # noqa: F401 - importing them registers the rules.
    attention,
    elementwise,
    indexing,
    moves,
    products,
    reductions,
    windows,
)
