"""Computes the terms that `fusions/powers.py` has found, on roots instead of on squares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import isclose, prod
from typing import TYPE_CHECKING, Any

import numpy as np

from qnn_ep.compiler.emitter import broadcast_shape
from qnn_ep.compiler.registry import find_builder
from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, builder, require
from qnn_ep.compiler.toolkit.maths import power
from qnn_ep.compiler.toolkit.roots import Root, Roots
from qnn_ep.ir.source import FUSED, SourceNode

if TYPE_CHECKING:
    from qnn_ep.compiler.fusions.powers import Term


@builder("OnRoots", domain=FUSED)
def on_roots(
    b: Emitter, *inputs: Tensor, terms: Sequence[Term], names: Sequence[str], results: Sequence[str]
) -> list[Tensor]:
    given = dict(zip(names, inputs, strict=True))
    signals = [given[x] for x in dict.fromkeys(x for t in terms for x in t.operands) if x in given]
    require(b.target.is_htp, "float32 holds the squares")
    require(all(x.size and x.is_float for x in signals), "an operand is empty, or no float")
    require(not all(x.is_constant for x in signals), "it folds to a constant")
    has_gain = any(term.is_linear for term in terms)
    walk = _Walk(Roots(b, signals if has_gain else ()), given)
    walk.run(terms)
    return list(map(walk.value, results))


class _Walk:
    """It has a method for each kind of term."""

    def __init__(self, roots: Roots, values: Mapping[str, Tensor]) -> None:
        self.roots, self.b, self.c = roots, roots.b, roots.c
        self.values, self.held = dict(values), dict[str, Root]()

    def run(self, terms: Sequence[Term]) -> None:
        for term in terms:
            for name in (x for x in term.operands if x not in self.held):
                self.held[name] = self.roots.of(self.values[name])
            operands = (self.held[name] for name in term.operands)
            details = {"names": term.operands} if term.kind == "move" else term.details
            made = getattr(self, f"_{term.kind}")(term.node, *operands, **details)
            for name, y in zip(term.node.outputs, _listed(made), strict=False):
                if isinstance(y, Root):
                    require(y.x.size, "an operand is empty")
                    self.held[name] = y
                else:
                    self.values[name] = y

    def value(self, name: str) -> Tensor:
        if name not in self.values:
            self.values[name] = self.roots.value(self.held[name])
        return self.values[name]

    def _build(self, node: SourceNode, instead: Mapping[str, Tensor], **changes: Any) -> Any:
        """The node's own builder, on other operands."""
        found = find_builder((), changes.pop("op", node.op), node.domain, node.version)
        require(found, f"there is no builder for {node.op}")
        assert found
        b = Emitter(self.b.target, node)
        b.nodes, b.origin = self.b.nodes, self.b.origin
        inputs = [instead.get(x) or self.value(x) if x else None for x in node.inputs]
        return found.call(b, inputs, node.attributes | changes)

    def _widened(self, node: SourceNode, root: Root) -> Root:
        """A constant of one element may still add axes."""
        rank = max(self.values[x].rank if x in self.values else 0 for x in node.inputs)
        return replace(root, x=self.b.with_rank(root.x, max(rank, root.x.rank)))

    def _plain(self, node: SourceNode) -> Any:
        sources = node.inputs if node.op == "Shape" else ()
        return self._build(node, {x: self.held[x].x for x in sources if x in self.held})

    def _move(self, node: SourceNode, *operands: Root, names: Sequence[str]) -> list[Root]:
        roots = self.roots.aligned(operands) if node.op in ("Concat", "Pad", "Where") else operands
        moved = self._build(node, {x: y.x for x, y in zip(names, roots, strict=True)})
        return [replace(roots[0], x=y) for y in _listed(moved)]

    def _square(self, node: SourceNode, root: Root) -> Root:
        return self._widened(node, replace(root, x=self.c.abs(root.x))).raised(2)

    def _power(self, node: SourceNode, root: Root, *, exponent: float) -> Root:
        root = root if exponent > 0 else self.roots.bounded(root)
        return self._widened(node, root).raised(exponent)

    def _bounds(self, node: SourceNode, root: Root, *, bounds: list[tuple[str, float]]) -> Root:
        return (root if node.op == "Clip" else self._widened(node, root)).within(bounds)

    def _log(self, node: SourceNode, root: Root) -> Tensor:
        return self.roots.log(root)

    def _ratio(self, node: SourceNode, root: Root, *, dividend: str) -> Tensor:
        root = self.roots.bounded(root)
        return self.c.scaled(self.c.div(self.value(dividend), root.x), root.factor**-root.degree)

    def _factor(self, node: SourceNode, root: Root, *, weights: str) -> Root:
        with np.errstate(divide="ignore"):
            factors = self.values[weights].value.astype(np.float64) ** (
                -1 if node.op == "Div" else 1
            )
        largest = float(np.abs(factors).max(initial=0))
        require(0 < largest < np.inf, "a factor is zero or not finite")
        if factors.size == 1 and factors.item() > 0:
            return self._widened(node, root).times(largest)
        root = self.roots.bounded(root)
        x = self.c.mul(root.x, (factors / largest) ** (1 / root.degree))
        return replace(root, x=x).times(largest)

    def _count(self, node: SourceNode, root: Root, *, count: str) -> Root:
        if (number := self.value(count)).is_constant:
            require(number.value.item() > 0, "the count is not positive")
            return self._factor(node, root, weights=count)
        root = self.roots.bounded(root)
        combine = self.c.div if node.op == "Div" else self.c.mul
        return replace(root, x=combine(root.x, power(self.b, number, 1 / root.degree)))

    def _sum(self, node: SourceNode, *roots: Root) -> Root:
        if node.op == "Sub":
            roots = roots[0], replace(roots[1], x=self.c.neg(roots[1].x))
        return self.roots.sum(roots)

    def _reduction(self, node: SourceNode, root: Root) -> Root:
        root = self.roots.bounded(root)

        def reduced(x: Tensor, op: str = "ReduceMean", **changes: int) -> Any:
            return self._build(node, {node.inputs[0]: x}, op=op, **changes)

        if root.degree == 1:
            y = reduced(root.x)
        else:
            y = self.roots.mean_square([root.x], reduced(root.x, "ReduceMax", keepdims=1), reduced)
        return replace(root, x=y).times(1 if node.op == "ReduceMean" else root.x.size / y.size)

    def _length(self, node: SourceNode, root: Root) -> Root:
        total = self._reduction(node, replace(root, x=self.c.abs(root.x)).raised(2))
        return total.raised(0.5) if node.op == "ReduceL2" else total

    def _product(self, node: SourceNode, root: Root, *, weights: str = "") -> Root:
        root, name = self.roots.bounded(root), node.inputs[node.inputs[0] == weights]
        axes, growth = self._contraction(node, root.x, weights)
        require(0 < growth < np.inf, "the weights are zero or not finite")
        if root.degree == 1 and (root.reach or not weights):
            root = self.roots.with_room(root, growth)
            return replace(root, x=self._build(node, {name: root.x}))
        # With weights that sum to 1 at most, it is a mean.
        instead = {}
        if weights:
            instead[weights] = self.b.constant(self.values[weights].value / growth, root.x.dtype)

        def mean(x: Tensor) -> Any:
            return self._build(node, {name: x, **instead})

        if root.degree == 1:
            return replace(root, x=mean(root.x)).times(growth)
        y = self.roots.mean_square([root.x], self.c.reduce(Op.ReduceMax, root.x, *axes), mean)
        return replace(root, x=y).times(growth)

    def _contraction(self, node: SourceNode, x: Tensor, weights: str) -> tuple[list[int], float]:
        """The axes of `x` that one result draws on, and the most that it can exceed them by."""
        if node.op in ("DFT", "STFT"):
            window = self.values.get((*node.inputs, "", "")[2]) if node.op == "STFT" else None
            if window:
                return [], 2 * float(np.abs(window.value).sum())
            stated = node.inputs[3 if node.op == "STFT" else 1 :][:1]
            return [], 2 * (self.values[stated[0]].value.item() if any(stated) else max(x.shape))
        if not weights:
            return list(range(2, x.rank)), 1
        sizes = np.abs(self.values[weights].value, dtype=np.float64)
        if node.op == "Conv":
            is_pointwise = prod((*sizes.shape[2:], *node.attributes.get("strides", ()))) == 1
            is_pointwise &= not any(node.attributes.get("pads", ()))
            axes = [1] if is_pointwise else list(range(1, x.rank))
            return axes, float(sizes.reshape(len(sizes), -1).sum(1).max())
        require(x.rank > 1 and not node.attributes.get("transA"), "the operand is no matrix")
        is_first = node.inputs[0] == weights
        along = -1 if is_first or node.attributes.get("transB") or sizes.ndim == 1 else -2
        require(sizes.ndim <= x.rank, "the weights add axes")
        return [-2 if is_first else -1], float(sizes.sum(along).max())

    def _variance(
        self,
        node: SourceNode,
        first: Root,
        second: Root,
        *,
        x: str,
        squares: Sequence[Term],
        axes: Sequence[Sequence[int]],
        mean: tuple[str, float, int],
        masks: Sequence[str],
    ) -> Root:
        """The mean square of the deviations, in which no digits cancel."""
        b, c, data = self.b, self.c, self.value(x)
        over, others = (b.axes(data, each or range(data.rank)) for each in axes)
        count, (op, factor, is_counted) = prod(data.shape[axis] for axis in over), mean
        expected = second.factor * (factor * (count if op == "ReduceSum" else 1)) ** 2
        fits = first.x.shape == second.x.shape and first.x.size * count == data.size
        is_variance = bool(is_counted) or isclose(first.factor, expected, rel_tol=1e-5)
        require(over == others and fits and is_variance, "it is no variance")
        centre = c.reduce(Op.ReduceMean, data, *over)
        for mask in map(self.value, masks):
            require(broadcast_shape(mask, data) == data.shape, "the mask adds elements")
            kept = c.reduce(Op.ReduceMean, c.where(mask, data, 0), *over)
            share = c.reduce(Op.ReduceMean, b.cast(b.with_rank(mask, data.rank), data.dtype), *over)
            centre = c.div(kept, share)
        again = _Walk(self.roots, self.values | {x: c.sub(data, centre)})
        again.run(squares)
        return again.held[node.inputs[0]]


def _listed(made: Any) -> Sequence[Any]:
    return made if isinstance(made, list | tuple) else [made]
