"""The compiler's estimates, and the backend's events mapped back to ONNX nodes."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qnn_ep._util.files import atomic_write
from qnn_ep._util.resources import is_arm64
from qnn_ep._util.text import count
from qnn_ep.api import provider_of
from qnn_ep.backend import profile as events
from qnn_ep.backend.backend import keeping_graphs
from qnn_ep.backend.executable import Executable, OpRecord
from qnn_ep.backend.profile import Event
from qnn_ep.ir import chips
from qnn_ep.options import parse_options
from qnn_ep.tools.diagnose.placement import Placement
from qnn_ep.tools.measure.cycles import Attribution, attribute
from qnn_ep.tools.measure.subject import FilePath, InputSource, ModelSource, Subject
from qnn_ep.tools.results import Result, percent, table

EMULATOR_WARNING = "These times are the emulator's, and say nothing about a device."
_NODES_SHOWN, _PARTITIONS_SHOWN = 12, 8
_SEARCH_SECONDS = 30  # For the shares of the estimate, in all partitions.
# QNN's numbers for events.
_EXECUTE, _NODE, _LOWER, _UPPER, _TIME = 400, 404, 2007, 2008, 2019
_FILLS, _SPILLS = (2011, 2012, 2014), (2013, 2015, 2016)
# What HTP adds to the name of an op.
_DECORATION = re.compile(r"[: ]OpId_\d+.*$| \((cycles|us)\)$")
_WITH_ESTIMATES = [chip for chip in chips.CHIPS if chip.has_estimates]


@dataclass(frozen=True, slots=True)
class Estimate:
    """The compiler's model of the chip. It is no measurement."""

    cycles: int
    cycles_low: int
    cycles_high: int
    microseconds: int | None
    bytes_read: int
    bytes_written: int
    uncosted_ops: int


@dataclass(frozen=True, slots=True)
class ProfiledPartition:
    name: str
    qnn_ops: int
    estimate: Estimate | None
    microseconds: int | None


@dataclass(frozen=True, slots=True)
class ProfiledNode:
    name: str
    op: str  # Empty for the backend's own work, such as reading the inputs.
    partition: str
    qnn_ops: tuple[str, ...]
    time: int  # In `Profile.unit`.
    share: float
    estimated_cycles: int | None = None  # Its part of the compiler's estimate.


@dataclass(frozen=True, repr=False)
class Profile(Result):
    """One run of a model. See docs/diagnose.md."""

    model: str
    backend: str
    soc: str | None
    emulated: bool
    unit: str
    partitions: tuple[ProfiledPartition, ...]
    nodes: tuple[ProfiledNode, ...]  # In the order of running.
    files: tuple[str, ...]
    notes: tuple[str, ...]

    def _lines(self, everything: bool) -> Iterator[str]:
        where = f"QNN {self.backend.upper()}" + (f" ({self.soc})" if self.soc else "")
        yield f"{self.model} on {where}: {count(len(self.partitions), 'partition')}"
        if estimates := {p.name: p.estimate for p in self.partitions if p.estimate}:
            yield ""
            yield "The compiler's estimate, which is not a measurement:"
            yield from _estimate_table(estimates, None if everything else _PARTITIONS_SHOWN)
        if costed := [node for node in self.nodes if node.estimated_cycles is not None]:
            yield ""
            yield from _costliest(costed, None if everything else _NODES_SHOWN)
        if self.nodes:
            total = sum(partition.microseconds or 0 for partition in self.partitions)
            slowest = sorted(self.nodes, key=lambda node: -node.time)
            shown = slowest[: None if everything else _NODES_SHOWN]
            rows = [
                (percent(n.share), f"{n.time:,}", n.op or "-", n.name, _tally(n.qnn_ops))
                for n in shown
            ]
            yield ""
            caveat = f" {EMULATOR_WARNING}" if self.emulated else ""
            yield f"One run took {total / 1000:,.1f} ms.{caveat}"
            unit = "Emulator ticks" if self.emulated else f"Measured {self.unit}"
            yield from table(("Share", unit, "Op", "Node", "QNN ops"), rows, 2)
            if len(shown) < len(slowest):
                yield f"  and {len(slowest) - len(shown):,} more; see --all"
        yield from (f"Note: {note}" for note in self.notes)
        if self.files:
            yield f"Wrote {' and '.join(self.files)}"


def _costliest(nodes: Sequence[ProfiledNode], limit: int | None) -> Iterator[str]:
    cycles = {node: node.estimated_cycles or 0 for node in nodes}
    total = sum(cycles.values()) or 1
    shown = sorted(nodes, key=lambda node: -cycles[node])[:limit]
    rows = [
        (percent(cycles[n] / total), f"{cycles[n]:,}", n.op or "-", n.name, _tally(n.qnn_ops))
        for n in shown
    ]
    yield "Where that estimate goes:"
    yield from table(("Share", "Of the estimate", "Op", "Node", "QNN ops"), rows, 2)
    if len(shown) < len(nodes):
        yield f"  and {len(nodes) - len(shown):,} more; see --all"


