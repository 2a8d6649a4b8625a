"""Takes apart the model builder's fused operators, so that each tensor can have an encoding.

Afterwards a layer ends in one tensor, and GroupQueryAttention does nothing but attend.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir
from onnx_ir import Node, Value

from qnn_ep.errors import InputError
from qnn_ep.tools.model.editing import OURS
from qnn_ep.tools.model.node_writer import MICROSOFT, NodeWriter, reroute

ATTENTION, ROTARY = "GroupQueryAttention", "RotaryEmbedding"
# GroupQueryAttention's inputs, by position.
PAST, LAST_POSITION, TOTAL_LENGTH, TABLES = slice(3, 5), 5, 6, slice(7, 9)
_OTHER_INPUTS = {10: "an attention bias", 11: "attention sinks", 12: "a quantized cache"}
_OTHER_INPUTS |= {14: "norms of its own"}
_NORMS = {
    "SkipSimplifiedLayerNormalization": "SimplifiedLayerNormalization",
    "SkipLayerNormalization": "LayerNormalization",
}


def make_plain(
    graph: onnx_ir.Graph, ids: Value, head_size: int, table_width: Callable[[Value], int]
) -> None:
    positions = None
    for number, node in enumerate(list(graph)):
        add = NodeWriter(graph, node.name or f"{OURS}{number}")
        if node.op_type in _NORMS:
            _split_norm(add, node)
        elif node.op_type == ATTENTION:
            _require_plain(node)
            node.attributes.pop("sliding_window_cache", None)  # The cache keeps all rows.
            _unpack(add, node, head_size)
            if node.attributes.get_int("do_rotary"):
                positions = positions or _positions(add, ids, node)
                _rotate_before(add, node, positions, table_width)


def _split_norm(add: NodeWriter, node: Node) -> None:
    x, skip, *rest = node.inputs
    count = 2 if node.op_type == "SkipLayerNormalization" else 1
    total = add.Add(x, skip)
    for bias in filter(None, rest[count:]):
        total = add.Add(total, bias)
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    norm = add.node(_NORMS[node.op_type], total, *filter(None, rest[:count]), epsilon=epsilon)
    reroute(node.outputs[0], norm.outputs[0])
    for summed in node.outputs[3:]:
        reroute(summed, total)


def _require_plain(node: Node) -> None:
    given = node.attributes
    has = [text for index, text in _OTHER_INPUTS.items() if any(node.inputs[index : index + 1])]
    has += ["a smoothed Softmax"] * (given.get_int("smooth_softmax", 0) > 0)
    has += ["no causal mask"] * (not given.get_int("causal", 1))
    has += ["no cache"] * (not all(node.inputs[PAST]))
    if has:
        raise InputError(f"'{node.name}' has {has[0]}, which a chat folder cannot have yet")


def _unpack(add: NodeWriter, node: Node, head_size: int) -> None:
    if node.inputs[1] is None:
        heads, shared = (node.attributes[name].as_int() for name in ("num_heads", "kv_num_heads"))
        widths = [count * head_size for count in (heads, shared, shared)]
        parts = add.node("Split", node.inputs[0], widths, axis=2, outputs=3).outputs
        for index, part in enumerate(parts):
            node.replace_input_with(index, part)


def _positions(add: NodeWriter, ids: Value, attention: Node) -> Value:
    """As GroupQueryAttention counts: a first prompt starts at 0, and may be padded at its end."""
    tokens = add.Gather(add.Shape(ids), 1)
    last = add.Cast(attention.inputs[LAST_POSITION], to=onnx_ir.DataType.INT64)
    start = add.Max(add.Sub(add.Add(add.Reshape(last, [-1, 1]), 1), tokens), 0)
    return add.Add(start, add.Range(0, tokens, 1))


def _rotate_before(
    add: NodeWriter, node: Node, positions: Value, table_width: Callable[[Value], int]
) -> None:
    cos, sin = node.inputs[TABLES]
    assert cos
    for index, heads in enumerate(("num_heads", "kv_num_heads")):
        rotated = add.node(
            ROTARY, node.inputs[index], positions, cos, sin, domain=MICROSOFT,
            num_heads=node.attributes[heads].as_int(),
            rotary_embedding_dim=2 * table_width(cos),
            interleaved=node.attributes.get_int("rotary_interleaved", 0),
        )  # fmt: skip
        node.replace_input_with(index, rotated.outputs[0])
    node.attributes.add(onnx_ir.AttrInt64("do_rotary", 0))
    for index in range(TABLES.start, len(node.inputs)):
        node.replace_input_with(index, None)
