"""Cuts a decoder's head by columns, for a binary that cannot hold the whole vocabulary."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import onnx_ir
from onnx_ir import Node, Value

from qnn_ep.errors import InputError
from qnn_ep.ir.chips import TILE_DEPTH
from qnn_ep.ir.source.kinds import LAYERS
from qnn_ep.ir.source.slicing import backward_slice
from qnn_ep.tools.model.editing import OURS, cloned, tidied
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.node_writer import NodeWriter, Steps, supersede


def with_split_head(graph: OnnxGraph, output: str, count: int) -> tuple[OnnxGraph, list[str]]:
    """The graph, and the results of the pieces. The head's `output` is their Concat."""
    if count == 1:
        return graph, [output]
    model, values = cloned(graph)
    label = next(
        x for x in backward_slice([graph.producers[output]], graph.producers) if x.op in LAYERS
    ).outputs[0]
    product, add = values[label].producer(), NodeWriter(model.graph, f"{OURS}head")
    assert product
    x, *weights = product.inputs
    columns, steps = _columns(product), Steps.of(values[output].producer())
    width = -(-columns // (count * TILE_DEPTH)) * TILE_DEPTH
    pieces = []
    for start, stop in pairwise([*range(0, columns, width), columns]):
        own = [_cut(add, w, product, slice(start, stop)) for w in weights]
        attributes = _attributes(product)
        attributes |= {"N": stop - start} if "N" in attributes else {}
        y = add.node(product.op_type, x, *own, domain=product.domain, **attributes).outputs[0]
        pieces.append(add.quantized(y, steps) if steps else y)
    supersede(values[output], add.Concat(*pieces, axis=2))
    return tidied(model, graph.folder), [str(piece.name) for piece in pieces]


def _attributes(node: Node) -> dict[str, Any]:
    return {name: each.value for name, each in node.attributes.items()}


def _columns(product: Node) -> int:
    if product.op_type == "MatMulNBits":
        return product.attributes["N"].as_int()
    w = product.inputs[1]
    while w and (maker := w.producer()) and maker.op_type == "DequantizeLinear":
        w = maker.inputs[0]
    if product.op_type != "MatMul" or not w or w.const_value is None:
        raise InputError(f"the head '{product.name}' cannot be cut; raise --max-binary-mb")
    return w.const_value.shape.numpy()[1]


def _cut(add: NodeWriter, w: Value | None, product: Node, columns: slice) -> object:
    """Weights become views, so that each piece's are read only when it is compiled."""
    if w and (maker := w.producer()):
        operands = (_cut(add, x, product, columns) for x in maker.inputs)
        return add.node(
            maker.op_type, *operands, domain=maker.domain, **_attributes(maker)
        ).outputs[0]
    if not w or w.const_value is None or w.const_value.size == 1:
        return w
    array = w.const_value.numpy()
    if product.op_type == "MatMulNBits":
        rows = array.reshape(_columns(product), -1)[columns]
        return onnx_ir.Tensor(rows.reshape(-1, *array.shape[1:]))
    return onnx_ir.Tensor(array[..., columns])
