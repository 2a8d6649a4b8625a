"""Gives a partition the inputs and outputs that QNN demands.

Each is a tensor of its own and has its ONNX type, where the backend can cast it. That is what
other QNN clients expect of a compiled graph. Otherwise the host converts it at each run.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from qnn_ep.compiler.rewriter import Rewriter
from qnn_ep.compiler.toolkit import Op
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.tensor import DType, Tensor


def add_boundary(graph: Graph, declared: Mapping[str, Tensor], rewriter: Rewriter) -> Graph:
    """`declared` has the outputs' ONNX types.

    Unread inputs are dropped, and so are constant outputs that the backend cannot hand out.
    """
    nodes = list(graph.nodes)
    origins = {y: node.origin for node in nodes for y in node.outputs}
    unclaimed = set(origins)
    # A backend refuses to run a graph that has no input.
    can_run = not all(y.is_constant for y in graph.outputs.values())
    outputs = {}
    for name, y in graph.outputs.items():
        if y.is_constant and not (can_run and _survives(y)):
            continue
        origin = origins.get(y, ())
        cast = _cast(y, _outside(y, declared[name].dtype), origin, rewriter)
        if cast or y not in unclaimed:
            nodes.append(cast or Node(Op.Reshape, (y,), (y.like(),), {}, origin))
            y = nodes[-1].output
        unclaimed.discard(y)
        outputs[name] = y

    read = {x: node.origin for node in reversed(nodes) for x in node.inputs}
    inputs, casts = {}, []
    for name, x in graph.inputs.items():
        if x in read:
            cast = _cast(_outside(x, x.dtype), x, read.pop(x), rewriter)
            inputs[name] = cast.inputs[0] if cast else x
            casts += [cast] if cast else []
    bounded = replace(graph, inputs=inputs, outputs=outputs, nodes=[*casts, *nodes])
    return rewriter.legalize(bounded, only=set(nodes[len(graph.nodes) :]))


def _survives(y: Tensor) -> bool:
    """Whether the backend can hand out a constant unchanged."""
    with np.errstate(all="ignore"):
        carried = y.value.astype(np.float16 if y.is_float else y.stored_dtype)
    return bool(y.size and np.isfinite(carried).all() and np.array_equal(carried, y.value))


def _outside(inner: Tensor, dtype: DType) -> Tensor:
    return Tensor(inner.shape, dtype, inner.encoding, pinned=True)


def _cast(x: Tensor, y: Tensor, origin: tuple[str, ...], rewriter: Rewriter) -> Node | None:
    if x.stored_dtype == y.stored_dtype:
        return None
    node = Node(Op.Cast, (x,), (y,), {}, origin)
    return node if rewriter.accepts(node) else None
