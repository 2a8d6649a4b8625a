"""Rewrites QNN nodes into forms that the backend accepts and computes correctly.

The rules are in `qnn_ep.rules`. One with a `quirk` works around a fault: a form that passes
validation and then gives a wrong result, or fails to finalize.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from qnn_ep.errors import OptionError, Unsupported
from qnn_ep.lowering import Emitter
from qnn_ep.options import did_you_mean
from qnn_ep.passes.rewrite import Step, rewrite, without_dead_nodes
from qnn_ep.qnn.graph import Graph, Node
from qnn_ep.qnn.ops import OpDef
from qnn_ep.qnn.target import Target
from qnn_ep.qnn.tensor import Tensor
from qnn_ep.records import plain_record

GraphStep: TypeAlias = Callable[[Graph, Target], Graph]
_MAX_DEPTH = 40


class Rejected(Unsupported):
    """The backend's validator does not accept a node."""


@plain_record
class Rule:
    ops: tuple[OpDef, ...]  # Empty for every op.
    function: Step
    applies: Callable[[Target], bool]
    quirk: str  # What goes wrong without it.

    @property
    def name(self) -> str:
        return self.function.__name__


@plain_record
class GraphRule:
    function: GraphStep
    applies: Callable[[Target], bool]
    quirk: str

    @property
    def name(self) -> str:
        return self.function.__name__


RULES: list[Rule] = []
GRAPH_RULES: list[GraphRule] = []


def on_htp(target: Target) -> bool:
    return target.is_htp


def on_cpu(target: Target) -> bool:
    return target.backend == "cpu"


def is_plain(node: Node) -> bool:
    """Whether none of its tensors is quantized."""
    return not any(x.encoding for x in (*node.inputs, *node.outputs))


def rule(
    *ops: OpDef, when: Callable[[Target], bool] = lambda target: True, quirk: str = ""
) -> Callable[[Step], Step]:
    """Register a rewrite of these ops, or of all ops if none is named.

    The function returns None if the node is fine, returns new outputs, or raises `Unsupported`.
    What it emits meets all the rules again, so it must return None for its own result.
    """

    def register(function: Step) -> Step:
        RULES.append(Rule(ops, function, when, quirk))
        return function

    return register


def graph_rule(*, when: Callable[[Target], bool], quirk: str) -> Callable[[GraphStep], GraphStep]:
    """Register a workaround for a fault that takes several nodes to show.

    It gets each whole partition, after every other pass, and must keep the nodes legal.
    """

    def register(function: GraphStep) -> GraphStep:
        GRAPH_RULES.append(GraphRule(function, when, quirk))
        return function

    return register


def quirks() -> list[Rule | GraphRule]:
    return [*(entry for entry in RULES if entry.quirk), *GRAPH_RULES]


def check_quirk_names(names: Collection[str]) -> None:
    known = [entry.name for entry in quirks()]
    for name in names:
        if name not in known:
            raise OptionError(
                f"bad value '{name}' for option 'disable_quirks'{did_you_mean(name, known)}"
            )


class Legalizer:
    def __init__(
        self, target: Target, validate: Callable[[Node], str | None], disabled: Collection[str] = ()
    ) -> None:
        self.target, self.validate = target, validate
        active = [r for r in RULES if r.applies(target) and not (r.quirk and r.name in disabled)]
        self._graph_rules = [r for r in GRAPH_RULES if r.applies(target) and r.name not in disabled]
        self._general = [r for r in active if not r.ops]
        self._by_op: defaultdict[OpDef, list[Rule]] = defaultdict(lambda: list(self._general))
        for entry in active:
            for op in entry.ops:
                self._by_op[op].append(entry)

    def legalize(self, graph: Graph) -> Graph:
        """Apply the rules, then validate. Raises `Unsupported`."""
        graph = without_dead_nodes(self._apply(graph, 0))
        for node in graph.nodes:
            if objection := self.validate(node):
                raise Rejected(objection)
        return graph

    def finish(self, graph: Graph) -> Graph:
        """Apply the graph rules to a partition."""
        for entry in self._graph_rules:
            graph = entry.function(graph, self.target)
        return graph

    def accepts(self, node: Node) -> bool:
        """Whether the node is legal just as it is. Passes ask this of the nodes that they make."""
        scratch = Emitter(self.target)
        try:
            if any(rule.function(scratch, node) is not None for rule in self._by_op[node.op]):
                return False
        except Unsupported:
            return False
        return self.validate(node) is None

    def _apply(self, graph: Graph, depth: int) -> Graph:
        def step(b: Emitter, node: Node) -> Sequence[Tensor] | None:
            for entry in self._by_op[node.op]:
                mark = len(b.nodes)
                result = entry.function(b, node)
                emitted, b.nodes[mark:] = b.nodes[mark:], []
                if result is None:
                    continue
                if depth == _MAX_DEPTH:
                    raise RecursionError(f"the rule {entry.name} does not settle on {node}")
                outputs = [result] if isinstance(result, Tensor) else result
                named = {str(i): y for i, y in enumerate(outputs)}
                settled = self._apply(Graph({}, named, emitted), depth + 1)
                b.nodes += settled.nodes
                return list(settled.outputs.values())
            return None

        return rewrite(graph, self.target, step)
