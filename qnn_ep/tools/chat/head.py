"""Cuts a decoder's head by columns, for a binary that cannot hold the whole vocabulary."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import onnx_ir
from onnx_ir import Node

from qnn_ep.errors import InputError
from qnn_ep.ir.chips import TILE_DEPTH
from qnn_ep.ir.source.kinds import LAYERS
from qnn_ep.tools.chat.decoder import Stretch
from qnn_ep.tools.model.editing import OURS, cloned, tidied
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.node_writer import NodeWriter, Steps, reroute


def with_split_head(graph: OnnxGraph, head: Stretch, count: int) -> tuple[OnnxGraph, list[str]]:
    """The graph, and the results of the pieces. The head's output is their Concat."""
    if count == 1:
        return graph, [head.output]
    model, values = cloned(graph)
    (label,) = (node.outputs[0] for node in head.having(*LAYERS))
    product, add = values[label].producer(), NodeWriter(model.graph, f"{OURS}head")
    assert product
    x, *weights = product.inputs
    is_constant = all(w is None or w.const_value is not None for w in weights)
    if product.op_type not in ("MatMul", "MatMulNBits") or not is_constant:
        raise InputError(f"the head '{product.name}' cannot be cut; raise --max-binary-mb")
    columns, steps = _columns(product), Steps.of(values[head.output].producer())
    width = -(-columns // (count * TILE_DEPTH)) * TILE_DEPTH
    pieces = []
    for start, stop in pairwise([*range(0, columns, width), columns]):
        own = [w and _cut(w.const_value.numpy(), product, start, stop) for w in weights]  # type: ignore[union-attr]
        attributes = {name: each.value for name, each in product.attributes.items()}
        attributes |= {"N": stop - start} if "N" in attributes else {}
        y = add.node(product.op_type, x, *own, domain=product.domain, **attributes).outputs[0]
        pieces.append(add.quantized(y, steps) if steps else y)
    reroute(whole := values[head.output], joined := add.Concat(*pieces, axis=2))
    if not joined.is_graph_output():
        whole.name, joined.name = f"{head.output}/before", head.output
    return tidied(model, graph.folder), [str(piece.name) for piece in pieces]


def _columns(product: Node) -> int:
    if product.op_type == "MatMulNBits":
        return product.attributes["N"].as_int()
    return int(product.inputs[1].const_value.shape[1])  # type: ignore[union-attr, arg-type]


def _cut(w: np.ndarray, product: Node, start: int, stop: int) -> onnx_ir.Tensor:
    """A view, so that a piece's weights are read only when it is compiled."""
    if product.op_type == "MatMul":
        return onnx_ir.Tensor(w[:, start:stop])
    part = w.reshape(_columns(product), -1)[start:stop]
    return onnx_ir.Tensor(part.reshape(-1, *w.shape[1:]))
