"""Writes a calibrated decoder in its quantized form, which the CPU provider runs too."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache

import numpy as np
import onnx_ir
from onnx_ir import Node, Value

from qnn_ep.ir.source.kinds import MOVES
from qnn_ep.tools.chat.cache_encoding import SCORES, CacheEncoding
from qnn_ep.tools.chat.calibration import Calibration
from qnn_ep.tools.chat.decoder import Decoder
from qnn_ep.tools.chat.gptq import BLOCK, in_8_bits
from qnn_ep.tools.chat.weight_store import Stored, WeightStore, matrix_of
from qnn_ep.tools.model.editing import cloned
from qnn_ep.tools.model.graph import OnnxNode
from qnn_ep.tools.model.node_writer import MICROSOFT, NodeWriter, Steps, reroute
from qnn_ep.tools.quantize.statistics import widened


class QdqWriter:
    def __init__(self, decoder: Decoder, calibration: Calibration, store: WeightStore) -> None:
        self._decoder, self._found, self._store = decoder, calibration, store
        self._nodes = [node for each in (*decoder.layers, decoder.head) for node in each.nodes]
        self._wide = cache(self._in_8_bits)
        self._table = cache(self._table_in_8_bits)

    def write(self, narrow: Collection[str]) -> Decoder:
        """The products in `narrow` get 4-bit weights, and all others 8-bit ones."""
        graph, found = self._decoder.graph, self._found
        model, values = cloned(graph)
        steps = self._activation_steps()
        for number, (name, own) in enumerate(steps.items()):
            x, uses = values[name], list(values[name].uses())
            add = NodeWriter(model.graph, f"rounding_{number}")
            reroute(x, add.rounded(x, own), uses)
        for node in (*self._decoder.embedding.nodes, *self._nodes):
            add = NodeWriter(model.graph, f"{node.label}/quantized")
            made = values[node.outputs[0]].producer()
            assert made
            if node.label in found.caches:
                _encode_cache(add, made, found.caches[node.label])
            elif node.op == "Gather" and matrix_of(graph, node.reads[0]) is not None:
                self._look_up(add, node, made)
            elif node.op == "MatMul" and matrix_of(graph, node.reads[1]) is not None:
                if node.label in narrow:
                    _multiply_by_blocks(add, made, found.narrow[node.label])
                else:
                    made.replace_input_with(1, add.DequantizeLinear(*self._wide(node.reads[1])))
        return Decoder(self._decoder.config, self._store.adopted(model))

    def _activation_steps(self) -> dict[str, Steps]:
        first, ranges = self._decoder.embedding.output, self._found.ranges
        steps = {first: Steps.covering(*widened(ranges[first]))}
        for node in self._nodes:
            for name in filter(ranges.__contains__, node.outputs):
                is_moved = node.op in MOVES and node.reads[0] in steps
                own = Steps.covering(*widened(ranges[name], node.op))
                steps[name] = steps[node.reads[0]] if is_moved else own
        return steps

    def _in_8_bits(self, name: str) -> Stored:
        rounded = in_8_bits(np.asarray(matrix_of(self._decoder.graph, name)))
        return Stored(self._store.keep(rounded.steps), self._store.keep(rounded.scales[0]))

    def _table_in_8_bits(self, name: str) -> Stored:
        rounded = in_8_bits(np.asarray(matrix_of(self._decoder.graph, name)).T)
        return Stored(self._store.keep(rounded.steps.T), self._store.keep(rounded.scales.T))

    def _look_up(self, add: NodeWriter, node: OnnxNode, made: Node) -> None:
        if not node.attributes.get("axis"):
            steps, scales = (add.Gather(x, made.inputs[1]) for x in self._table(node.reads[0]))
            reroute(made.outputs[0], add.Mul(add.Cast(steps, to=onnx_ir.DataType.FLOAT), scales))


def _multiply_by_blocks(add: NodeWriter, product: Node, w: Stored) -> None:
    outputs, blocks = w.scales.shape.numpy()
    sizes = {"K": blocks * BLOCK, "N": outputs, "bits": 4, "block_size": BLOCK}
    reroute(product.outputs[0], add.MatMulNBits(product.inputs[0], *w, domain=MICROSOFT, **sizes))


def _encode_cache(add: NodeWriter, attention: Node, found: CacheEncoding) -> None:
    q, k, v = attention.inputs[:3]
    assert isinstance(k, Value) and isinstance(v, Value)  # noqa: PT018
    q = add.rounded(add.Mul(q, found.query_factors), Steps.covering(*found.queries))
    if found.key_centres is not None:
        k = add.rounded(add.Sub(k, found.key_centres), Steps.covering(*found.centred_keys))
        k = add.Mul(k, found.key_factors)
    for index, x in enumerate((q, add.rounded(k, found.keys), add.rounded(v, found.values))):
        attention.replace_input_with(index, x)
    attention.attributes.add(onnx_ir.AttrFloat32("scale", 1.0))
    attention.metadata_props[SCORES] = " ".join(map(str, found.scores))
