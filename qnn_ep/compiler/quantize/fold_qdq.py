"""Turns Dequantize, float ops, Quantize into quantized ops.

Builders see only real values. Whatever does not fold here stays in float, which is still right.
All that is folded is computed unsigned, where HTP has the most kernels.
"""

from __future__ import annotations

import numpy as np

from qnn_ep.compiler.quantize import StaysFloat, kinds
from qnn_ep.compiler.quantize.conversions import convert
from qnn_ep.compiler.quantize.operands import (
    Needs,
    as_convolution,
    has_wide_weights,
    norm_operands,
    product_operands,
)
from qnn_ep.compiler.quantize.spans import Span, estimate
from qnn_ep.compiler.quantize.tables import Function, find_function, look_up
from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.compiler.rule import Editor, Outputs, rule
from qnn_ep.compiler.toolkit import Emitter, Op, Unsupported, require
from qnn_ep.ir.encodings import Grid, exact_grid, real
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.ops import CONTRACTIONS, NORMS
from qnn_ep.ir.tensor import HALF_MAX, Tensor

_HALF_STEPS = 2048  # What half precision resolves of a range, at its ends.
_CLAMPS = frozenset({Op.ElementWiseMaximum, Op.ElementWiseMinimum, Op.Relu, Op.ReluMinMax})
_LINEAR = _CLAMPS | {Op.ElementWiseAdd, Op.ElementWiseMultiply, Op.ElementWiseSubtract}
_THRESHOLD_SIDES = {
    Op.ElementWiseLess: "left",
    Op.ElementWiseGreaterEqual: "left",
    Op.ElementWiseLessEqual: "right",
    Op.ElementWiseGreater: "right",
}


def fold_qdq(graph: Graph, rewriter: Rewriter, in_float: bool = False) -> Graph | None:
    """The legal form of one unit, or None if there is nothing to fold.

    Only HTP gains from this. The CPU backend is exact in float32, and has few quantized kernels.
    """
    if not rewriter.target.is_htp:
        return None
    if not any(node.op in (Op.Quantize, Op.Dequantize) for node in graph.nodes):
        return None
    for last_resort in () if in_float else (False, True):
        try:
            return rewriter.legalize(_Folding(graph, rewriter, last_resort).run())
        except Unsupported:
            continue
    return rewriter.legalize(rewriter.apply(graph, unsigned_edges))


@rule(Op.Dequantize, Op.Quantize)
def unsigned_edges(b: Editor, node: Node) -> Outputs:
    """For a unit that stays in float. Its neighbours compute unsigned, so the Converts cancel."""
    x, y = node.inputs[0], node.output
    if node.op is Op.Quantize:
        if y.dtype.kind == "u":
            return None
        return convert(b, b.remake(node, [x], Grid.of(y).unsigned().tensor(y.shape)), Grid.of(y))
    fits = Grid.of(x).reach <= HALF_MAX
    require(fits, "it cannot run quantized, and its input's range exceeds half precision")
    return None if x.dtype.kind == "u" else b.reemit(node, [convert(b, x, Grid.of(x).unsigned())])


