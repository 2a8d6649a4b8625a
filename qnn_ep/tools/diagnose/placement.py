"""Where a session put each node, under the names that the user's model has."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass

import networkx
import onnxruntime as ort

from qnn_ep.api import provider_of
from qnn_ep.compiler.partition.plan import Refusal, unoptimized_note
from qnn_ep.ir import chips
from qnn_ep.ir.graph import Firing
from qnn_ep.ir.source import SourceNode, Value
from qnn_ep.ir.source.slicing import backward_slice
from qnn_ep.provider.run.placement import where_it_runs
from qnn_ep.tools.model.arithmetic import naming_rank
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode


@dataclass(frozen=True, slots=True, eq=False)
class PlacedNode:
    """A node as the provider saw it, which is after ONNX Runtime's basic rewrites."""

    node: SourceNode
    original: OnnxNode | None  # The user's node that it is, or that it was made for.
    partition: str | None
    refusal: Refusal | None

    @property
    def name(self) -> str:
        return self.original.label if self.original else self.node.label

    @property
    def reads(self) -> Sequence[str]:
        return self.node.reads

    @property
    def outputs(self) -> Sequence[str]:
        return self.node.outputs


class NodeMap:
    """Every node of a session, with where it runs. It does not keep the session open.

    A dynamic partition is compiled in its first run, so make this after one.
    """

    def __init__(self, session: ort.InferenceSession, graph: OnnxGraph) -> None:
        provider = provider_of(session)
        target = provider.connection.backend.target
        self.backend, self.is_emulated = target.backend, target.is_emulated
        self.soc = chips.chip(target.soc).name if target.soc else None
        self.values: dict[str, Value] = {}
        for plan in reversed(provider.plans):
            self.values |= plan.graph.values
        self._graph = graph

        refusals = {refusal.node: refusal for refusal in provider.refusals()}
        partitions: dict[SourceNode, str] = {}
        self.dynamic: set[str] = set()
        self.units: list[tuple[SourceNode, ...]] = []
        self.qnn_ops: defaultdict[str, list[str]] = defaultdict(list)  # By the origin's label.
        self.trace: list[Firing] = []
        self.notes = [f"{repair}." for repair in provider.repairs()]
        for fused in provider.nodes:
            for partition in where_it_runs(fused)[0]:
                partitions |= dict.fromkeys(partition.nodes, partition.name)
                self.units += partition.units
                if partition.is_dynamic:
                    self.dynamic.add(partition.name)
            for variant in fused.variants:
                self.trace += variant.trace
                if variant.unoptimized_because:
                    self.notes.append(f"{unoptimized_note(fused.partition, variant)}.")
            for built in filter(None, (variant.executable for variant in fused.variants)):
                for op in built.ops:
                    self.qnn_ops[op.origin[0] if op.origin else ""].append(op.type)

        nodes = [*partitions, *refusals]
        self.readers: defaultdict[str, list[SourceNode]] = defaultdict(list)
        for node in nodes:
            for name in dict.fromkeys(node.reads):
                self.readers[name].append(node)
        self.nodes = self._in_order(
            [PlacedNode(n, self._original(n), partitions.get(n), refusals.get(n)) for n in nodes]
        )
        self.by_label = {placed.node.label: placed for placed in self.nodes}
        self.producers = {y: placed for placed in self.nodes for y in placed.node.outputs if y}

    def upstream(self, tensor: str, stops: Container[str]) -> tuple[PlacedNode, ...]:
        """The nodes that make `tensor` from the `stops` before it, nearest first."""
        return tuple(backward_slice([self.producers[tensor]], self.producers, stops))

    def _original(self, node: SourceNode) -> OnnxNode | None:
        graph = self._graph
        if node.label in graph.by_label:
            return graph.by_label[node.label]
        # ONNX Runtime names most of its nodes by adding to the name of one that they replace.
        stems = (node.name[: end.start()] for end in re.finditer("[/_]", node.name))
        stem = max(filter(graph.by_label.__contains__, stems), key=len, default=None)
        if stem and graph.by_label[stem].op == node.op:
            return graph.by_label[stem]
        # The last node of a rewrite keeps the name of the tensor that it makes.
        last: SourceNode | None = node
        while last and not (kept := [y for y in last.outputs if y in graph.producers]):
            last = next((reader for y in last.outputs for reader in self.readers[y]), None)
        if last is None:
            return None
        replaced = graph.upstream(kept[0], self.values)
        return max(replaced, key=lambda n: (n.label == stem, n.op == node.op, naming_rank(n.op)))

    def _in_order(self, nodes: list[PlacedNode]) -> list[PlacedNode]:
        """Each after those it reads, and otherwise as in the file, which keeps a block together."""
        links = networkx.DiGraph()
        links.add_nodes_from(range(len(nodes)))
        position = {placed.node: index for index, placed in enumerate(nodes)}
        for node, index in position.items():
            links.add_edges_from(
                (index, position[r]) for y in node.outputs for r in self.readers[y]
            )

        def in_file(index: int) -> tuple[int, int]:
            original = nodes[index].original
            return original.index if original else len(self._graph.nodes), index

        ordered: dict[int, None] = {}
        # Sibling subgraphs may use the same names, which can look like a cycle. Those go last.
        with suppress(networkx.NetworkXUnfeasible):
            for index in networkx.lexicographical_topological_sort(links, in_file):
                ordered[index] = None
        return [nodes[index] for index in ordered | dict.fromkeys(links)]
