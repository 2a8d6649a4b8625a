"""The limits that hold for every op: no empty tensor, five axes, and constants that fit."""

from __future__ import annotations

import numpy as np

from qnn_ep.lowering import Emitter, Op, Tensor, require
from qnn_ep.passes.legalize import on_htp, rule
from qnn_ep.qnn.graph import Node
from qnn_ep.qnn.tensor import HALF_MAX, INT32, MAX_RANK

# Weights are not read an extra time just to be checked.
_CHECKED_ELEMENTS = 1 << 16


@rule()
def tensors_fit(b: Emitter, node: Node) -> None:
    for x in (*node.inputs, *node.outputs):
        require(x.size, f"QNN cannot compute {node.op.name} on an empty tensor")
        require(x.rank <= MAX_RANK or node.op is Op.Reshape, f"QNN has at most {MAX_RANK} axes")
        if x.is_constant and x.stored_dtype == INT32 and not np.can_cast(x.dtype, INT32):
            fits = np.array_equal(x.value.astype(INT32), x.value)
            require(fits, "a constant does not fit the 32 bits that QNN computes integers in")


@rule(when=on_htp)
def constants_fit_half_precision(b: Emitter, node: Node) -> tuple[Tensor, ...] | None:
    def too_large(x: Tensor) -> bool:
        checked = x.is_constant and x.is_float and x.size <= _CHECKED_ELEMENTS
        return checked and bool(np.abs(x.value).max() > HALF_MAX)

    if not any(map(too_large, node.inputs)):
        return None
    inputs = [
        b.constant(x.value.clip(-HALF_MAX, HALF_MAX)) if too_large(x) else x for x in node.inputs
    ]
    return b.emit_into(node.op, inputs, node.outputs, **node.params)


@rule(Op.Cast)
def cast_within_stored_type(b: Emitter, node: Node) -> tuple[Tensor, ...] | None:
    x, y = node.inputs[0], node.output
    if x.stored_dtype != y.stored_dtype or x.encoding != y.encoding:
        return None
    narrows = y.dtype.kind in "iu" and y.dtype.itemsize < 4 and not np.can_cast(x.dtype, y.dtype)
    require(not narrows, f"a cast to {y.dtype} would have to wrap around")
    return b.emit_into(Op.Reshape, [x], [y])
