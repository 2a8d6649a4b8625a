"""Hands HTP its weights in the half precision that it computes in."""

from __future__ import annotations

from collections.abc import Mapping

from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.compiler.rule import graph_pass
from qnn_ep.compiler.stand_ins import StandInWalk
from qnn_ep.ir.chips import chip
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.ops import Op
from qnn_ep.ir.target import Target
from qnn_ep.ir.tensor import FLOAT16, FLOAT32, Tensor

# Fewer weights save under 2 MiB, which is not worth the casts.
_MANY_WEIGHTS = 1 << 20


def _computes_in_half(target: Target) -> bool:
    return target.is_htp and chip(target.soc).has_half and (target.soc != 0 or target.is_on_device)


def _is_single(x: Tensor) -> bool:
    return x.stored_dtype == FLOAT32


@graph_pass(
    when=_computes_in_half,
    condition="A million weights or more, and a chip that computes in half precision anyway.",
)
def half_weights(graph: Graph, rewriter: Rewriter) -> Graph:
    """Hands float32 weights and the ops on them over as float16, which saves memory."""
    weights = {x for node in graph.nodes for x in node.inputs if x.is_constant and _is_single(x)}
    has_many = sum(x.size for x in weights) >= _MANY_WEIGHTS
    return _InHalf(graph, rewriter).run() if has_many else graph


class _InHalf(StandInWalk[Tensor]):
    """A node goes to float16 if it reads a float constant or such a node; casts join the rest."""

    def move(self, node: Node) -> Mapping[Tensor, Tensor] | None:
        if not any(x.is_constant or x in self.pending for x in filter(_is_single, node.inputs)):
            return None
        inputs = [self.stand_in(x) if _is_single(x) else x for x in node.inputs]
        halves = {y: Tensor(y.shape, FLOAT16) for y in node.outputs if _is_single(y)}
        outputs = [halves.get(y, y) for y in node.outputs]
        is_idle_cast = node.op is Op.Cast and inputs[0].stored_dtype == outputs[0].stored_dtype
        self.b.emit_into(Op.Reshape if is_idle_cast else node.op, inputs, outputs, **node.params)
        return halves

    def enter(self, x: Tensor) -> Tensor:
        """A constant keeps its elements, which are narrowed only as the backend takes them."""
        half = Tensor(x.shape, FLOAT16, data=x.data)
        return half if x.is_constant else self.edge.emit_into(Op.Cast, [x], [half])[0]

    def leave(self, stand_in: Tensor, x: Tensor) -> Tensor:
        return self.edge.emit_into(Op.Cast, [stand_in], [x])[0]
