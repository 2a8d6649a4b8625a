"""Groups of ONNX nodes that go to the NPU, or stay on the CPU, together."""

from __future__ import annotations

from dataclasses import dataclass

from qnn_ep.ir.source import SourceNode


@dataclass(eq=False)
class Unit:
    root: SourceNode  # The node that it is named after.
    members: tuple[SourceNode, ...]  # The graph's nodes that it stands for.
    steps: tuple[SourceNode, ...]  # What is built, in order. A fusion makes these up.
    fallback: tuple[Unit, ...] = ()  # What to lower instead, if it is refused.

    @classmethod
    def of(cls, node: SourceNode) -> Unit:
        return cls(node, (node,), (node,))
