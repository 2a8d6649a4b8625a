"""Rewrites a decoder into the form that the NPU is fast at, in integers where it has encodings.

The cache is one buffer with transposed keys. The NPU reads it and hands out only the new rows,
which the CPU writes. The head gets the last token alone.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir
from onnx_ir import Node, Value

from qnn_ep.errors import InputError
from qnn_ep.tools.chat.cache_encoding import SCORES
from qnn_ep.tools.chat.decoder import Decoder, Stretch
from qnn_ep.tools.chat.host_inputs import HostInputs, Rotation
from qnn_ep.tools.chat.plain_form import ATTENTION, PAST, ROTARY
from qnn_ep.tools.model.editing import OURS, cloned, tidied
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.node_writer import NodeWriter, Steps, reroute, supersede

_HALF, _FLOAT = onnx_ir.DataType.FLOAT16, onnx_ir.DataType.FLOAT
_FLOAT_MASK = -30_000.0  # Leaves room for the scores in half precision.
_NEGLIGIBLE = 16.0  # A score this far below the largest has a weight under one step of 16 bits.
_MOST_SLICES = 3  # To swap the halves of a head, and keep what does not turn.
_WEIGHTS = Steps(np.float32(2**-16), np.uint16(0))


class FixedDecoder(NamedTuple):
    """It takes any number of tokens. The names are those of tensors in `graph`."""

    graph: OnnxGraph
    for_npu: list[str]  # Masks and rotary rows.
    new_rows: Mapping[str, list[str]]  # By the label of the attention that made them.
    last_token: str  # The head's input.
    remaining: str  # The tokens of the prompt that are yet to be run.
    caches: Mapping[str, str]  # The output for each input, with the counter's.
    head_output: str

    def outputs_of(self, layers: Sequence[Stretch]) -> list[str]:
        labels = (node.label for layer in layers for node in layer.having(ATTENTION))
        return [layers[-1].output, *(name for label in labels for name in self.new_rows[label])]


def with_fixed_cache(
    decoder: Decoder, window: int, context: int, *, is_for_one_token: bool
) -> FixedDecoder:
    """The forms for one token and for a window differ only inside the layers."""
    model, values = cloned(decoder.graph)
    graph, config = model.graph, decoder.config
    rotary, attention = (
        {x.label: node for x in nodes if (node := values[x.outputs[0]].producer())}
        for nodes in (decoder.rotary, decoder.attention)
    )
    ranges = [_scores(node) for node in attention.values()]
    spread = max(high - low for low, high in ranges) if all(ranges) else None

    def declare(x: Value, heads: int) -> None:
        x.type = onnx_ir.TensorType(_HALF if spread is None else onnx_ir.DataType.UINT8)
        x.shape = onnx_ir.Shape([1, heads, context, config.head_size])

    counter = Value(name=config.name_of("past_key_names") % len(attention))
    declare(counter, decoder.attention[0].attributes["kv_num_heads"])
    graph.inputs.append(counter)
    add = NodeWriter(graph, f"{OURS}host")
    if (mask := values.get(config.name_of("attention_mask"))) is None:
        graph.inputs.append(mask := Value(name=config.name_of("attention_mask")))
        mask.dtype = onnx_ir.DataType.INT64
    uses = list((ids := values[decoder.ids]).uses())
    host = HostInputs(add, ids, mask, counter, window, context)
    reroute(ids, host.ids, uses)
    graph.outputs.append(counted := host.counted())
    counted.name = config.name_of("present_key_names") % len(attention)
    counted.type, counted.shape = counter.type, counter.shape
    hidden = values[decoder.head.input]
    uses, last = list(hidden.uses()), add.Gather(hidden, host.last_row, axis=1)
    reroute(hidden, last, uses)

    writer = _Writer(decoder, host, context, spread, is_for_one_token)
    for node in rotary.values():
        writer.rotate(node)
    zero = np.array(0, np.float16) if spread is None else np.array(128, np.uint8)
    caches, new_rows = {str(counter.name): counted.name}, {}
    for label, node in attention.items():
        heads, new = node.attributes["kv_num_heads"].as_int(), writer.attend(node)
        places = host.key_places(heads, config.head_size), host.value_places(heads)
        pasts, presents = filter(None, node.inputs[PAST]), node.outputs[1:3]
        for past, present, indices, rows, axis in zip(
            pasts, presents, places, new, (3, 2), strict=True
        ):
            declare(past, heads)
            declare(present, heads)
            caches[str(past.name)], rows.name = str(present.name), f"{present.name}/new_rows"
            reroute(present, add.ScatterND(past, indices, host.to_write(rows, axis, zero)))
        new_rows[label] = [str(rows.name) for rows in new]
    scores = values[decoder.logits]
    uses = list(scores.uses())
    reroute(scores, host.when_done(scores), uses)
    graph.outputs.extend(host.for_npu)
    head = str(values[decoder.head.output].name)
    fixed, for_npu = tidied(model, decoder.graph.folder), [str(x.name) for x in host.for_npu]
    return FixedDecoder(
        fixed, for_npu, new_rows, str(last.name), str(host.remaining.name), caches, head
    )


def _scores(attention: Node) -> tuple[float, ...]:
    return tuple(map(float, attention.metadata_props.get(SCORES, "").split()))


def _steps_before(x: Value | None) -> Steps | None:
    return Steps.of(x.producer()) if x else None


def _steps_after(node: Node) -> Steps | None:
    readers = node.outputs[0].consumers()
    return Steps.of(readers[0]) if len(readers) == 1 else None


@dataclass
class _Writer:
    decoder: Decoder
    host: HostInputs
    context: int
    spread: float | None  # The widest range of any scores. None for attention in float.
    is_for_one_token: bool

    def __post_init__(self) -> None:
        self._size, self._rotation = self.decoder.config.head_size, cache(self._new_rotation)

    def rotate(self, node: Node) -> None:
        add, (x, _, *tables), size = self._writer_for(node), node.inputs, self._size
        after = _steps_after(node) if self.spread else None
        steps, heads = after and _steps_before(x), self._heads(node)
        names = (str(table and table.name) for table in tables)
        rotation = self._rotation(*names, node.attributes.get_int("interleaved", 0), bool(steps))

        def given(rows: Value) -> Value:
            return add.dequantized(rows, rotation.steps) if rotation.steps else rows

        x = add.rounded(add.Reshape(x, [1, -1, heads, size]), steps)
        if self.is_for_one_token:  # One op in place of six, each of which has a fixed cost.
            y = add.MatMul(x, given(rotation.matrix))
        else:
            partners = rotation.partners
            runs = np.split(partners, np.flatnonzero(np.diff(partners) != 1) + 1)
            if len(runs) > _MOST_SLICES:
                swapped = add.Gather(x, partners, axis=3)
            else:
                parts = (add.Slice(x, run[:1], run[-1:] + 1, [3]) for run in runs)
                swapped = add.Concat(*(add.rounded(part, steps) for part in parts), axis=3)
            inner = steps and rotation.steps and Steps.symmetric(steps.reach * rotation.steps.reach)
            pairs = (x, rotation.cos), (add.rounded(swapped, steps), rotation.sin)
            y = add.Add(*(add.rounded(add.Mul(a, given(b)), inner) for a, b in pairs))
        y = add.Reshape(add.rounded(y, steps and after), [1, -1, heads * size])
        reroute(node.outputs[0], y)

    def _heads(self, node: Node) -> int:
        """Those of a rotary node, which may leave them to the attention after it."""
        if node.op_type == ROTARY and (heads := node.attributes.get_int("num_heads")):
            return heads
        reader, index = next(iter(node.outputs[0].uses()))
        if reader.op_type != ATTENTION:
            return self._heads(reader)
        return reader.attributes["kv_num_heads" if index else "num_heads"].as_int()

    def _new_rotation(self, cos: str, sin: str, interleaved: int, is_quantized: bool) -> Rotation:
        tables = [self.decoder.table(name, self.context)[: self.context] for name in (cos, sin)]
        if len(tables[0]) < self.context:
            raise InputError(f"the rotary table '{cos}' has only {len(tables[0])} positions")
        return self.host.rotation(tables, self._size, bool(interleaved), is_quantized)

    def attend(self, node: Node) -> list[Value]:
        """Returns the new rows of keys and of values."""
        add, given, size = self._writer_for(node), node.attributes, self._size
        heads, shared = given["num_heads"].as_int(), given["kv_num_heads"].as_int()
        q, k, v, past_keys, past_values = filter(None, node.inputs[:5])
        q_steps, k_steps, v_steps = (_steps_before(x) if self.spread else None for x in (q, k, v))
        y_steps = _steps_after(node) if self.spread else None
        # A few queries are faster with the heads as a batch, and many are far slower.
        outer = [shared, 1] if self.is_for_one_token else [1, shared]

        def reshaped(x: Value, steps: Steps | None, *shape: int) -> Value:
            return add.rounded(add.Reshape(x, shape), steps)

        def by_head(x: Value, steps: Steps | None, count: int, *order: int) -> Value:
            x = reshaped(x, steps, 1, -1, count, size)
            return add.rounded(add.Transpose(x, perm=order), steps)

        def joined(past: Value, new: Value, steps: Steps | None, shape: list[int]) -> Value:
            past = add.dequantized(past, steps) if steps else add.Cast(past, to=_FLOAT)
            parts = (reshaped(x, steps, *outer, *shape) for x in (past, new))
            return add.rounded(add.Concat(*parts, axis=2 + shape.index(-1)), steps)

        if (scale := given.get_float("scale") or size**-0.5) != 1:
            q = add.Mul(q, scale)
        # The queries that share keys follow each other as rows.
        q = reshaped(by_head(q, q_steps, heads, 0, 2, 1, 3), q_steps, *outer, -1, size)
        k, v = by_head(k, k_steps, shared, 0, 2, 3, 1), by_head(v, v_steps, shared, 0, 2, 1, 3)
        scores = add.MatMul(q, joined(past_keys, k, k_steps, [size, -1]))
        weights = self._weights(add, node, scores, heads // shared)
        y = add.rounded(add.MatMul(weights, joined(past_values, v, v_steps, [-1, size])), y_steps)
        y = add.Transpose(reshaped(y, y_steps, 1, heads, -1, size), perm=[0, 2, 1, 3])
        supersede(node.outputs[0], add.Reshape(add.rounded(y, y_steps), [1, -1, heads * size]))
        if self.spread:
            return [x.producer().inputs[0] for x in (k, v)]  # type: ignore[union-attr, misc]
        return [add.Cast(x, to=_HALF) for x in (k, v)]

    def _weights(self, add: NodeWriter, node: Node, scores: Value, group: int) -> Value:
        steps = masked_steps = mask_steps = None
        lowest = _FLOAT_MASK
        if self.spread is not None:
            low, high = _scores(node)
            steps, lowest = Steps.covering(low, high), -(self.spread + _NEGLIGIBLE)
            masked_steps = Steps.covering(low - _NEGLIGIBLE, high)
            mask_steps = Steps.covering(lowest, 0)
        scores = add.rounded(scores, steps)
        if cap := node.attributes.get_float("softcap"):
            scores = add.rounded(add.Mul(add.Tanh(add.Div(scores, cap)), cap), steps)
        window = node.attributes.get_int("local_window_size", -1)
        mask = self.host.mask(group, window, lowest, mask_steps)
        scores = add.Add(scores, add.dequantized(mask, mask_steps) if mask_steps else mask)
        return add.rounded(
            add.Softmax(add.rounded(scores, masked_steps), axis=-1), steps and _WEIGHTS
        )

    def _writer_for(self, node: Node) -> NodeWriter:
        assert node.graph is not None
        return NodeWriter(node.graph, f"{node.name or node.outputs[0].name}/fixed")