def _tally(ops: Sequence[str]) -> str:
    return ", ".join(f"{op} x{times}" if times > 1 else op for op, times in Counter(ops).items())


def _estimate_table(estimates: Mapping[str, Estimate], limit: int | None) -> Iterator[str]:
    def row(name: str, group: Sequence[Estimate]) -> tuple[str, ...]:
        times = [e.microseconds for e in group if e.microseconds is not None]
        return (
            f"{sum(e.cycles for e in group):,}",
            f"{sum(times) / 1e3:,.3f}" if len(times) == len(group) else "-",
            f"{sum(e.bytes_read for e in group) / 1e6:,.2f}",
            f"{sum(e.bytes_written for e in group) / 1e6:,.2f}",
            f"{sum(e.uncosted_ops for e in group):,}",
            name,
        )

    largest = sorted(estimates, key=lambda name: -estimates[name].cycles)[:limit]
    rows = [row(name, [estimates[name]]) for name in largest]
    if len(estimates) > 1:
        rows.append(row(f"all {len(estimates)}", list(estimates.values())))
    yield from table(
        ("Estimated cycles", "ms", "MB read", "MB written", "Uncosted ops", "Partition"), rows, 5
    )


def profile(
    model: ModelSource,
    inputs: InputSource = None,
    *,
    dims: Mapping[str, int] | None = None,
    trace: FilePath | None = None,
    **options: object,
) -> Profile:
    """Estimate each partition's cost, and time each node in one run.

    The file `trace` gets the run in Chrome's trace format. The other keywords are provider options.
    """
    return profile_subject(Subject(model, inputs, dims, options), trace)


def profile_subject(subject: Subject, trace: FilePath | None = None) -> Profile:
    path = None if trace is None else Path(trace).expanduser()
    subject.protect([path] if path else [])
    # The file would take the events before we see them.
    changes: dict[str, object] = {"profiling_level": "detailed", "profiling_file_path": None}
    csv = parse_options({"profiling_file_path": subject.options.get("profiling_file_path", "")})
    if not is_arm64() and subject.options.keys().isdisjoint(("soc_model", "htp_arch")):
        changes["soc_model"] = _WITH_ESTIMATES[0].number
    with subject.progress(f"Profiling {subject.name}"), keeping_graphs() as kept:
        session = subject.open(None, **changes)
        feed = subject.feed(session)
        session.run(None, feed)
    placement = Placement(session, subject.graph)
    built = []
    for fused in provider_of(session).nodes:
        graphs = filter(None, (variant.executable for variant in fused.variants))
        each = [(graph, events.take_events(graph)) for graph in graphs]
        # Graphs for other shapes took no part in this run.
        ran = [pair for pair in each if _total(pair[1], _EXECUTE) is not None] or each[:1]
        for number, (graph, seen) in enumerate(ran, 1):  # Several, if a loop changes its shapes.
            suffix = f".{number}" if len(ran) > 1 else ""
            built.append((fused.partition.name + suffix, graph, seen))
    partitions = [
        ProfiledPartition(name, len(graph.ops), _estimate(seen), _total(seen, _EXECUTE))
        for name, graph, seen in built
    ]
    unit = next((e.unit for _, _, seen in built for e in seen if e.type == _NODE), "CYCLES")
    total = sum(_total(seen, _NODE) or 0 for _, _, seen in built) or 1
    backend, shares = provider_of(session).connection.backend, {}
    # The pieces would end up among the model's own graphs.
    leaves_files = provider_of(session).connection.is_recorded or backend.options.dumps_graphs
    estimated = {p.name: p.estimate.cycles for p in partitions if p.estimate}
    with subject.progress("Estimating pieces, to find each node's share"):
        for name, graph, _ in built:
            if (cycles := estimated.get(name)) and graph in kept and not leaves_files:
                seconds = _SEARCH_SECONDS * cycles / sum(estimated.values())
                shares[name] = attribute(backend, kept[graph], cycles, seconds)
    nodes = [
        node for entry in built for node in _by_node(placement, *entry, total, shares.get(entry[0]))
    ]
    emulated = placement.is_emulated

    files = []
    if csv.profiling_file_path:
        events.append_csv(csv.profiling_file_path, (e for _, _, seen in built for e in seen))
        files.append(str(csv.profiling_file_path))
    if path:
        with atomic_write(path) as partial:
            partial.write_text(json.dumps(_chrome_trace(partitions, nodes, emulated)), "utf-8")
        files.append(str(path))
    return Profile(
        subject.name,
        placement.backend,
        placement.soc,
        emulated,
        "cycles" if unit == "CYCLES" else "microseconds",
        tuple(partitions),
        tuple(nodes),
        tuple(files),
        (*_notes(placement, partitions, nodes), *_method(shares.values()), *subject.notes),
    )


