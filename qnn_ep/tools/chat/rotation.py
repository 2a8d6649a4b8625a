"""Turns a decoder's hidden state by an orthogonal matrix, which changes none of its results.

One channel of the first token's state is often 10,000 times a typical one, and leaves the others
only a few of 16 bits' steps. Turned, it is spread over all channels. An RMS norm commutes with the
rotation once its gain has moved into the products after it, so only weights change.
"""

from __future__ import annotations

import numpy as np
from onnx_ir import Value

from qnn_ep.ir.tensor import Array
from qnn_ep.tools.chat.decoder import Decoder
from qnn_ep.tools.chat.weight_store import WeightStore, matrix_of
from qnn_ep.tools.model.editing import cloned
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode
from qnn_ep.tools.model.node_writer import NodeWriter

_RMS_NORMS = ("SimplifiedLayerNormalization", "RMSNormalization")


def rotated(decoder: Decoder, store: WeightStore) -> Decoder:
    """As it is, if anything but sums, products and RMS norms touches its hidden state."""
    graph = decoder.graph
    makers, norms = _around_hidden_state(graph, decoder.embedding.output)
    if not norms:
        return decoder
    turn = _rotation(len(np.asarray(graph.constant(norms[0].reads[1]))))
    model, values = cloned(graph)
    add = NodeWriter(model.graph, "rotated")

    def change(node: OnnxNode, place: int, array: Array) -> None:
        new: Value = add.constant(store.keep(array) if array.ndim > 1 else array)
        values[node.outputs[0]].producer().replace_input_with(place, new)  # type: ignore[union-attr]

    for node in makers:
        for place, name in enumerate(node.reads):
            w = graph.constant(name) if node.op == "Add" else matrix_of(graph, name)
            if w is not None:
                change(node, place, np.broadcast_to(w, (*w.shape[:-1], len(turn))) @ turn)
    for norm in norms:
        gain = np.asarray(graph.constant(norm.reads[1]))
        change(norm, 1, np.ones_like(gain))
        for product in graph.readers[norm.outputs[0]]:
            change(product, 1, (turn.T * gain) @ matrix_of(graph, product.reads[1]))
    return Decoder(decoder.config, store.adopted(model))


def _rotation(size: int) -> Array:
    """Hartley's transform, with random signs. Unlike Hadamard's it exists for every size."""
    angles = np.outer(np.arange(size), np.arange(size)) % size * (2 * np.pi / size)
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    return np.asarray((np.cos(angles) + np.sin(angles)) * signs / np.sqrt(size), np.float32)


def _around_hidden_state(graph: OnnxGraph, first: str) -> tuple[list[OnnxNode], list[OnnxNode]]:
    """The nodes that make the state's tensors, and the norms that read them. Or nothing."""
    tensors, makers, norms = [first], list[OnnxNode](), list[OnnxNode]()
    for name in tensors:
        maker = graph.producers[name]
        if not (_is_linear(graph, maker) or _has_weights(graph, maker)) or name in graph.outputs:
            return [], []
        makers.append(maker)
        neighbours = [*maker.reads] if _is_linear(graph, maker) else []
        for reader in graph.readers[name]:
            if _is_linear(graph, reader):
                neighbours += reader.outputs
            elif _is_foldable_norm(graph, reader):
                norms.append(reader)
            else:
                return [], []
        tensors += (x for x in neighbours if x not in tensors and x not in graph.static)
    return makers, norms


def _is_linear(graph: OnnxGraph, node: OnnxNode) -> bool:
    if node.op not in ("Add", "Mul"):
        return False
    constants = [graph.constant(name) for name in node.reads if name in graph.static]
    if any(x is None for x in constants):
        return False
    return node.op == "Add" or [np.size(x) for x in constants] == [1]  # type: ignore[arg-type]


def _has_weights(graph: OnnxGraph, node: OnnxNode) -> bool:
    if node.op == "Gather" and not node.attributes.get("axis"):
        return matrix_of(graph, node.reads[0]) is not None
    return node.op == "MatMul" and matrix_of(graph, node.reads[1]) is not None


def _is_foldable_norm(graph: OnnxGraph, node: OnnxNode) -> bool:
    if node.op not in _RMS_NORMS or node.attributes.get("axis", -1) not in (-1, 2):
        return False
    readers = graph.readers[node.outputs[0]]
    is_plain = len(node.outputs) == 1 and graph.constant(node.reads[1]) is not None
    return is_plain and all(x.op == "MatMul" and _has_weights(graph, x) for x in readers)
