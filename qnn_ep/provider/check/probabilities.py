"""Finds the outputs that hold probabilities, which are judged and shown in their own way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol, TypeVar

from qnn_ep.ir.source.kinds import MOVES
from qnn_ep.ir.source.slicing import Reader

SIGMOIDS = "HardSigmoid", "Sigmoid"
_PASSING = MOVES | {"Cast", "Concat", "DequantizeLinear", "QuantizeLinear", "ReduceMax"}


class _Node(Reader, Protocol):
    @property
    def op(self) -> str: ...


_AnyNode = TypeVar("_AnyNode", bound=_Node)


def probability_makers(name: str, producers: Mapping[str, _AnyNode]) -> list[_AnyNode]:
    """The Sigmoid and Softmax nodes whose results reach a tensor unchanged."""
    found, pending, seen = [], [name], {name}
    while pending:
        if (maker := producers.get(pending.pop())) is None:
            continue
        if maker.op in (*SIGMOIDS, "Softmax"):
            found.append(maker)
        elif maker.op in _PASSING:
            sources = set(maker.reads if maker.op == "Concat" else maker.reads[:1]) - seen
            pending += sources
            seen |= sources
    return found
