"""The other forms in which nodes are tried when the backend gets them wrong. Each is an option."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Any, NamedTuple

from qnn_ep._util.text import did_you_mean, shortened, some
from qnn_ep.errors import NoSuchNode
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.options import Options

_NODES_SHOWN = 4
_LONGEST_OPTIONS, _SHORTEST_END = 600, 24  # In characters, so that a warning fits on a screen.
_QDQ = ("DequantizeLinear", "QuantizeLinear")


class Remedy(StrEnum):
    """Each value is the option that asks for it. The one that costs least speed comes first."""

    UNOPTIMIZED = "rewrites"
    SCALED = "scaled_nodes"
    BARRIER = "barrier_nodes"
    FLOAT = "float_nodes"
    SEPARATE = "separate_nodes"
    CPU = "cpu_nodes"


_WORDS = {
    Remedy.UNOPTIMIZED: "without optimizations",
    Remedy.SCALED: "at a smaller scale",
    Remedy.BARRIER: "behind fusion barriers",
    Remedy.FLOAT: "in float",
    Remedy.SEPARATE: "in a graph of its own",
    Remedy.CPU: "on the CPU",
}


class Change(NamedTuple):
    remedy: Remedy
    nodes: Sequence[tuple[str, str]]  # The op and the label of each that was at fault.
    entries: Sequence[str]  # What is added to the option.

    @classmethod
    def of(cls, remedy: Remedy, units: Iterable[Sequence[SourceNode]]) -> Change:
        """A unit goes by its nodes other than Q and DQ, as a user would name it."""
        nodes = [n for unit in units for n in [m for m in unit if m.op not in _QDQ] or unit]
        return cls(remedy, [(n.op, n.label) for n in nodes], [as_entry(n.label) for n in nodes])


class Repair(NamedTuple):
    problem: str
    changes: Sequence[Change] = ()
    outcome: str = ""

    @classmethod
    def from_json(cls, record: Sequence[Any]) -> Repair:
        problem, changes, outcome = record
        read = [
            Change(Remedy(r), list(map(tuple, nodes)), entries) for r, nodes, entries in changes
        ]
        return cls(problem, tuple(read), outcome)

    @property
    def options(self) -> dict[str, tuple[str, ...]]:
        """What is added to each option."""
        added: dict[str, tuple[str, ...]] = {}
        for change in self.changes:
            key = change.remedy.value
            added[key] = tuple(dict.fromkeys((*added.get(key, ()), *change.entries)))
        return added

    def applied_to(self, options: Options) -> Options:
        longer: Any = {key: (*getattr(options, key), *new) for key, new in self.options.items()}
        return replace(options, **longer)

    def nodes(self, *remedies: Remedy) -> str:
        """The nodes that got one of the remedies, in words."""
        changes = (change for change in self.changes if change.remedy in remedies)
        names = (f"{op} '{shortened(label)}'" for change in changes for op, label in change.nodes)
        return some(list(dict.fromkeys(names)), _NODES_SHOWN)

    def __str__(self) -> str:
        done = "; ".join(f"{names} {_WORDS[r]}" for r in Remedy if (names := self.nodes(r)))
        options = " and ".join(f"{key}={','.join(added)}" for key, added in self.options.items())
        outcome = f" ({self.outcome})" if self.outcome else ""
        advice = f"To make that permanent, set {options}"
        if len(options) > _LONGEST_OPTIONS:
            advice = "To make that permanent, set the `repair_options` that qnn_ep.state() has"
        return f"{self.problem}. Repaired by running {done}{outcome}. {advice}"

    def with_short_entries(self, graph: SourceGraph) -> Repair:
        """A long name gives way to `*` and its end, where that names no other node of the graph."""
        names = {name for node in graph.nodes for name in (node.label, node.op)}

        def short(entry: str, remedy: Remedy) -> str:
            name, exponent = split_exponent(entry) if remedy is Remedy.SCALED else (entry, "")
            for end in (name[-length:] for length in range(_SHORTEST_END, len(name) - 8, 4)):
                if name in names and sum(other.endswith(end) for other in names) == 1:
                    return f"*{end}{exponent}"
            return entry

        changes = (
            x._replace(entries=[short(y, x.remedy) for y in x.entries]) for x in self.changes
        )
        return self._replace(changes=tuple(changes))


def as_entry(label: str) -> str:
    """A list option splits at commas and strips spaces, so a wildcard stands in for them."""
    return re.sub(r",|^\s|\s$", "*", label)


def split_exponent(entry: str) -> tuple[str, str]:
    """An entry of `scaled_nodes`, as the name and the rest, which starts with a colon."""
    name, colon, exponent = entry.rpartition(":")
    return name, colon + exponent


def scaled_tensors(graph: SourceGraph, entries: Iterable[str]) -> dict[str, int]:
    """The exponents that `scaled_nodes` gives. A later entry overrides an earlier one."""
    pairs = ((named_nodes(graph, [name]), rest) for name, rest in map(split_exponent, entries))
    results = ((y, int(rest[1:])) for nodes, rest in pairs for node in nodes for y in node.outputs)
    types = {name: value.dtype for name, value in graph.values.items()} if entries else {}
    return {y: exponent for y, exponent in results if (t := types.get(y)) and t.kind == "f"}


def named_nodes(graph: SourceGraph, entries: Collection[str]) -> list[SourceNode]:
    """Those whose label or op is among the entries, in which `*` matches any text."""
    exact = set(entries)
    wild = re.compile("|".join(re.escape(n).replace(r"\*", ".*") for n in exact if "*" in n), re.S)
    return [
        node
        for node in (graph.nodes if entries else ())
        if any(name in exact or wild.fullmatch(name) for name in (node.label, node.op))
    ]


def warn_of_unmatched(graphs: Sequence[SourceGraph], options: Options) -> None:
    """An entry that matches nothing is likely a typo, which leaves a known fault in place."""
    for key in (remedy.value for remedy in Remedy if remedy is not Remedy.UNOPTIMIZED):
        if not (entries := getattr(options, key)):
            continue
        names = {name for graph in graphs for n in graph.nodes for name in (n.label, n.op)}
        if key == Remedy.SCALED:
            entries = [split_exponent(entry)[0] for entry in entries]
        for entry in dict.fromkeys(entries):
            if entry not in names and not any(named_nodes(graph, [entry]) for graph in graphs):
                hint = did_you_mean(entry, names)
                if ";" in entry or "," in entry:
                    hint = "; part entries with commas in text, or give each as an item of a list"
                message = f"'{entry}' in {key} matches no node's name or op type{hint}"
                warnings.warn(message, NoSuchNode, stacklevel=2)
