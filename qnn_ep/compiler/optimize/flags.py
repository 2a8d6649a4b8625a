"""Arithmetic on masks, which is slow in integers."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, Pattern, rule
from qnn_ep.compiler.toolkit import Op
from qnn_ep.ir.graph import Node, on_integers
from qnn_ep.ir.tensor import BOOL, FLOAT32, Tensor

_MOST_FLAGS = 512  # The triangle grows with their square.
_PRODUCT = Pattern(Op.ElementWiseMultiply, name="product", only_use=True)


@rule(
    Op.CumulativeSum, stage=OPTIMIZE, where=on_integers,
    condition="Up to 512 booleans on the last axis.",
)  # fmt: skip
def running_counts(b: Editor, node: Node) -> Outputs:
    """Counts the flags up to each place, as for positions, with a product by a triangle of ones."""
    flags, y = node.inputs[0], node.output
    while (maker := b.producers.get(flags)) and maker.op is Op.Cast and flags.is_integer:
        flags = maker.inputs[0]
    size = y.shape[-1]
    if flags.dtype != BOOL or node.params["axis"] != y.rank - 1 or size > _MOST_FLAGS:
        return None
    if node.params.get("exclusive") or node.params.get("reverse"):
        return None
    rows = b.reshape(b.cast(flags, FLOAT32), (-1, size))
    counts = b.emit(Op.FullyConnected, rows, b.constant(np.tri(size), FLOAT32), shape=rows.shape)
    return b.cast(b.reshape(counts, y.shape), y.dtype)


@rule(
    Pattern(Op.ElementWiseNotEqual, _PRODUCT, "zero"), stage=OPTIMIZE,
    condition="Integers that are broadcast against each other, and then only tested for zero.",
)  # fmt: skip
def paired_masks(b: Editor, node: Node, product: Node, zero: Tensor) -> Outputs:
    """Joins two masks by And, since a product of integers is slow."""
    y = product.output
    if not y.is_integer or not zero.is_constant or zero.value.any() or y.shape != node.output.shape:
        return None
    if any(x.size == y.size for x in product.inputs):
        return None
    flags = (b.emit(node.op, x, b.constant(0, x.dtype), dtype=BOOL) for x in product.inputs)
    return b.emit(Op.ElementWiseAnd, *flags)
