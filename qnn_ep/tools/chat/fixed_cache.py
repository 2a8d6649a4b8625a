"""Rewrites a decoder into the form that the NPU is fast at, in integers where it has encodings.

The cache is one buffer with transposed keys. The NPU reads it and hands out only the new rows,
which the CPU writes. The head gets the last token alone.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir
from onnx_ir import Node, Value

from qnn_ep.errors import InputError
from qnn_ep.tools.chat.cache_encoding import SCORES
from qnn_ep.tools.chat.decoder import Decoder, Stretch
from qnn_ep.tools.chat.host_inputs import HostInputs
from qnn_ep.tools.chat.plain_form import ATTENTION, PAST
from qnn_ep.tools.model.editing import OURS, cloned, tidied
from qnn_ep.tools.model.graph import OnnxGraph
from qnn_ep.tools.model.node_writer import NodeWriter, Steps, reroute

_HALF, _FLOAT = onnx_ir.DataType.FLOAT16, onnx_ir.DataType.FLOAT
_FLOAT_MASK = -30_000.0  # Leaves room for the scores in half precision.
_NEGLIGIBLE = 16.0  # A score this far below the largest has a weight under one step of 16 bits.
_WEIGHTS = Steps(np.float32(2**-16), np.uint16(0))


class FixedDecoder(NamedTuple):
    """It takes any number of tokens. The names are those of tensors in `graph`."""

    graph: OnnxGraph
    for_npu: list[str]  # Masks and rotary rows.
    new_rows: Mapping[str, list[str]]  # By the label of the attention that made them.
    last_token: str  # The head's input.
    caches: Mapping[str, str]  # The output for each input, with the counter's.

    def outputs_of(self, layers: Sequence[Stretch]) -> list[str]:
        labels = (node.label for layer in layers for node in layer.having(ATTENTION))
        return [layers[-1].output, *(name for label in labels for name in self.new_rows[label])]


def with_fixed_cache(decoder: Decoder, context: int) -> FixedDecoder:
    model, values = cloned(decoder.graph)
    graph, config = model.graph, decoder.config
    nodes = {
        x.label: values[x.outputs[0]].producer() for x in (*decoder.rotary, *decoder.attention)
    }
    attention = {x.label: node for x in decoder.attention if (node := nodes[x.label])}
    ranges = [_scores(node) for node in attention.values()]
    if any(ranges) != all(ranges):
        raise InputError(f"'{config.model_path}' has encodings for only some of its attention")
    spread = max(high - low for low, high in filter(None, ranges)) if all(ranges) else None
    dtype = _HALF if spread is None else onnx_ir.DataType.UINT8

    add, layers = NodeWriter(graph, f"{OURS}host"), len(attention)
    counter = Value(name=config.name_of("past_key_names") % layers)
    graph.inputs.append(counter)
    _declare(counter, dtype, decoder.attention[0].attributes["kv_num_heads"], context, decoder)
    host = HostInputs(add, values[decoder.ids], counter, context)
    graph.outputs.append(counted := host.counted())
    counted.name = config.name_of("present_key_names") % layers
    counted.type, counted.shape = counter.type, counter.shape

    writer, new_rows = _Writer(decoder, host, context, spread), {}
    pairs = [(counter, counted)]
    for rotary in filter(None, (nodes[x.label] for x in decoder.rotary)):
        writer.rotate(rotary)
    for label, node in attention.items():
        heads = node.attributes["kv_num_heads"].as_int()
        new = writer.attend(node)
        new_rows[label] = [str(x.name) for x in new]
        places = host.key_places(heads, config.head_size), host.value_places(heads)
        for past, present, *update in zip(
            node.inputs[PAST], node.outputs[1:], places, new, strict=False
        ):
            assert past
            for each in (past, present):
                _declare(each, dtype, heads, context, decoder)
            reroute(present, written := add.ScatterND(past, *update))
            pairs.append((past, written))
    hidden = values[decoder.head.input]
    uses, last = list(hidden.uses()), add.Gather(hidden, host.last_row, axis=1)
    reroute(hidden, last, uses)
    for_npu = [str(x.name) for x in host.for_npu]
    caches = {str(past.name): str(present.name) for past, present in pairs}
    fixed = tidied(model, decoder.graph.folder)
    return FixedDecoder(fixed, for_npu, new_rows, str(last.name), caches)


def _scores(attention: Node) -> tuple[float, ...]:
    return tuple(map(float, attention.metadata_props.get(SCORES, "").split()))


def _declare(x: Value, dtype: onnx_ir.DataType, heads: int, context: int, decoder: Decoder) -> None:
    x.type = onnx_ir.TensorType(dtype)
    x.shape = onnx_ir.Shape([1, heads, context, decoder.config.head_size])


def _steps_before(x: Value | None) -> Steps | None:
    return Steps.of(x.producer()) if x else None


def _steps_after(node: Node) -> Steps | None:
    readers = node.outputs[0].consumers()
    return Steps.of(readers[0]) if len(readers) == 1 else None


class _Writer:
    """`spread` is the widest range of any scores, or None for attention in float."""

    def __init__(
        self, decoder: Decoder, host: HostInputs, context: int, spread: float | None
    ) -> None:
        self._decoder, self._host, self._context, self._spread = decoder, host, context, spread
        self._size, self._angles = decoder.config.head_size, cache(self._rotary_rows)

    def rotate(self, node: Node) -> None:
        """As x * cos + partners * sin, where the sign of each partner is in the table."""
        add, (x, _, *tables), size = self._writer_for(node), node.inputs, self._size
        is_interleaved = bool(node.attributes.get_int("interleaved"))
        after = _steps_after(node) if self._spread else None
        steps = after and _steps_before(x)
        cos, sin, turned, table_steps = self._angles(
            *(str(table and table.name) for table in tables), is_interleaved, bool(steps)
        )
        width = node.attributes.get_int("num_heads") or self._heads(node)

        x = add.rounded(add.Reshape(x, [1, -1, width, size]), steps)
        if is_interleaved:
            channels = np.arange(size)
            partners = add.Gather(x, np.where(channels < turned, channels ^ 1, channels), axis=3)
        else:
            spans = [(turned // 2, turned), (0, turned // 2), (turned, size)]
            parts = (add.Slice(x, [start], [stop], [3]) for start, stop in spans if start < stop)
            partners = add.Concat(*(add.rounded(part, steps) for part in parts), axis=3)
        product_steps = steps and table_steps and Steps.symmetric(steps.reach * table_steps.reach)
        terms = (
            add.Mul(factor, add.dequantized(rows, table_steps) if table_steps else rows)
            for factor, rows in ((x, cos), (add.rounded(partners, steps), sin))
        )
        y = add.Add(*(add.rounded(term, product_steps) for term in terms))
        reroute(
            node.outputs[0], add.Reshape(add.rounded(y, steps and after), [1, -1, width * size])
        )

    def _heads(self, rotary: Node) -> int:
        """Of the attention that reads it, if it does not say."""
        reader, index = next(iter(rotary.outputs[0].uses()))
        if reader.op_type != ATTENTION:
            return self._heads(reader)
        return reader.attributes["kv_num_heads" if index else "num_heads"].as_int()

    def _rotary_rows(
        self, cos_name: str, sin_name: str, is_interleaved: bool, is_quantized: bool
    ) -> tuple[Value, Value, int, Steps | None]:
        """The window's rows of both tables, the number of channels that turn, and their steps."""
        cos, sin = (
            self._decoder.table(name, self._context)[: self._context].astype(np.float32)
            for name in (cos_name, sin_name)
        )
        if len(cos) < self._context:
            raise InputError(f"the rotary table '{cos_name}' has only {len(cos)} positions")
        turned = 2 * cos.shape[1]
        rest = np.ones((len(cos), self._size - turned), np.float32)
        cos, sin = (
            np.stack(pair, 2 if is_interleaved else 1).reshape(len(cos), -1)
            for pair in ((cos, cos), (-sin, sin))
        )
        tables = np.hstack([cos, rest]), np.hstack([sin, 0 * rest])
        steps = Steps.symmetric(float(np.abs(tables).max())) if is_quantized else None
        cos_rows, sin_rows = (self._host.rows_of(table, steps) for table in tables)
        return cos_rows, sin_rows, turned, steps

    def attend(self, node: Node) -> list[Value]:
        """Returns the new rows of keys and of values."""
        add, given, size = self._writer_for(node), node.attributes, self._size
        heads, shared = given["num_heads"].as_int(), given["kv_num_heads"].as_int()
        q, k, v, past_keys, past_values = node.inputs[:5]
        is_quantized = self._spread is not None
        q_steps, k_steps, v_steps = (_steps_before(x) if is_quantized else None for x in (q, k, v))
        y_steps = _steps_after(node) if is_quantized else None

        def moved(
            x: Value | None, steps: Steps | None, *shapes: list[int], perm: list[int]
        ) -> Value:
            """Reshaped, transposed, and reshaped again if there is a second shape."""
            x = add.rounded(add.Reshape(x, shapes[0]), steps)
            x = add.rounded(add.Transpose(x, perm=perm), steps)
            return add.rounded(add.Reshape(x, shapes[1]), steps) if shapes[1:] else x

        def loaded(x: Value | None, steps: Steps | None) -> Value:
            assert x
            return add.dequantized(x, steps) if steps else add.Cast(x, to=_FLOAT)

        if (scale := given.get_float("scale") or size**-0.5) != 1:
            q = add.Mul(q, scale)
        # The queries that share keys follow each other as rows.
        q = moved(q, q_steps, [1, -1, heads, size], [1, shared, -1, size], perm=[0, 2, 1, 3])
        k = moved(k, k_steps, [1, -1, shared, size], perm=[0, 2, 3, 1])
        v = moved(v, v_steps, [1, -1, shared, size], perm=[0, 2, 1, 3])
        cached = add.rounded(
            add.Reshape(loaded(past_keys, k_steps), [1, shared, size, -1]), k_steps
        )
        keys = add.rounded(add.Concat(cached, k, axis=3), k_steps)
        values = add.rounded(add.Concat(loaded(past_values, v_steps), v, axis=2), v_steps)
        weights = self._weights(add, node, add.MatMul(q, keys), heads // shared)
        y = add.rounded(add.MatMul(weights, values), y_steps)
        y = moved(y, y_steps, [1, heads, -1, size], [1, -1, heads * size], perm=[0, 2, 1, 3])
        reroute(node.outputs[0], y)
        return [
            x.producer().inputs[0] if is_quantized else add.Cast(x, to=_HALF)  # type: ignore[union-attr, misc]
            for x in (k, v)
        ]

    def _weights(self, add: NodeWriter, node: Node, scores: Value, group: int) -> Value:
        steps = masked_steps = mask_steps = None
        lowest = _FLOAT_MASK
        if self._spread is not None:
            low, high = _scores(node)
            steps, lowest = Steps.covering(low, high), -(self._spread + _NEGLIGIBLE)
            masked_steps = Steps.covering(low - _NEGLIGIBLE, high)
            mask_steps = Steps.covering(lowest, 0)
        scores = add.rounded(scores, steps)
        if cap := node.attributes.get_float("softcap"):
            scores = add.rounded(add.Mul(add.Tanh(add.Div(scores, cap)), cap), steps)
        window = node.attributes.get_int("local_window_size", -1)
        mask = self._host.mask(group, window, lowest, mask_steps)
        scores = add.Add(scores, add.dequantized(mask, mask_steps) if mask_steps else mask)
        return add.rounded(
            add.Softmax(add.rounded(scores, masked_steps), axis=-1), steps and _WEIGHTS
        )

    def _writer_for(self, node: Node) -> NodeWriter:
        assert node.graph is not None
        return NodeWriter(node.graph, f"{node.name or node.outputs[0].name}/fixed")