class _Folding:
    """Works back from each Quantize, and from each op that turns floats into flags or indices.

    As a `last_resort` it tabulates any function, computes in 16 bits, and keeps weights in 8.
    """

    def __init__(self, graph: Graph, rewriter: Rewriter, last_resort: bool) -> None:
        self._graph, self._rewriter, self._last_resort = graph, rewriter, last_resort
        self._b = Emitter(rewriter.target)
        self._producers = graph.producers()
        self._replaced: dict[Tensor, Tensor] = {}
        self._natural: dict[Tensor, Tensor] = {}
        self._rounded: dict[tuple[Tensor, Grid], Tensor] = {}
        self._spans: dict[Tensor, Span] = {}  # Of float tensors that have no grid of the model's.

    def run(self) -> Graph:
        b = self._b
        for node in self._graph.nodes:
            b.origin, x, y = node.origin, node.inputs[0], node.output
            if node.op is Op.Quantize:
                self._replaced[y] = convert(b, self._quantize(x, Grid.of(y).unsigned()), Grid.of(y))
            elif node.op is Op.Dequantize:
                b.emit_into(node.op, [self._stored(y)], [y])
            elif not (_decides(node) and self._decide(node)):
                b.nodes.append(node.substituted(self._replaced))
        return self._graph.rebuilt(b.nodes, self._replaced)

    def _quantize(self, x: Tensor, grid: Grid) -> Tensor:
        if x not in self._producers:
            return self._b.emit_into(Op.Quantize, [x], [grid.tensor(x.shape)])[0]
        if function := self._tabulated(x):
            table = look_up(self._b, self._stored(function.argument), function.evaluate, grid)
            return self._b.reshape(table, x.shape)
        y = self._round(x, grid)
        low, high = grid.bounds
        if not self._error(x) <= max(0.75 * grid.scale, (high - low) / _HALF_STEPS):
            raise StaysFloat("the bounds of an inner tensor are too loose")
        return y

    def _tabulated(self, y: Tensor) -> Function | None:
        """The function that gives `y`, if a table of it is better than its ops."""
        function = find_function(y, self._producers)
        if function is None or not function.ops:
            return None
        if self._last_resort:
            return function
        if len(function.ops) == 1 or _CLAMPS.issuperset(function.ops):
            return None
        # A 16-bit table is dear, and the linear kernels are accurate.
        wide = Grid.of(self._stored(function.argument)).is_wide
        return None if wide and _LINEAR.issuperset(function.ops) else function

    def _decide(self, node: Node) -> bool:
        """Run a comparison or a search on the integers, where that is exact."""
        floats = [x for x in node.inputs if x.is_float]
        grids = {self._given_grid(x) for x in floats if not x.is_constant}
        if len(grids) != 1 or (grid := grids.pop()) is None:
            return False
        if node.op is Op.TopK:
            self._b.emit_into(Op.Dequantize, [self._stored(node.output)], [node.output])
            return True
        if node.op in _THRESHOLD_SIDES and node.inputs[1].is_constant:
            threshold = _threshold(node.inputs[1], grid, _THRESHOLD_SIDES[node.op])
            if threshold is None:
                return False
            inputs = [self._stored(node.inputs[0]), threshold]
        elif any(x.is_constant for x in floats):
            return False
        else:
            inputs = [self._stored(x) for x in node.inputs]
        self._b.emit_into(node.op, inputs, node.outputs, **node.params)
        return True

    def _given_grid(self, x: Tensor) -> Grid | None:
        """The model's own grid for `x`, if it was only moved since it was dequantized."""
        node = self._producers.get(x)
        source = x.quantized
        if node and node.op is Op.Dequantize:
            source = node.inputs[0]
        elif node and kinds.only_selects(node):
            return self._given_grid(node.inputs[0])
        if source and source.encoding and source.encoding.axis is None:
            return Grid.of(source).unsigned() if source.dtype.itemsize <= 2 else None
        return None

    def _stored(self, x: Tensor) -> Tensor:
        """`x` on the grid that suits it: the model's, or else one that covers its bounds."""
        if not x.is_float:
            return self._replaced.get(x, x)
        if x not in self._natural:
            self._natural[x] = self._store(x)
        return self._natural[x]

    def _store(self, x: Tensor) -> Tensor:
        b, grid = self._b, self._given_grid(x)
        if x.is_constant:
            return self._round(x, grid or self._constant_grid(x))
        node = self._producers.get(x)
        if node is None:
            raise StaysFloat("an input is not quantized")
        if node.op is Op.Dequantize:
            assert grid
            return convert(b, self._stored(node.inputs[0]), grid)
        if kinds.only_selects(node):
            return self._move(node, self._stored(node.inputs[0]))[node.outputs.index(x)]
        span = self._span(x)
        if not span.is_known:
            raise StaysFloat(f"nothing bounds the output of {node.op.name}")
        grid = Grid.covering(span.low, span.high)
        self._spans[x] = span._replace(error=span.error + grid.scale)
        return self._round(x, grid)

    def _constant_grid(self, x: Tensor) -> Grid:
        span = self._span(x)
        if not span.is_known:
            raise StaysFloat("a constant is not finite")
        if grid := exact_grid(x.value):
            return grid
        grid = Grid.covering(span.low, span.high)
        self._spans[x] = span._replace(error=grid.scale / 2)
        return grid

    def _move(self, node: Node, source: Tensor) -> tuple[Tensor, ...]:
        if node.op is Op.Cast:
            return (source,)
        outputs = [source.like(y.shape) if y.is_float else y for y in node.outputs]
        self._natural |= zip(node.outputs, outputs, strict=True)
        rest = map(self._stored, node.inputs[1:])
        return self._b.emit_into(node.op, [source, *rest], outputs, **node.params)

    def _round(self, x: Tensor, grid: Grid) -> Tensor:
        """`x`, computed straight into the unsigned `grid`."""
        if not x.is_float:
            return self._stored(x)
        if (x, grid) not in self._rounded:
            self._rounded[x, grid] = self._compute(x, grid)
        return self._rounded[x, grid]

    def _compute(self, y: Tensor, grid: Grid) -> Tensor:
        b, node = self._b, self._producers.get(y)
        if y.is_constant:
            return convert(b, y.quantized or y, grid)
        if node is None or self._given_grid(y) or len(node.outputs) > 1:
            if node and len(node.outputs) > 1 and not kinds.only_selects(node):
                raise StaysFloat(f"{node.op.name} has several outputs")
            return convert(b, self._stored(y), grid)
        if kinds.commutes_with_rounding(node):
            return self._choose(node, grid)
        if not node.inputs[0].is_float or node.op is Op.Cast:
            raise StaysFloat(f"{node.op.name} does not read quantized values")
        if node.op is Op.Batchnorm and y.rank == 4 and all(p.is_constant for p in node.inputs[1:]):
            node = as_convolution(b, node, self._stored(node.inputs[0]))
        inputs = self._operands(node, grid.is_wide or self._last_resort)
        inner = grid.widened() if Grid.of(inputs[0]).is_wide else grid
        result = b.emit_into(node.op, inputs, [inner.tensor(y.shape)], **node.params)[0]
        return convert(b, result, grid)

    def _choose(self, node: Node, grid: Grid) -> Tensor:
        if node.op is Op.Cast or _clamps_nothing(node, grid):
            return self._round(node.inputs[0], grid)

        def operand(x: Tensor) -> Tensor:
            given = self._given_grid(x) if node.op in kinds.CHOICES and not x.is_constant else None
            return self._stored(x) if given and given.dtype == grid.dtype else self._round(x, grid)

        op, params = node.op, dict(node.params)
        if kinds.pads_with_constant(node):
            steps = grid.nearest(params.get("pad_constant_value", 0.0)) - grid.zero_point
            op, params["pad_constant_value"] = Op.QuantizedPad, steps * grid.scale
        inputs = [operand(x) for x in node.inputs]
        return self._b.emit_into(op, inputs, [grid.tensor(node.output.shape)], **params)[0]

    def _operands(self, node: Node, wide: bool) -> list[Tensor]:
        """The inputs of an arithmetic op, which computes in the widest of its types."""
        b = self._b
        if node.op in CONTRACTIONS or node.op in NORMS:
            inputs = [self._stored(node.inputs[0])]
            inputs += [
                x.quantized or x if x.is_constant else self._stored(x) for x in node.inputs[1:]
            ]
            needs = Needs(wide, has_wide_weights(self._rewriter), exact=not self._last_resort)
            if node.op in NORMS:
                return norm_operands(b, inputs, needs)
            return product_operands(b, node, inputs, needs)
        inputs = [self._stored(x) for x in node.inputs]
        if wide or any(x.encoding and Grid.of(x).is_wide for x in inputs):
            return [convert(b, x, Grid.of(x).widened()) if x.encoding else x for x in inputs]
        return inputs

    def _span(self, x: Tensor) -> Span:
        if x in self._spans:
            return self._spans[x]
        if x.is_constant:
            return Span(float(x.value.min()), float(x.value.max()))
        if grid := self._given_grid(x):
            return Span(*grid.bounds)
        node = self._producers.get(x)
        floats = [source for source in node.inputs if source.is_float] if node else []
        if node is None or not floats:
            raise StaysFloat("an input is not quantized")
        if not kinds.commutes_with_rounding(node):
            self._operands_are_stored(node)
        return estimate(node, [self._span(source) for source in floats])

    def _operands_are_stored(self, node: Node) -> None:
        """So that their spans include the error of rounding them."""
        has_weights = node.op in CONTRACTIONS or node.op in NORMS
        for index, x in enumerate(node.inputs):
            if not (has_weights and index and x.is_constant):
                self._stored(x)

    def _error(self, y: Tensor) -> float:
        """A bound on what the rounding of inner tensors has done to `y`."""
        return self._span(y).error if any(span.error for span in self._spans.values()) else 0.0


def _decides(node: Node) -> bool:
    return node.op in (Op.Argmax, Op.Argmin, Op.TopK) or (
        node.op.predicate and len(node.inputs) == 2 and node.inputs[0].is_float
    )


def _threshold(limit: Tensor, grid: Grid, side: str) -> Tensor | None:
    """The integers that stand for a constant in a comparison, unless it lies beyond the grid."""
    levels = grid.levels()
    if side == "left":
        steps = np.searchsorted(levels, real(limit), "left")
    else:
        steps = np.searchsorted(levels, real(limit), "right") - 1
    if steps.min() < 0 or steps.max() >= levels.size:
        return None
    return Tensor(limit.shape, grid.dtype, grid.encoding, np.asarray(steps, grid.dtype))


def _clamps_nothing(node: Node, grid: Grid) -> bool:
    """Whether saturating to the grid already does all that a Relu would."""
    if node.op is Op.Relu:
        return grid.zero_point == 0
    return node.op is Op.ReluMinMax and (
        grid.nearest(node.params["min_value"]) == 0
        and grid.nearest(node.params["max_value"]) == np.iinfo(grid.dtype).max
    )
