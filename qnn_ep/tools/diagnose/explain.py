"""What runs on the NPU, and why the rest does not."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from qnn_ep._util import progress
from qnn_ep._util.text import count
from qnn_ep.errors import Error, QnnWarning
from qnn_ep.ir.source.cpu import KNOWN_ERRORS
from qnn_ep.ir.tensor import Shape
from qnn_ep.tools.diagnose.causes import Cause, group_causes, root_causes
from qnn_ep.tools.diagnose.changing_sizes import padding_refusals
from qnn_ep.tools.diagnose.placement import NodeMap, PlacedNode
from qnn_ep.tools.diagnose.traps import Trap, find_traps
from qnn_ep.tools.measure.runners import Cpu, Npu
from qnn_ep.tools.measure.subject import ModelSource, Subject
from qnn_ep.tools.model.arithmetic import QUANTIZATION, arithmetic
from qnn_ep.tools.model.editing import measuring
from qnn_ep.tools.model.inputs import InputSource
from qnn_ep.tools.results import Result, heading, one_line, percent, quoted, table

_CAUSES_SHOWN, _PARTITIONS_SHOWN = 4, 3


@dataclass(frozen=True, slots=True)
class ExplainedNode:
    name: str
    op: str
    provider_name: str  # What the provider's options and errors call it.
    partition: str | None  # None on the CPU.
    share: float
    stage: str | None
    reason: str | None
    cause: str | None  # The node at the root, if that is another.


@dataclass(frozen=True, slots=True)
class ExplainedPartition:
    name: str
    nodes: tuple[str, ...]
    share: float
    dynamic: bool
    padded: bool = False  # Sizes that keep changing will share a few graphs.


@dataclass(frozen=True, slots=True)
class FiredRule:
    name: str
    count: int
    nodes: tuple[str, ...]  # Empty for a pass over a whole partition.


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    """A share is a fraction of the model's arithmetic. See docs/diagnose.md."""

    model: str
    backend: str
    soc: str | None
    share: float
    causes: tuple[Cause, ...]
    traps: tuple[Trap, ...]
    partitions: tuple[ExplainedPartition, ...]
    nodes: tuple[ExplainedNode, ...]
    notes: tuple[str, ...]
    rules: tuple[FiredRule, ...] = ()

    def _lines(self, everything: bool) -> Iterator[str]:
        taken = sum(len(partition.nodes) for partition in self.partitions)
        yield (
            f"{heading(self.model, self.backend, self.soc)}: "
            f"{taken:,} of {count(len(self.nodes), 'node')}, "
            f"{percent(self.share)} of the arithmetic, {count(len(self.partitions), 'partition')}"
        )
        if self.causes:
            yield ""
            yield "On the CPU, by cause and share of the arithmetic:"
            yield from self._cause_lines(None if everything else _CAUSES_SHOWN)
        if self.partitions:
            yield ""
            yield from self._partition_lines(None if everything else _PARTITIONS_SHOWN)
        if everything and self.causes:
            yield ""
            rows = [(percent(n.share), n.op, n.name, n.reason) for n in self.nodes if n.reason]
            yield from table(("Share", "Op", "Node on the CPU", "Reason"), rows, 1)
        yield from (f"Warning: {trap.message}" for trap in self.traps)
        yield from (f"Note: {note}" for note in self.notes)

    def _cause_lines(self, limit: int | None) -> Iterator[str]:
        for cause in self.causes[:limit]:
            held = (
                f", holding back {count(len(cause.followers), 'node')}" if cause.followers else ""
            )
            yield f"{percent(cause.share):>7}  {cause.op} {quoted(cause.nodes)}{held}"
            yield f"{'':9}{cause.reason}"
            if cause.fix:
                yield f"{'':9}Fix: {cause.fix}"
        if limit and (rest := self.causes[limit:]):
            ops = list(dict.fromkeys(cause.op for cause in rest))
            listed = ", ".join(ops if len(ops) <= 4 else [*ops[:4], "..."])
            share = percent(sum(cause.share for cause in rest))
            yield f"{share:>7}  {count(len(rest), 'more cause')} ({listed}); see --all"

    def _partition_lines(self, limit: int | None) -> Iterator[str]:
        largest = sorted(self.partitions, key=lambda partition: -partition.share)[:limit]
        shown = [partition for partition in self.partitions if partition in largest]
        title = "Partition" if len(shown) == len(self.partitions) else "Largest partitions"
        rows = [
            (
                percent(p.share),
                len(p.nodes),
                f"{p.name} (dynamic{', padded' if p.padded else ''})" if p.dynamic else p.name,
                self._span(p),
            )
            for p in shown
        ]
        yield from table(("Share", "Nodes", title, "From, to"), rows, 2)

    def _span(self, partition: ExplainedPartition) -> str:
        own = [node for node in self.nodes if node.partition == partition.name]
        own = [node for node in own if node.op not in QUANTIZATION] or own
        return ", ".join(dict.fromkeys((own[0].name, own[-1].name)))


