"""Runs a part of a model on the CPU provider, so that only that part's weights are in memory."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

from qnn_ep.ir.source.slicing import backward_slice
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.measure.runners import Cpu
from qnn_ep.tools.model.editing import cut, serialized
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode
from qnn_ep.tools.model.inputs import Feed


def nodes_between(graph: OnnxGraph, known: Container[str], wanted: Iterable[str]) -> list[OnnxNode]:
    last = dict.fromkeys(
        graph.producers[x] for x in wanted if x not in known and x in graph.producers
    )
    return sorted(backward_slice(last, graph.producers, known), key=lambda node: node.index)


class Piece:
    """What makes the `wanted` tensors from those of a feed. All feeds must have the same shapes."""

    def __init__(self, graph: OnnxGraph, wanted: Sequence[str]) -> None:
        self._graph, self._wanted = graph, wanted
        self._cpu: Cpu | None = None

    def run(self, feed: Mapping[str, Array]) -> Feed:
        known = dict(feed)
        if missing := [name for name in self._wanted if name not in feed]:
            if self._cpu is None:
                nodes = nodes_between(self._graph, feed, missing)
                model, _ = cut(self._graph, nodes, missing, feed)
                for output in model.graph.outputs:
                    output.shape = None  # It was declared for the sizes that the model makes.
                self._cpu = Cpu(serialized(model, self._graph))
            known |= self._cpu.infer({x.name: feed[x.name] for x in self._cpu.session.get_inputs()})
        return {name: known[name] for name in self._wanted}
