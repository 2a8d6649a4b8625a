"""The one driver of rules. It checks every node that a rule emits, and traces what fired."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import cache

from qnn_ep.compiler.editor import Editor
from qnn_ep.compiler.rule import OPTIMIZE, Rule, Step
from qnn_ep.errors import Unsupported
from qnn_ep.ir.graph import Firing, Graph, Node
from qnn_ep.ir.target import Target
from qnn_ep.ir.tensor import Tensor

# Rules that settle need fewer than 10 rounds. More means that two undo each other.
_MAX_DEPTH = 40


class Rejected(Unsupported):
    """The backend's validator does not accept a node."""


class Rewriter:
    """A node is legal if no rule of `legalizing` changes it, and `validate` has no objection."""

    def __init__(
        self, target: Target, validate: Callable[[Node], str | None], legalizing: Sequence[Rule]
    ) -> None:
        self.target, self.validate = target, validate
        active = [rule for rule in legalizing if rule.when(target)]
        self._legalizing = cache(lambda op: [rule for rule in active if rule.pattern.takes(op)])
        self._scratch = Editor(Graph({}, {}, ()), target)

    def legalize(self, graph: Graph, only: Container[Node] | None = None) -> Graph:
        """Make every node legal, or `only` these. Raises `Unsupported`."""
        b = Editor(graph, self.target)
        for node in graph.nodes:
            if only is None or node in only:
                self._visit(b, node, self._legalizing(node.op), 1)
            else:
                b.keep(node.substituted(b.replacements))
        return self._validated(b)

    def apply(self, graph: Graph, step: Step) -> Graph:
        """One step on a legal graph. Returns the same object if nothing changes."""
        if not step.when(self.target):
            return graph
        if not isinstance(step, Rule):
            result: Graph = step.function(graph, self)
            if result is graph or not step.condition:
                return result
            return replace(result, trace=(*result.trace, Firing(step.name, "")))
        if not any(step.pattern.takes(node.op) for node in graph.nodes):
            return graph
        b = Editor(graph, self.target)
        for node in graph.nodes:
            self._visit(b, node, [step] if step.pattern.takes(node.op) else [], 0)
        return self._validated(b) if b.trace else graph

    def accepts(self, node: Node) -> bool:
        """Whether the node is legal just as it is."""
        try:
            if any(_attempt(self._scratch, rule, node) for rule in self._legalizing(node.op)):
                return False
        except Unsupported:
            return False
        return self.validate(node) is None

    def _visit(self, b: Editor, node: Node, rules: Sequence[Rule], depth: int) -> None:
        """Keep the node, or what the first rule that fires makes of it. It is legal at depth 0."""
        node = node.substituted(b.replacements)
        for rule in rules:
            if not (change := _attempt(b, rule, node)):
                continue
            outputs, emitted = change
            if rule.stage is OPTIMIZE and not all(map(self.accepts, emitted)):
                continue
            if depth == _MAX_DEPTH:
                raise RecursionError(f"the rule {rule.name} does not settle on {node}")
            b.trace.append(Firing(rule.name, node.origin[0] if node.origin else ""))
            for new in emitted:
                pending = () if rule.stage is OPTIMIZE else self._legalizing(new.op)
                self._visit(b, new, pending, depth + 1)
            b.replace(node.outputs, outputs)
            return
        b.keep(node)
        if depth:
            b.unvalidated.add(node)

    def _validated(self, b: Editor) -> Graph:
        """Dead nodes go first, since they cannot be at fault."""
        graph = b.graph.rebuilt(b.kept, b.replacements)
        for node in graph.nodes:
            if node in b.unvalidated and (objection := self.validate(node)):
                raise Rejected(objection)
        return replace(graph, trace=(*graph.trace, *b.trace))


def _attempt(b: Editor, rule: Rule, node: Node) -> tuple[Sequence[Tensor], list[Node]] | None:
    """The new outputs and the nodes that make them, if the rule fires."""
    if (captures := rule.pattern.match(b, node)) is None:
        return None
    b.origin, b.nodes = node.origin, []
    try:
        result = rule.function(b, node, **captures)
    except Unsupported:
        if rule.stage is not OPTIMIZE:
            raise
        return None
    if result is None:
        return None
    return [result] if isinstance(result, Tensor) else result, b.nodes
