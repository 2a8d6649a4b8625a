"""Control flow, and operators whose result has no fixed shape or value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from qnn_ep.compiler.toolkit import Emitter, Op, Tensor, Unsupported, builder, require
from qnn_ep.ir.source import SourceGraph
from qnn_ep.ir.tensor import INT64

_SHAPE_FROM_DATA = "the size of its result depends on the data, and a QNN graph has fixed shapes"
_REPEATS = "QNN has no loops; the body is offered to the backend as a graph of its own"
_RANDOM = "HTP draws only 256 different values, and not those that a seed gives on the CPU"
ALWAYS_DECLINED = {
    "Bernoulli": _RANDOM,
    "Multinomial": _RANDOM,
    "RandomNormal": _RANDOM,
    "RandomNormalLike": _RANDOM,
    "RandomUniform": _RANDOM,
    "RandomUniformLike": _RANDOM,
    "Loop": _REPEATS,
    "NonMaxSuppression": _SHAPE_FROM_DATA,
    "Scan": _REPEATS,
    "Unique": _SHAPE_FROM_DATA,
}


def _declining(reason: str) -> Callable[..., NoReturn]:
    def decline(b: Emitter, *inputs: Tensor, **attributes: Any) -> NoReturn:
        raise Unsupported(reason)

    return decline


for _name, _reason in ALWAYS_DECLINED.items():
    builder(_name, limits=f"always declined: {_reason}")(_declining(_reason))


@builder("NonZero", limits="only of a value that is known when the graph is built")
def non_zero(b: Emitter, x: Tensor) -> Tensor:
    require(x.is_constant, _SHAPE_FROM_DATA)
    return b.constant(np.nonzero(np.atleast_1d(x.value)), INT64)


@builder("If", limits="branches that return constants; others become graphs of their own")
def if_(
    b: Emitter, condition: Tensor, *, then_branch: SourceGraph, else_branch: SourceGraph
) -> list[Tensor]:
    """ONNX Runtime offers the branches first, so by now their nodes have been placed."""
    results = []
    for names in zip(then_branch.outputs, else_branch.outputs, strict=True):
        x, y = _returned(b, then_branch, names[0]), _returned(b, else_branch, names[1])
        require(x.shape == y.shape, "the branches return different shapes")
        results.append(b.emit(Op.ElementWiseSelect, b.reshape(condition, ()), x, y))
    return results


def _returned(b: Emitter, branch: SourceGraph, name: str) -> Tensor:
    value = branch.constant(name) if name in branch.values else None
    if value is None:
        raise Unsupported("QNN cannot branch; each branch is offered to it as a graph of its own")
    return b.constant(value)
