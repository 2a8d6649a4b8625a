"""The compiler's estimates, and the backend's events mapped back to ONNX nodes."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qnn_ep._util import progress
from qnn_ep._util.resources import is_arm64
from qnn_ep._util.text import count
from qnn_ep.backend import profile as events
from qnn_ep.backend.backend import keeping_graphs
from qnn_ep.backend.executable import Executable, OpRecord
from qnn_ep.backend.profile import Event
from qnn_ep.compiler.floor import Floor, cycles_of, floors
from qnn_ep.ir import chips
from qnn_ep.options import Trait
from qnn_ep.tools.diagnose.placement import NodeMap
from qnn_ep.tools.measure.cycles import Attribution, Estimate, attribute, estimate_of, total_of
from qnn_ep.tools.measure.subject import ModelSource, Subject
from qnn_ep.tools.model.files import FilePath, output_file
from qnn_ep.tools.model.inputs import InputSource
from qnn_ep.tools.results import Result, heading, percent, table, table_of_first

EMULATOR_WARNING = "These times are the emulator's, and say nothing about a device."
_NODES_SHOWN, _PARTITIONS_SHOWN = 12, 8
_SEARCH_SECONDS = 30  # For the shares of the estimate, in all partitions.
_EXECUTE, _NODE = 400, 404  # QNN's numbers for events.
# What HTP adds to the name of an op.
_DECORATION = re.compile(r"[: ]OpId_\d+.*$| \((cycles|us)\)$")
_WITH_ESTIMATES = [chip for chip in chips.CHIPS if chip.has_estimates]


@dataclass(frozen=True, slots=True)
class ProfiledPartition:
    name: str
    qnn_ops: int
    estimate: Estimate | None
    microseconds: int | None
    floor_cycles: int | None = None  # What its products and their reading take at least.


@dataclass(frozen=True, slots=True)
class ProfiledNode:
    name: str
    op: str  # Empty for the backend's own work, such as reading the inputs.
    partition: str
    qnn_ops: tuple[str, ...]
    time: int  # In `Profile.unit`.
    share: float
    estimated_cycles: int | None = None  # Its part of the compiler's estimate.
    floor_cycles: int | None = None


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
        title = heading(self.model, self.backend, self.soc)
        yield f"{title}: {count(len(self.partitions), 'partition')}"
        if estimates := {p.name: p.estimate for p in self.partitions if p.estimate}:
            yield ""
            yield "The compiler's estimate, which is not a measurement:"
            yield from _estimate_table(estimates, None if everything else _PARTITIONS_SHOWN)
        limit = None if everything else _NODES_SHOWN
        if costed := [node for node in self.nodes if node.estimated_cycles is not None]:
            yield ""
            yield "Where that estimate goes:"
            cycles = {node: node.estimated_cycles or 0 for node in costed}
            yield from _node_table(cycles, "Of the estimate", limit, with_floor=True)
            floor = sum(partition.floor_cycles or 0 for partition in self.partitions)
            yield f"The floor is {floor:,} cycles: the time to multiply, or to read the weights."
        if self.nodes:
            total = sum(partition.microseconds or 0 for partition in self.partitions)
            yield ""
            caveat = f" {EMULATOR_WARNING}" if self.emulated else ""
            yield f"One run took {total / 1000:,.1f} ms.{caveat}"
            unit = "Emulator ticks" if self.emulated else f"Measured {self.unit}"
            yield from _node_table({node: node.time for node in self.nodes}, unit, limit)
        yield from (f"Note: {note}" for note in self.notes)
        if self.files:
            yield f"Wrote {' and '.join(self.files)}"


def _node_table(
    costs: Mapping[ProfiledNode, int], unit: str, limit: int | None, *, with_floor: bool = False
) -> Iterator[str]:
    total, rows = sum(costs.values()) or 1, []
    for n in sorted(costs, key=lambda node: -costs[node]):
        figures = (
            percent(costs[n] / total),
            f"{costs[n]:,}",
            *[f"{n.floor_cycles or 0:,}"] * with_floor,
        )
        rows.append((*figures, n.op or "-", n.name, _tally(n.qnn_ops)))
    headers = "Share", unit, *["Floor"] * with_floor, "Op", "Node", "QNN ops"
    return table_of_first(headers, rows, 2 + with_floor, limit)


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
    if not is_arm64() and subject.options.without(Trait.NAMES_CHIP) == subject.options:
        changes["soc_model"] = _WITH_ESTIMATES[0].number
    with progress.step(f"Profiling {subject.name}"), keeping_graphs() as kept:
        npu = subject.open(None, **changes)
        npu.infer(subject.feed(npu.session))
    placement = NodeMap(npu.session, subject.graph)
    built = []
    for fused in npu.provider.nodes:
        graphs = filter(None, (variant.executable for variant in fused.variants))
        each = [(graph, events.take_events(graph)) for graph in graphs]
        # Graphs for other shapes took no part in this run.
        ran = [pair for pair in each if total_of(pair[1], _EXECUTE) is not None] or each[:1]
        for number, (graph, seen) in enumerate(ran, 1):  # Several, if a loop changes its shapes.
            suffix = f".{number}" if len(ran) > 1 else ""
            built.append((fused.partition.name + suffix, graph, seen))
    partitions = [
        ProfiledPartition(name, len(graph.ops), estimate_of(seen), total_of(seen, _EXECUTE))
        for name, graph, seen in built
    ]
    unit = next((e.unit for _, _, seen in built for e in seen if e.type == _NODE), "CYCLES")
    total = sum(total_of(seen, _NODE) or 0 for _, _, seen in built) or 1
    backend, shares, least = npu.provider.connection.backend, {}, {}
    # Estimating pieces would put them into the recording, or among the dumped graphs.
    leaves_files = npu.provider.connection.is_recorded or backend.options.dumps_graphs
    estimated = {p.name: p.estimate.cycles for p in partitions if p.estimate}
    with progress.step("Estimating pieces, to find each node's share"):
        for name, graph, _ in built:
            if (cycles := estimated.get(name)) and graph in kept and not leaves_files:
                seconds = _SEARCH_SECONDS * cycles / sum(estimated.values())
                shares[name] = attribute(backend, kept[graph], cycles, seconds)
                least[name] = floors(kept[graph], backend.target.soc)
    partitions = [
        replace(p, floor_cycles=cycles_of(least[p.name])) if p.name in least else p
        for p in partitions
    ]
    nodes = [
        node
        for name, graph, seen in built
        for node in _by_node(
            placement, name, graph, seen, total, shares.get(name), least.get(name, [])
        )
    ]
    emulated = placement.is_emulated

    files = []
    if csv := subject.options.profiling_file_path:
        events.append_csv(csv, (e for _, _, seen in built for e in seen))
        files.append(str(csv))
    if path:
        with output_file(path) as partial:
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


def _by_node(
    placement: NodeMap,
    partition: str,
    graph: Executable,
    seen: Sequence[Event],
    total: int,
    shares: Attribution | None,
    least: Sequence[Floor],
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
    own_floors = defaultdict[tuple[str, str], list[Floor]](list)
    for op, floor in zip(graph.ops, least, strict=False):
        own_floors[key_of(op, op.name)].append(floor)
    return [
        ProfiledNode(
            *key,
            partition,
            tuple(ops[key].values()),
            times[key],
            times[key] / total,
            round(cycles[key]) if key in cycles else None,
            cycles_of(own_floors[key]) if key in cycles else None,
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
    placement: NodeMap, partitions: Sequence[ProfiledPartition], nodes: Sequence[ProfiledNode]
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
