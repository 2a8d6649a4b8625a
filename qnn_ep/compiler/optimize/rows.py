"""Folds a sequence of rows, which is one tile high, into the full height of HTP's tiles."""

from __future__ import annotations

from dataclasses import replace
from math import prod

import numpy as np

from qnn_ep.compiler.optimize.views import View
from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.compiler.rule import OPTIMIZE, Editor, Outputs, graph_pass, rule
from qnn_ep.compiler.toolkit import Op
from qnn_ep.ir import constants
from qnn_ep.ir.chips import TILE_HEIGHT
from qnn_ep.ir.graph import Graph, Node, is_move
from qnn_ep.ir.ops import POINTWISE, Layout
from qnn_ep.ir.tensor import Shape, Tensor

# On fewer rows, or fewer input times output channels, the cycle estimate shows no gain.
_LEAST_ROWS, _WIDE_KERNEL = 33, 128 * 128
# Nor around a norm of fewer rows or channels, or in 16 bits of fewer elements.
_NORM_ROWS, _NORM_CHANNELS, _NORM_ELEMENTS = 16, 128, 6144
_LONG_OVERLAP = 7  # A window that spans more steps than this is slow.
_NARROW_NORM_ROWS = 128  # With fewer channels.
_FASTER_FLAT = (Op.Quantize, Op.Dequantize)
_ON_LAST_AXIS = (
    Op.Softmax, Op.LogSoftmax, Op.BoundedLogSoftmax, Op.LayerNorm, Op.RmsNorm, Op.Concat, Op.Split,
)  # fmt: skip


@graph_pass(
    tuned=True,
    condition="From 33 rows: around a head of attention, if 8 does not divide the rows, and "
    "around a 1-D convolution from 128 by 128 channels, also if it is strided, 8-bit or spans more "
    "than 7 steps. A narrower one must be quantized and span that many. Also "
    "around a 16-bit LayerNorm whose rows 8 divides: from 128 rows, or from 16 rows, 128 channels "
    "and 6,144 elements.",
)
def tile_rows(graph: Graph, rewriter: Rewriter) -> Graph:
    """Folds a sequence into 8 stretches, one above the other, to fill HTP's tiles."""
    return _Rows(graph, rewriter).run()


@rule(
    Op.LayerNorm, stage=OPTIMIZE, tuned=True,
    condition="8 divides the rows. There are at least 128, or 16 with 128 channels.",
)  # fmt: skip
def tile_norms(b: Editor, node: Node) -> Outputs:
    """Folds the rows of an 8-bit LayerNorm alone, since its neighbours are faster as they are."""
    x, y = node.inputs[0], node.output
    if not _is_wide_norm(node, bits=8):
        return None
    inputs = [b.reshape(x, _tiled(x)), *node.inputs[1:]]
    return b.reshape(b.remake(node, inputs, y.like(_tiled(y)), axes=(3,)), y.shape)


@graph_pass(
    tuned=True,
    condition="A batch of 2 to 7 sequences with a multiple of 8 rows in all, around a norm.",
)
def merge_batches(graph: Graph, rewriter: Rewriter) -> Graph:
    """Runs the ops that treat each row alone on all of a batch's rows as one sequence."""
    return _OneSequence(graph, rewriter).run()


def _rows(x: Tensor) -> int:
    return x.size // x.shape[-1] if x.rank else 1


def _is_sequence(x: Tensor) -> bool:
    is_real = x.is_float or (x.encoding is not None and x.encoding.axis is None)
    return is_real and x.rank > 1 and x.shape[-2] == _rows(x) >= min(_LEAST_ROWS, _NORM_ROWS)


