"""The limits that hold for every op: no empty tensor, five axes, and types that fit."""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.rule import Editor, Outputs, on_cpu, rule
from qnn_ep.compiler.toolkit import Op, require
from qnn_ep.compiler.toolkit.merge_axes import can_merge, rank_of, with_fewer_axes
from qnn_ep.compiler.workarounds.element_types import computed_in
from qnn_ep.ir.graph import Node
from qnn_ep.ir.ops import Layout
from qnn_ep.ir.tensor import FLOAT16, FLOAT32, INT32, MAX_RANK

_SAFE_ON_FIVE_AXES = (
    Op.BoundedDivide, Op.Concat, Op.Convert, Op.Dequantize, Op.ElementWiseAdd,
    Op.ElementWiseDivide, Op.ElementWiseMultiply, Op.ElementWiseSubtract, Op.Pad, Op.Quantize,
    Op.ReduceMean, Op.ReduceSum, Op.Relu, Op.ReluMinMax, Op.Sigmoid, Op.StridedSlice, Op.Tile,
    Op.Transpose,
)  # fmt: skip


def _ignores_axes(b: Editor, node: Node) -> bool:
    """Whether the node is right on `Tensor.stored_shape`, whatever its rank."""
    return node.op is Op.Reshape or (node.op is Op.Cast and on_cpu(b.target))


@rule()
def at_most_five_axes(b: Editor, node: Node) -> Outputs:
    if rank_of(node) <= MAX_RANK or _ignores_axes(b, node):
        return None
    require(can_merge(node), f"QNN has at most {MAX_RANK} axes")
    return with_fewer_axes(b, node, MAX_RANK)


@rule(fault="Most ops on five axes are refused; some crash, or mix up elements.")
def five_axes(b: Editor, node: Node) -> Outputs:
    if rank_of(node) < MAX_RANK or not can_merge(node) or _ignores_axes(b, node):
        return None
    real = all(x.is_float or x.encoding for x in node.inputs)
    if real and node.op in _SAFE_ON_FIVE_AXES and not _may_be_simplified(node):
        return None
    return with_fewer_axes(b, node, MAX_RANK - 1)


def _may_be_simplified(node: Node) -> bool:
    """HTP's compiler rewrites constant and repeated operands as if there were four axes."""
    if node.params.get("pad_constant_value"):
        return True
    repeats = len(set(node.inputs)) < len(node.inputs)
    is_special = repeats or any(x.is_constant for x in node.inputs)
    return node.op.layout is Layout.ELEMENTWISE and is_special


@rule()
def tensors_fit(b: Editor, node: Node) -> None:
    for x in (*node.inputs, *node.outputs):
        require(x.size, f"QNN cannot compute {node.op.name} on an empty tensor")
        if x.is_constant and x.stored_dtype == INT32 and not np.can_cast(x.dtype, INT32):
            fits = np.array_equal(x.value.astype(INT32), x.value)
            require(fits, "a constant does not fit the 32 bits that QNN computes integers in")


@rule(when=on_cpu)
def float16_as_float32(b: Editor, node: Node) -> Outputs:
    if node.op is Op.Cast or all(x.dtype != FLOAT16 for x in (*node.inputs, *node.outputs)):
        return None
    return computed_in(b, node, FLOAT16, FLOAT32)
