"""How a change to a QNN graph is declared: patterns, `@rule` and `@graph_pass`.

Declaring one does not run it. `pipeline.py` lists them in order, and `rewriter.py` applies them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias

from qnn_ep.compiler.editor import Editor as Editor  # Every rule needs it.
from qnn_ep.ir.graph import Graph, Node
from qnn_ep.ir.ops import OpDef
from qnn_ep.ir.target import Target
from qnn_ep.ir.tensor import Tensor

Outputs: TypeAlias = Tensor | Sequence[Tensor] | None


class Stage(Enum):
    """When a rule runs, and what it means if the nodes that it emits are not legal."""

    # On each unit of ONNX nodes. They are legalized in turn, or else the unit is declined.
    LEGALIZE = auto()
    # On a partition. The change is dropped.
    OPTIMIZE = auto()
    # On a partition, last. They are legalized in turn, or else the partition fails to build.
    FINAL = auto()


LEGALIZE, OPTIMIZE, FINAL = Stage


class Pattern:
    """A node of one of `ops`, or of any op if there are none, for which `where` holds.

    Each operand is a pattern for the node that makes that input, or a name for the input itself.
    The rule gets named nodes and inputs as keywords. `only_use` asks that nothing else reads the
    node, so that it dies with the rewrite.
    """

    def __init__(
        self,
        ops: OpDef | Iterable[OpDef],
        *operands: Pattern | str,
        name: str = "",
        where: Callable[[Node], object] | None = None,
        only_use: bool = False,
    ) -> None:
        self.ops = frozenset([ops] if isinstance(ops, OpDef) else ops)
        self.operands, self.name, self.where, self.only_use = operands, name, where, only_use

    def takes(self, op: OpDef) -> bool:
        return not self.ops or op in self.ops

    def match(self, b: Editor, node: Node | None) -> dict[str, Node | Tensor] | None:
        if node is None or not self.takes(node.op) or (self.where and not self.where(node)):
            return None
        captures: dict[str, Node | Tensor] = {self.name: node} if self.name else {}
        for operand, x in zip(self.operands, node.inputs, strict=False):
            if isinstance(operand, str):
                captures[operand] = x
                continue
            inner = operand.match(b, b.sole_producer(x) if operand.only_use else b.producers.get(x))
            if inner is None:
                return None
            captures |= inner
        return captures


def on_htp(target: Target) -> bool:
    return target.is_htp


def on_cpu(target: Target) -> bool:
    return target.backend == "cpu"


@dataclass(eq=False, kw_only=True)
class Step:
    """An entry of the pipeline."""

    function: Callable[..., Any]
    when: Callable[[Target], bool] = lambda target: True
    # Makes it a workaround: what the backend does without it. `disable_quirks` takes its name.
    fault: str = ""
    # Makes it an optimization: where it applies, in words. `rewrites` takes its name.
    condition: str = ""
    tuned: bool = False  # Its gain depends on the model, so tuning tries it both ways.
    part_of: str = ""  # It prepares for the step of this name, and goes by that name.

    @property
    def name(self) -> str:
        return self.part_of or self.function.__name__


@dataclass(eq=False, kw_only=True)
class Rule(Step):
    pattern: Pattern
    stage: Stage


def rule(
    *roots: Pattern | OpDef,
    stage: Stage = LEGALIZE,
    where: Callable[[Node], object] | None = None,
    **details: Any,
) -> Callable[[Callable[..., Outputs]], Rule]:
    """Declare a local rewrite, of one pattern or of the nodes of these ops (of all, if none).

    The function gets an `Editor`, the root node and the pattern's captures. It returns the new
    outputs, returns None to keep the node, or raises `Unsupported`. A legalizing rule meets what
    it emits again, so it must return None for its own result. `details` are the fields of `Step`.
    """
    ops = [root for root in roots if isinstance(root, OpDef)]
    pattern = next((root for root in roots if isinstance(root, Pattern)), Pattern(ops, where=where))
    return lambda function: Rule(function=function, pattern=pattern, stage=stage, **details)


def graph_pass(**details: Any) -> Callable[[Callable[..., Graph]], Step]:
    """Declare a change that is not local.

    The function gets the graph and the `Rewriter`. It returns a graph of legal nodes, which is the
    same object if nothing applies.
    """
    return lambda function: Step(function=function, **details)
