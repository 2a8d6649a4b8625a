"""QNN ops, sorted by how they treat an encoding."""

from __future__ import annotations

from qnn_ep.ir.graph import Node
from qnn_ep.ir.ops import Op

_SELECTIONS = frozenset({
    Op.ChannelShuffle, Op.DepthToSpace, Op.Gather, Op.GatherElements, Op.GatherNd, Op.PoolMax2d,
    Op.PoolMax3d, Op.ReduceMax, Op.ReduceMin, Op.Reshape, Op.ResizeNearestNeighbor,
    Op.SpaceToDepth, Op.Split, Op.StridedSlice, Op.Tile, Op.TopK, Op.Transpose,
})  # fmt: skip
# Each output element is one of any input's, or a bound. HTP takes inputs on other grids.
CHOICES = frozenset({
    Op.Concat, Op.ElementWiseMaximum, Op.ElementWiseMinimum, Op.ElementWiseSelect, Op.Relu,
    Op.ReluMinMax,
})  # fmt: skip
_PAD_WITH_CONSTANT, _NEAREST = 0, 0  # QNN's numbers for these modes.


def pads_with_constant(node: Node) -> bool:
    return node.op is Op.Pad and node.params["scheme"] == _PAD_WITH_CONSTANT


def only_selects(node: Node) -> bool:
    """Whether each output element is one of the first input's."""
    if node.op is Op.Pad:
        return not pads_with_constant(node)
    if node.op is Op.Resize:
        return bool(node.params.get("interpolation_mode", _NEAREST) == _NEAREST)
    if node.op is Op.Cast:
        return node.inputs[0].is_float and node.output.is_float
    return node.op in _SELECTIONS


def commutes_with_rounding(node: Node) -> bool:
    """Whether quantizing the op's inputs gives what quantizing its output does."""
    if node.op in (Op.ScatterElements, Op.ScatterNd):
        return not node.params.get("reduction")
    return only_selects(node) or node.op in CHOICES or node.op is Op.Pad


def channel_axis(node: Node) -> int | None:
    """The axis on which a contraction's weights may have a scale for each index."""
    if node.op is Op.MatMul:
        return None
    return 0 if node.op is Op.FullyConnected else node.inputs[1].rank - 1
