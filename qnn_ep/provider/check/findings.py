"""What the checks of one partition have found, at any shapes and in earlier sessions."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from qnn_ep.compiler.partition.plan import Partition
from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.errors import QnnWarning
from qnn_ep.ir.source import SourceGraph, Value
from qnn_ep.provider.check.trust import Probe, probes_for


class Findings:
    """Each finding is also a note in the partition's entry of the cache. A later note wins."""

    def __init__(self, model: SourceGraph, partition: Partition) -> None:
        self.model, self.partition = model, partition.without_variants()
        self.checks = 0
        # For a file that is being compiled: the least and the most of the tensors to watch.
        self.limits: dict[str, tuple[float, float]] = {}
        self.repairs: list[Repair] = []  # Those that this session has warned of.
        self._lock, self._has_warned_unchecked = threading.Lock(), False
        self._is_provisional = False
        notes = {key: value for note in partition.notes for key, value in note.items()}
        self._notes = notes
        # It holds for every shape, and includes all earlier ones.
        self.repair = Repair.from_json(notes["repair"]) if "repair" in notes else None
        self.watched = frozenset[str](notes.get("watched", ()))
        self.probes = [Probe(*each) for each in notes["probes"]] if "probes" in notes else None

    def probes_in(self, values: Mapping[str, Value]) -> Sequence[Probe]:
        if self.probes is None:
            self.probes = probes_for(self.model, self.partition, values)
            self._note({"probes": self.probes})
        return self.probes

    def add_repair(self, repair: Repair, *, is_provisional: bool) -> None:
        """It is joined with what another thread may have found meanwhile."""
        with self._lock:
            earlier = self.repair.changes if self.repair else ()
            if missing := [change for change in earlier if change not in repair.changes]:
                repair = repair._replace(changes=(*missing, *repair.changes))
            self.repair, self.watched = repair, frozenset()  # Some may be on the CPU now.
            self._is_provisional |= is_provisional
            if not self._is_provisional:
                self._note({"repair": repair, "watched": []})

    def announce(self, repair: Repair) -> None:
        with self._lock:
            is_news = all(repair.options != earlier.options for earlier in self.repairs)
            self.repairs += [repair] * is_news
        if is_news:
            warnings.warn(str(repair), QnnWarning, stacklevel=2)

    def watch(self, names: Collection[str]) -> None:
        if not self.watched.issuperset(names):
            self.watched |= {*names}
            self._note({"watched": sorted(self.watched)})

    def trust_in(self, form: str) -> Any:
        """What `note_trust` has been told of a compiled form of the partition, or None."""
        return self._notes.get(f"trust {form}") if form else None

    def note_trust(self, form: str, trust: object) -> None:
        if form:
            self._note({f"trust {form}": trust})

    def cannot_check(self, why: object) -> None:
        if not self._has_warned_unchecked:
            self._has_warned_unchecked = True
            warnings.warn(f"{self.partition.label} is not checked: {why}", QnnWarning, stacklevel=2)

    def _note(self, note: Mapping[str, object]) -> None:
        self._notes |= note
        self.partition.add_note(note)


def runs_without_weights(notes: Sequence[Mapping[str, Any]], mode: str) -> bool:
    """Whether a static partition with these notes can start to run as it was compiled."""
    known = {key: value for note in notes for key, value in note.items()}
    if "repair" in known or mode == "always":
        return False
    if mode == "auto":
        return not known.get("watched") and bool(known.get("trust 0", {}).get("regions"))
    return mode == "off" or "trust 0" in known