def _total(seen: Sequence[Event], *kinds: int) -> int | None:
    values = [event.value for event in seen if event.type in kinds]
    return sum(values) if values else None


def _estimate(seen: Sequence[Event]) -> Estimate | None:
    cycles = _total(seen, events.ESTIMATED_CYCLES)
    if cycles is None:
        return None
    return Estimate(
        cycles,
        _total(seen, _LOWER) or cycles,
        _total(seen, _UPPER) or cycles,
        _total(seen, _TIME),
        _total(seen, *_FILLS) or 0,
        _total(seen, *_SPILLS) or 0,
        _total(seen, events.UNCOSTED_OPS) or 0,
    )


def _by_node(
    placement: Placement,
    partition: str,
    graph: Executable,
    seen: Sequence[Event],
    total: int,
    shares: Attribution | None,
) -> list[ProfiledNode]:
    def key_of(op: OpRecord | None, name: str) -> tuple[str, str]:
        placed = placement.by_label.get(op.origin[0]) if op and op.origin else None
        key = (placed.name, (placed.original or placed.node).op) if placed else (f"({name})", "")
        if op:
            ops[key][op.name] = op.type
        return key

    # A backend may change the characters of a name, but it keeps the number at its end.
    by_number = {op.name.rpartition("#")[2]: op for op in graph.ops}
    times: Counter[tuple[str, str]] = Counter()
    cycles: defaultdict[tuple[str, str], float] = defaultdict(float)
    ops: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for event in seen:
        if event.type == _NODE:
            name = _DECORATION.sub("", event.identifier)
            numbers = re.findall(r"#(\d+)", name)
            times[key_of(by_number.get(numbers[-1]) if numbers else None, name)] += event.value
    for op, share in zip(graph.ops, shares.cycles, strict=True) if shares else ():
        cycles[key_of(op, op.name)] += share
    return [
        ProfiledNode(
            *key,
            partition,
            tuple(ops[key].values()),
            times[key],
            times[key] / total,
            round(cycles[key]) if key in cycles else None,
        )
        for key in {**times, **cycles}
    ]


def _method(shares: Collection[Attribution]) -> Iterator[str]:
    if shares:
        yield (
            "The compiler estimates only whole graphs. Each node's share comes from estimating "
            f"both sides of {count(sum(each.cuts for each in shares), 'cut')}; between two cuts, "
            "ops share by their elements."
        )


def _notes(
    placement: Placement, partitions: Sequence[ProfiledPartition], nodes: Sequence[ProfiledNode]
) -> Iterator[str]:
    if left := sum(placed.partition is None for placed in placement.nodes):
        yield f"The profile leaves out {count(left, 'node')} on the CPU."
    if partitions and not nodes:
        yield "The backend reported no time for single ops."
    if partitions and placement.backend == "htp" and not any(p.estimate for p in partitions):
        names = ", ".join(chip.name for chip in _WITH_ESTIMATES)
        yield f"The compiler makes estimates only when soc_model is one of {names}."


def _chrome_trace(
    partitions: Sequence[ProfiledPartition], nodes: Sequence[ProfiledNode], emulated: bool
) -> dict[str, Any]:
    """The backend gives no start times, so nodes are laid end to end and scaled to their run."""

    def span(name: str, kind: str, start: float, length: float, **args: object) -> dict[str, Any]:
        place = {"ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": length}
        return {"name": name, "cat": kind, **place, "args": args}

    title = f"QNN. {EMULATOR_WARNING}" if emulated else "QNN"
    spans = [{"name": "process_name", "ph": "M", "pid": 1, "tid": 1, "args": {"name": title}}]
    start = 0
    for partition in partitions:
        own = [node for node in nodes if node.partition == partition.name]
        length, work = partition.microseconds or 0, sum(node.time for node in own) or 1
        cycles = partition.estimate.cycles if partition.estimate else None
        spans.append(span(partition.name, "partition", start, length, estimated_cycles=cycles))
        done = 0
        for node in own:
            # Whole microseconds, so that rounding cannot make neighbours overlap.
            begin, end = (length * part // work for part in (done, done + node.time))
            details = {"qnn_ops": node.qnn_ops, "time": node.time}
            spans.append(
                span(node.name, node.op or "backend", start + begin, end - begin, **details)
            )
            done += node.time
        start += length
    return {"traceEvents": spans, "displayTimeUnit": "ms", "otherData": {"emulated": emulated}}
