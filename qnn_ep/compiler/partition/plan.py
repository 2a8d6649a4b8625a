"""The outcome of planning. It feeds ONNX Runtime, `explain` and the report alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from qnn_ep._util.text import shortened
from qnn_ep.backend.program import Port, Variant
from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.ir.source import SourceGraph, SourceNode, Value

OFFLOADED = "offload_graph_io_quantization leaves it to the CPU"


class RefusedAt(StrEnum):
    """Where a node was turned away."""

    OPTION = "option"  # An option keeps it on the CPU.
    NO_BUILDER = "no builder"
    TYPE = "type"  # QNN has no counterpart of a value's type.
    SHAPE = "shape"  # A shape is not known when the graph is compiled.
    BUILDER = "builder"
    VALIDATOR = "validator"
    FINALIZE = "finalize"
    PRECISION = "precision"  # Half precision would not hold its values.
    CHECK = "check"  # The self-check found it wrong in every form on the NPU.
    FOLLOWS = "follows"  # It only serves the node `cause`, which is on the CPU.
    COST = "cost"  # Its partition would not have been worth the crossing.


@dataclass(frozen=True, slots=True)
class Refusal:
    node: SourceNode
    stage: RefusedAt
    reason: str
    cause: SourceNode | None = None  # The node further up that is to blame, if any.

    @property
    def is_offload(self) -> bool:
        return self.reason == OFFLOADED

    def __str__(self) -> str:
        return f"{self.node.op} '{self.node.label}': {self.reason}"


@dataclass(eq=False)
class Partition:
    name: str
    units: tuple[tuple[SourceNode, ...], ...]  # Its nodes, grouped as they were lowered.
    inputs: tuple[str, ...]  # Without the constants.
    outputs: tuple[str, ...]
    variants: tuple[Variant, ...] = ()  # Those that planning compiled.
    is_dynamic: bool = False  # It is compiled again for each new set of input shapes.
    # The inputs that hold shape arithmetic. A variant is compiled for their values too.
    keyed: frozenset[str] = frozenset()
    # In a cache: what the self-check has found in earlier sessions, as JSON, and how to add to it.
    notes: Sequence[Any] = ()
    add_note: Callable[[Any], None] = lambda note: None

    @property
    def nodes(self) -> tuple[SourceNode, ...]:
        return tuple(node for unit in self.units for node in unit)

    @property
    def is_compiled(self) -> bool:
        """Whether it comes from a compiled model, which has no nodes left to compute with."""
        return self.units[0][0].op == "EPContext"

    @property
    def label(self) -> str:
        ends = self.units[0][0], self.units[-1][-1]
        first, last = (shortened(node.label) for node in ends)
        span = f"node '{first}'" if ends[0] is ends[1] else f"nodes '{first}' to '{last}'"
        return f"partition {self.name} ({span})"

    def without_variants(self) -> Partition:
        return replace(self, variants=())

    def subgraph(
        self, graph: SourceGraph, given: Mapping[str, Value], *, bake: bool = True
    ) -> SourceGraph:
        """The partition by itself, for a run whose inputs and constants are `given`.

        With `bake`, the keyed inputs become constants.
        """
        members = set(self.nodes)
        nodes = [node for node in graph.nodes if node in members]
        names = (name for node in nodes for name in (*node.reads, *node.outputs) if name)
        values = {name: graph.values[name] for name in names}
        for name, value in values.items():
            if value.is_constant or (bake and name in self.keyed):
                values[name] = replace(given[name], is_constant=True)
            elif name in self.inputs:
                values[name] = replace(value, shape=given[name].shape)
        return replace(
            graph,
            nodes=nodes,
            values=values,
            inputs=self.inputs,
            outputs=self.outputs,
            replaced=frozenset(),
            cut_from=graph,
        )

    def variant_from(self, compiled: Partition, given: Mapping[str, Value]) -> Variant:
        """The variant that was compiled from `subgraph`, tied to the values that were baked in."""
        variant = compiled.variants[0]
        arrays = {name: np.asarray(given[name].array) for name in sorted(self.keyed)}
        baked = {name: Port(a.shape, a.dtype, name, a.tobytes()) for name, a in arrays.items()}
        return replace(variant, inputs={**variant.inputs, **baked})


@dataclass(eq=False)
class Plan:
    graph: SourceGraph  # Without the data of its constants.
    partitions: tuple[Partition, ...]
    refusals: tuple[Refusal, ...]
    repairs: tuple[Repair, ...] = ()  # For nodes that crashed the backend's compiler.
    # A hang or a time limit shaped the plan. A slow machine can cause those, so it is not cached.
    is_provisional: bool = False
    entry: Path | None = None  # Where the cache has it.

    def without_variants(self) -> Plan:
        """The same plan without its compiled graphs, so that those can be freed."""
        return replace(self, partitions=tuple(p.without_variants() for p in self.partitions))


def unoptimized_note(partition: Partition, variant: Variant) -> str:
    return (
        f"{partition.label} is compiled without optimizations, and may be slower, because the "
        f"backend refused it with them: {variant.unoptimized_because}"
    )
