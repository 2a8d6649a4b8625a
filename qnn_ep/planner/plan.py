"""The outcome of planning. It feeds ONNX Runtime, `explain` and the report alike."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from qnn_ep.runtime.program import Variant
from qnn_ep.source import SourceGraph, SourceNode


class Stage(StrEnum):
    """Where a node was turned away."""

    OPTION = "option"  # An option keeps it on the CPU.
    NO_BUILDER = "no builder"
    TYPE = "type"  # QNN has no counterpart of a value's type.
    SHAPE = "shape"  # A shape is not known when the graph is compiled.
    BUILDER = "builder"
    VALIDATOR = "validator"
    FINALIZE = "finalize"
    FOLLOWS = "follows"  # It only serves the node `cause`, which is on the CPU.
    COST = "cost"  # Its partition would not have been worth the crossing.


@dataclass(frozen=True, slots=True)
class Refusal:
    node: SourceNode
    stage: Stage
    reason: str
    cause: SourceNode | None = None  # The node further up that is to blame, if any.

    def __str__(self) -> str:
        return f"{self.node.op} '{self.node.label}': {self.reason}"


@dataclass(frozen=True, slots=True, eq=False)
class Partition:
    name: str
    nodes: tuple[SourceNode, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    variants: tuple[Variant, ...]  # Those compiled so far.
    is_dynamic: bool = False  # It is compiled again for each new set of input shapes.

    @property
    def label(self) -> str:
        first, last = self.nodes[0].label, self.nodes[-1].label
        span = f"node '{first}'" if len(self.nodes) == 1 else f"nodes '{first}' to '{last}'"
        return f"partition {self.name} ({span})"


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    graph: SourceGraph  # Without the data of its constants.
    partitions: tuple[Partition, ...]
    refusals: tuple[Refusal, ...]