def _tiled(x: Tensor) -> Shape:
    return 1, TILE_HEIGHT, -(-_rows(x) // TILE_HEIGHT), x.shape[-1]


def _is_wide_norm(node: Node, bits: int) -> bool:
    """Padding its rows to a multiple of 8 would cost more than folding them gains."""
    x = node.inputs[0]
    if node.op is not Op.LayerNorm or not x.encoding or x.dtype.itemsize * 8 != bits:
        return False
    is_by_row = _is_sequence(x) and node.params["axes"] == (x.rank - 1,)
    is_large = _rows(x) >= (_NORM_ROWS if x.shape[-1] >= _NORM_CHANNELS else _NARROW_NORM_ROWS)
    return is_by_row and is_large and _rows(x) % TILE_HEIGHT == 0


def _can_fold(node: Node) -> bool:
    """Whether it is a 1-D convolution whose window is shorter than a stretch."""
    if node.op is not Op.Conv2d or not _is_sequence(node.inputs[0]):
        return False
    if node.inputs[1].shape[0] > 1 or any(node.params["pad_amount"][0]):
        return False
    if node.params["stride"][1] > 1 and not _is_wide(node):
        return False
    length = _rows(node.output)
    return length >= _LEAST_ROWS and 0 < _overlap(node) <= length // TILE_HEIGHT


def _is_wide(node: Node) -> bool:
    return prod(node.inputs[1].shape[2:]) >= _WIDE_KERNEL


def _overlap(node: Node) -> int:
    return int((node.inputs[1].shape[1] - 1) * node.params.get("dilation", (1, 1))[1])


def _is_slow_convolution(node: Node) -> bool:
    """HTP folds a 1-D convolution by itself only for some lengths, and short windows."""
    if not _can_fold(node):
        return False
    is_long = _overlap(node) >= _LONG_OVERLAP
    if not _is_wide(node):  # Narrow floats are left to `fold_time`.
        return is_long and node.output.encoding is not None
    is_uneven = node.params["stride"][1] > 1 or _rows(node.output) % TILE_HEIGHT != 0
    return is_long or is_uneven or node.inputs[0].dtype.itemsize == 1


class _Rows(View):
    """[rows, channels] as [1, 8, rows / 8, channels]. Rows that pad the end affect no other."""

    def __init__(self, graph: Graph, rewriter: Rewriter) -> None:
        super().__init__(graph, rewriter)
        # What a strided convolution reads is folded into stretches that match its output's, so
        # that it stays folded. By the number of rows.
        self._stretches: dict[int, int] = {}
        for node in filter(_is_slow_convolution, reversed(graph.nodes)):
            rows, stride = _rows(node.inputs[0]), node.params["stride"][1]
            step = self._tiled(node.output)[2] * stride
            if stride > 1 and TILE_HEIGHT * step >= rows:
                self._stretches[rows] = step

    def _tiled(self, x: Tensor) -> Shape:
        return 1, TILE_HEIGHT, self._stretches.get(_rows(x), _tiled(x)[2]), x.shape[-1]

    def is_seed(self, node: Node) -> bool:
        if node.op is Op.MatMul:  # HTP folds the rows by itself if 8 divides them.
            is_head = node.params.get("transpose_in1") and not node.inputs[1].is_constant
            rows = _rows(node.output)
            return bool(is_head) and rows >= _LEAST_ROWS and rows % TILE_HEIGHT != 0
        if _is_wide_norm(node, bits=16):
            return node.output.size >= _NORM_ELEMENTS or _rows(node.output) >= _NARROW_NORM_ROWS
        is_read_folded = _rows(node.output) in self._stretches and _can_fold(node)
        return (is_read_folded and _is_wide(node)) or _is_slow_convolution(node)

    def kind(self, node: Node) -> int | None:
        op, x, y = node.op, node.inputs[0], node.output
        if not _is_sequence(y) or op in _FASTER_FLAT:
            return None
        rows, last = _rows(y), y.rank - 1
        if op.layout is Layout.ELEMENTWISE:
            fits = all(_is_sequence(each) or _rows(each) == 1 for each in node.inputs)
        elif not _is_sequence(x):
            fits = False
        elif op is Op.Conv2d:
            fits = _can_fold(node)
        elif op is Op.Reshape:
            fits = is_move(node) and _rows(x) == rows
        elif op is Op.FullyConnected:
            fits = _rows(x) == rows and all(c.is_constant for c in node.inputs[1:])
        elif op is Op.MatMul:
            fits = node.inputs[1].rank == 2 and not node.params.get("transpose_in0")
            fits = fits and all(_rows(bias) == 1 for bias in node.inputs[2:])
        else:
            axes = node.params.get("axes", (node.params.get("axis"),))
            fits = op in _ON_LAST_AXIS and axes == (last,)
        return rows if fits else None

    def emit(self, node: Node) -> list[Tensor]:
        op, params = node.op, dict(node.params)
        x, *others = node.inputs
        if op.layout is Layout.ELEMENTWISE or op is Op.Concat:
            inputs = [self.stand_in(z) if _rows(z) > 1 else self.real(z) for z in node.inputs]
        elif op is Op.Conv2d:
            inputs = [self._overlapping(node), *map(self.real, others)]
            params |= {"pad_amount": ((0, 0), (0, 0)), "stride": (1, params["stride"][1])}
        elif op is Op.FullyConnected:
            kernel = self.b.with_rank(self.b.transpose(others[0], (1, 0)), 4)
            inputs, op = [self.stand_in(x), kernel, *others[1:]], Op.Conv2d
            params = dict(POINTWISE)
        else:
            inputs = [self.stand_in(x), *map(self.real, others)]
        if "axis" in params:
            params["axis"] = 3
        if "axes" in params:
            params["axes"] = (3,)
        outputs = [y.like(self._tiled(y)) for y in node.outputs]
        return list(self.b.emit_into(op, inputs, outputs, **params))

    def _overlapping(self, node: Node) -> Tensor:
        """A convolution's input as 8 stretches, each with all that its outputs read."""
        x = node.inputs[0]
        stride, before = node.params["stride"][1], node.params["pad_amount"][1][0]
        reach = (node.inputs[1].shape[1] - 1) * node.params.get("dilation", (1, 1))[1] + 1
        step = self._tiled(node.output)[2] * stride
        span = step - stride + reach
        end = (_rows(node.output) - 1) * stride + reach - before
        # The rows that fill up the last stretch hold anything, so they cannot serve as padding.
        reads_filling = end > _rows(x) and _rows(x) != TILE_HEIGHT * step
        margins = before, span - step - before
        is_aligned = self._tiled(x)[2] == step and all(0 <= margin <= step for margin in margins)
        if x in self.pending and is_aligned and not reads_filling:
            return self._with_margins(self.stand_in(x), *margins)
        b, after = self.b, max(0, (TILE_HEIGHT - 1) * step + span - before - x.shape[2])
        padded = b.pad(self.real(x), 2, before, after)
        return b.concat(
            [b.slice(padded, 2, i * step, i * step + span) for i in range(TILE_HEIGHT)], 1
        )

    def _with_margins(self, stretches: Tensor, before: int, after: int) -> Tensor:
        """Each stretch with the end of the one above it, and the start of the one below."""
        b, parts = self.edge, [stretches]
        # Each Pad comes before its slice, since next to the Concat it would need a barrier.
        if before:
            ends = b.pad(b.slice(stretches, 2, -before, None), 1, 1, 0)
            parts.insert(0, b.slice(ends, 1, 0, -1))
        if after:
            starts = b.pad(b.slice(stretches, 2, 0, after), 1, 0, 1)
            parts.append(b.slice(starts, 1, 1, None))
        return b.concat(parts, 2)

    def enter(self, x: Tensor) -> Tensor:
        shape = self._tiled(x)
        missing = TILE_HEIGHT * shape[2] - _rows(x)
        matrix = self.edge.reshape(x, (1, 1, -1, x.shape[-1]))
        if not x.is_constant:
            return self.edge.reshape(self.edge.pad(matrix, 2, 0, missing), shape)
        amounts = ((0, 0), (0, 0), (0, missing), (0, 0))
        padded = constants.deferred(shape, x.dtype, lambda: np.pad(matrix.value, amounts, "edge"))
        return replace(padded, encoding=x.encoding)

    def leave(self, stand_in: Tensor, x: Tensor) -> Tensor:
        b = self.edge
        return b.reshape(b.slice(b.reshape(stand_in, (-1, x.shape[-1])), 0, 0, _rows(x)), x.shape)


class _OneSequence(View):
    """[batch, rows, channels] as [batch * rows, channels], which HTP folds to fill its tiles."""

    def is_seed(self, node: Node) -> bool:
        y = node.output
        is_low = 1 < y.height < TILE_HEIGHT and y.rank == 3
        return node.op in (Op.LayerNorm, Op.RmsNorm) and is_low and _rows(y) % TILE_HEIGHT == 0

    def kind(self, node: Node) -> int | None:
        op, x, y = node.op, node.inputs[0], node.output
        if not 1 < y.rank <= 3 or len(node.outputs) > 1 or op in _FASTER_FLAT:
            return None
        if op.layout is Layout.ELEMENTWISE:
            fits = all(
                _rows(z) == 1 or (z.shape[:-1] == y.shape[:-1] and not z.is_constant)
                for z in node.inputs
            )
        elif op is Op.Reshape:
            fits = is_move(node) and x.shape[-1:] == y.shape[-1:]
        elif op is Op.FullyConnected:
            fits = _rows(x) == _rows(y)
        else:
            fits = op in (Op.LayerNorm, Op.RmsNorm) and node.params["axes"] == (y.rank - 1,)
        return _rows(y) if fits else None

    def emit(self, node: Node) -> list[Tensor]:
        x, y = node.inputs[0], node.output
        if node.op.layout is Layout.ELEMENTWISE:
            inputs = [self.stand_in(z) if z.rank > 1 else self.real(z) for z in node.inputs]
        else:
            inputs = [self.stand_in(x), *map(self.real, node.inputs[1:])]
        params = {"axes": (1,)} if "axes" in node.params else {}
        return [self.b.remake(node, inputs, y.like((_rows(y), y.shape[-1])), **params)]

    def enter(self, x: Tensor) -> Tensor:
        return self.edge.reshape(x, (-1, x.shape[-1]))
