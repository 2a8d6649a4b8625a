"""The fewest cycles that a graph could take: to multiply, or to read what it multiplies by."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from qnn_ep.compiler.quantize.operands import multiplications
from qnn_ep.ir.chips import chip
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.ops import CONTRACTIONS
from qnn_ep.ir.tensor import Tensor


class _Rates(NamedTuple):
    """In a cycle, as the compiler estimates single large products. See benchmarks/rates.py."""

    bytes_read: float
    half: float  # Multiplications, by the type of the activations.
    wide: float
    narrow: float


_RATES = {
    68: _Rates(34.7, 1612, 2561, 5887),
    73: _Rates(30.6, 2288, 7089, 15288),
    81: _Rates(39.8, 5749, 10192, 23291),
}


class Floor(NamedTuple):
    """In cycles. The chip reads while it multiplies, so only the larger one counts."""

    reading: float
    multiplying: float


def cycles_of(parts: Iterable[Floor]) -> int:
    return round(max(map(sum, zip(*parts, strict=True)), default=0))


def floors(graph: Graph, soc: int) -> list[Floor]:
    """For each node, on a chip that has estimates. Weights and inputs are read once."""
    rates = _RATES[chip(soc).architecture]
    unread = {x for node in graph.nodes for x in node.inputs if x.is_constant}
    unread.update(graph.inputs.values())
    found = []
    for node in graph.nodes:
        is_product = node.op in CONTRACTIONS
        # Another op may need only a little of a table.
        read = [x for x in node.inputs if x in unread and (is_product or not x.is_constant)]
        unread.difference_update(read)
        multiplying = _multiplying(node, rates) if is_product else 0
        found.append(Floor(sum(map(_bytes, read)) / rates.bytes_read, multiplying))
    return found


def _bytes(x: Tensor) -> float:
    if x.encoding:
        return x.size * (x.encoding.bits or 8 * x.dtype.itemsize) / 8
    return x.size * (2 if x.is_float and x.is_constant else x.dtype.itemsize)


def _multiplying(node: Node, rates: _Rates) -> float:
    x = node.inputs[0]
    rate = rates.half if x.is_float else rates.wide if x.dtype.itemsize == 2 else rates.narrow
    return multiplications(node) / rate