def explain(
    model: ModelSource,
    inputs: InputSource = None,
    *,
    dims: Mapping[str, int] | None = None,
    **options: object,
) -> Explanation:
    """Say what runs on the NPU, in which partitions, and why each other node does not.

    `inputs` or `dims` give a dynamic model its shapes. The other keywords are provider options.
    """
    return explain_subject(Subject(model, inputs, dims, options))[0]


def explain_subject(subject: Subject) -> tuple[Explanation, NodeMap]:
    """The nodes of both results are in the same order."""
    with progress.step(f"Compiling {subject.name}"):
        npu = subject.open()
    session, provider = npu.session, npu.provider
    # Seeded values may overflow where real ones do not, so what they show is only told as a note.
    is_seeded = subject.given is None and not any(n.partition.is_dynamic for n in provider.nodes)
    planned = NodeMap(session, subject.graph) if is_seeded else None
    with warnings.catch_warnings(action="ignore", category=QnnWarning):
        shapes, notes = _run_once(subject, npu)
    placement = planned or NodeMap(session, subject.graph)
    for repair in (repair for node in provider.nodes for repair in node.repairs if planned):
        notes.append(f"On seeded inputs, {repair}. With --inputs, the table shows repairs too.")
    unpadded = padding_refusals(subject, session) if shapes else {}
    notes += [
        f"{name} is compiled again for each new shape, since it cannot be padded: {reason}"
        for name, reason in unpadded.items()
        if reason
    ]
    del npu, session

    def shape_of(name: str) -> Shape:
        declared = placement.values[name].shape or ()
        return shapes.get(name) or tuple(
            subject.dims.get(size, 1) if isinstance(size, str) else size for size in declared
        )

    work = {placed: arithmetic(placed.node, shape_of) for placed in placement.nodes}
    if not any(work.values()):  # A model that only moves data.
        work = dict.fromkeys(work, 1)
    total = sum(work.values()) or 1
    shares = {placed: amount / total for placed, amount in work.items()}
    roots = root_causes(placement)
    members: defaultdict[str, list[PlacedNode]] = defaultdict(list)
    for placed in placement.nodes:
        if placed.partition:
            members[placed.partition].append(placed)
    partitions = [
        ExplainedPartition(
            name,
            tuple(placed.name for placed in group),
            sum(work[placed] for placed in group) / total,
            name in placement.dynamic,
            unpadded.get(name) == "",
        )
        for name, group in members.items()
    ]
    explanation = Explanation(
        subject.name,
        placement.backend,
        placement.soc,
        sum(amount for placed, amount in work.items() if placed.partition) / total,
        tuple(group_causes(roots, shares)),
        tuple(find_traps(subject.graph, placement)),
        tuple(partitions),
        tuple(_describe(placed, shares[placed], roots.get(placed)) for placed in placement.nodes),
        (*subject.notes, *notes, *placement.notes),
        tuple(_fired_rules(placement)),
    )
    return explanation, placement


def _fired_rules(placement: NodeMap) -> Iterator[FiredRule]:
    labels = defaultdict(list)
    for firing in placement.trace:
        labels[firing.rule].append(firing.node)
    for rule, fired_at in labels.items():
        placed = filter(None, map(placement.by_label.get, fired_at))
        yield FiredRule(rule, len(fired_at), tuple(dict.fromkeys(each.name for each in placed)))


def _describe(placed: PlacedNode, share: float, root: PlacedNode | None) -> ExplainedNode:
    refusal = placed.refusal
    return ExplainedNode(
        placed.name,
        placed.node.op,
        placed.node.label,
        placed.partition,
        share,
        refusal.stage.value if refusal else None,
        refusal.reason if refusal else None,
        root.name if root and root is not placed else None,
    )


def _run_once(subject: Subject, npu: Npu) -> tuple[dict[str, Shape], list[str]]:
    """Run the model, to compile and check its partitions. Returns the shapes seen, and notes."""
    session, provider = npu.session, npu.provider
    unknown = [
        name
        for plan in provider.plans
        for name, value in plan.graph.values.items()
        if value.element_type and value.static_shape is None and name in subject.graph.producers
    ]
    shapes: dict[str, Shape] = {}
    is_given = subject.given is not None or bool(subject.dims)
    is_checked = provider.connection.computes and provider.options.verify_mode != "off"
    must_run = any(is_checked or fused.partition.is_dynamic for fused in provider.nodes)
    if not (is_given or unknown or must_run):
        return shapes, []
    try:
        feed = subject.feed(session)
        shapes = {name: array.shape for name, array in feed.items()}
        if unknown := list(dict.fromkeys(unknown)):
            with progress.step("Running it on the CPU provider, to learn its shapes"):
                sizes = Cpu(measuring(subject.graph, unknown)).infer(feed).values()
            shapes |= {x: tuple(s.tolist()) for x, s in zip(unknown, sizes, strict=True)}
        if must_run:
            with progress.step("Running it once, to compile and to check it"):
                session.run(None, feed)  # Not `infer`: a failure here only makes a note.
    except KNOWN_ERRORS as error:
        if is_given and isinstance(error, Error):
            raise
        # Placement is worth having even so.
        return shapes, [
            "The model did not run, so shares are rough and partitions untried; give "
            f"--inputs that suit it. {one_line(error)}"
        ]
    return shapes, []
