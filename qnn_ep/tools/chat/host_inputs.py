"""What the CPU works out for each window of tokens: positions, masks and rotary rows.

onnxruntime-genai can cut a prompt into windows, but then counts their padding as tokens, and is
wrong from the second prompt on. So it is told to hand over the whole prompt, once for each window.
How far that has come is counted in one more layer of the cache, which starts as zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir
from onnx_ir import Value

from qnn_ep.ir.tensor import Array
from qnn_ep.tools.model.node_writer import NodeWriter, Steps

_INT64 = onnx_ir.DataType.INT64
_BASE = 128  # Of the count's digits, which any type of cache holds exactly.
_DIGITS = _BASE ** np.arange(3)
_ONE_ROW = [1, 1, -1]


class Rotation(NamedTuple):
    """A head x becomes x * cos + x[partners] * sin. For the first token, that is x @ matrix."""

    cos: Value  # [1, tokens, 1, head size]
    sin: Value
    partners: Array
    matrix: Value
    steps: Steps | None  # Of the three values, if they are integers.


class HostInputs:
    """`for_npu` has the values that the NPU's graphs read. Of `mask`, only the length counts."""

    def __init__(
        self, add: NodeWriter, ids: Value, mask: Value, counter: Value, window: int, context: int
    ) -> None:
        self._add, self._counter, self._context = add, counter, context
        self.for_npu: list[Value] = []
        self.mask = cache(self._mask)
        self.key_places, self.value_places = cache(self._key_places), cache(self._value_places)
        given, total = add.Size(ids), add.Size(mask)
        is_too_long = add.Greater(total, context)
        total = self._unless(is_too_long, f"a chat has at most {context} tokens", total)
        self._digit_places = np.outer(np.arange(len(_DIGITS)), [0, 0, 1, 0])
        digits = add.Cast(add.GatherND(counter, self._digit_places), to=_INT64)
        first = add.Sub(total, given)
        self._start = add.Max(add.ReduceSum(add.Mul(digits, _DIGITS), keepdims=0), first)
        self._offsets = add.Range(0, add.Where(add.Equal(given, 1), 1, window), 1)
        self._end = add.Min(add.Add(self._start, add.Size(self._offsets)), total)
        self.remaining = add.Sub(total, self._end)
        # The last token is repeated to fill the window.
        self._positions = add.Min(add.Add(self._start, self._offsets), add.Sub(self._end, 1))
        self.ids = add.Gather(ids, add.Sub(self._positions, first), axis=1)
        count = add.Sub(self._end, self._start)
        self._count = add.Reshape(count, [1])
        self.last_row = add.Sub(self._count, 1)
        # No token reads the cache's last row, so it can take the row of zeros too.
        self._written = add.Min(add.Range(self._start, add.Add(self._end, 1), 1), context - 1)

    def _unless(self, is_wrong: Value, message: str, size: object) -> Value:
        """ONNX has no assertion. A Gather out of range fails, and the error has the node's name."""
        add = self._add
        check = add.node("Gather", [0], add.Cast(is_wrong, to=_INT64))
        check.name = message
        return add.Add(size, check.outputs[0])

    def when_done(self, logits: Value) -> Value:
        add, message = self._add, "onnxruntime-genai did not run each window of the prompt"
        return add.Reshape(logits, self._unless(add.Greater(self.remaining, 0), message, _ONE_ROW))

    def counted(self) -> Value:
        """The counter after this window."""
        add = self._add
        digits = add.Cast(add.Mod(add.Div(self._end, _DIGITS), _BASE), to=self._counter.dtype)
        return add.ScatterND(self._counter, self._digit_places, digits)

    def to_write(self, rows: Value, axis: int, zero: Array) -> Value:
        """The real ones, and a row of zeros.

        onnxruntime-genai does not run the token that it generated last before a new prompt, but
        counts it. On the CPU provider that leaves a row of zeros, so it does here.
        """
        add = self._add
        real = add.Slice(rows, [0], self._count, [axis])
        return add.Pad(real, [int(place == 4 + axis) for place in range(8)], zero)

    def rotation(
        self, tables: Sequence[Array], size: int, is_interleaved: bool, is_quantized: bool
    ) -> Rotation:
        """`tables` has the cosines and the sines, as [positions, pairs of channels]."""
        add, (cos, sin), count = self._add, tables, tables[0].shape[1]
        turned = np.arange(2 * count)
        first, second = turned.reshape(-1, 2).T if is_interleaved else turned.reshape(2, -1)
        partners, full = np.arange(size), np.zeros((2, 1, len(cos), 1, size), np.float32)
        partners[first], partners[second], full[0] = second, first, 1
        full[0, 0, :, 0, :][:, first] = full[0, 0, :, 0, :][:, second] = cos
        full[1, 0, :, 0, :][:, first], full[1, 0, :, 0, :][:, second] = -sin, sin
        rows = [add.Gather(table, self._positions, axis=1) for table in full]
        places = np.eye(size), np.eye(size)[:, partners]
        terms = (add.Mul(add.Slice(x, [0], [1], [1]), p) for x, p in zip(rows, places, strict=True))
        steps = Steps.symmetric(float(np.abs(full).max())) if is_quantized else None
        given = [add.quantized(x, steps) if steps else x for x in (*rows, add.Add(*terms))]
        self.for_npu += given
        return Rotation(given[0], given[1], partners, given[2], steps)

    def _mask(self, group: int, window: int, lowest: float, steps: Steps | None) -> Value:
        """As [1, 1, group * tokens, context + tokens]. A `window` under 1 is no limit."""
        add, rows = self._add, np.arange(self._context)
        # An empty row of the cache counts as one of the far future.
        cached = add.Where(add.Less(rows, self._start), rows, 2 * self._context + (1 << 20))
        own = add.Add(self._start, self._offsets)
        behind = add.Sub(add.Reshape(own, [1, 1, -1, 1]), add.Concat(cached, own, axis=0))
        is_seen = add.Greater(behind, -1)
        is_seen = add.And(is_seen, add.Less(behind, window)) if window > 0 else is_seen
        mask = add.Where(is_seen, 0.0, lowest)
        mask = add.Tile(add.quantized(mask, steps) if steps else mask, [1, 1, group, 1])
        self.for_npu.append(mask)
        return mask

    def _value_places(self, heads: int) -> Value:
        """The indices of a ScatterND with new values of [1, heads, tokens, head size]."""
        add, by_head = self._add, np.arange(heads).reshape(1, -1, 1, 1) * [0, 1, 0]
        return add.Add(by_head, add.Mul(add.Reshape(self._written, [-1, 1]), [0, 0, 1]))

    def _key_places(self, heads: int, size: int) -> Value:
        """The same for new keys of [1, heads, head size, tokens].

        onnxruntime-genai gives keys the shape of values, so their buffer is only read transposed.
        """
        add, by_head = self._add, np.arange(heads).reshape(1, -1, 1, 1, 1) * [0, 1, 0, 0]
        starts = np.arange(size).reshape(-1, 1, 1) * self._context
        flat = add.Add(starts, add.Reshape(self._written, [-1, 1]))
        row, column = add.Div(flat, size), add.Mod(flat, size)
        return add.Add(by_head, add.Add(add.Mul(row, [0, 0, 1, 0]), add.Mul(column, [0, 0, 0, 1])))
