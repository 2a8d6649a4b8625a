"""How far a run that has passed is from failing, and so how much trust it earns."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.ir.tensor import HALF_MAX
from qnn_ep.provider.check import watches
from qnn_ep.provider.check.survey import limit_of
from qnn_ep.provider.check.trials import HARMLESS_DB, Trial, Trials
from qnn_ep.provider.check.trust import Probe, Range, Reading, Trust, covers, widened

# Inputs are trusted from a sixteenth to twice the magnitude that was checked, if there is room.
_MOST_DOWN, _MOST_UP = 16.0, 2.0
_LEAST_SLACK = 1.25  # With less, ordinary variation would be checked all the time.
_ANY_INDEX = 2.0**31
_LEAST_NORMAL = 2.0**-14  # Below this, half precision loses digits.
_LEAST_DB = 25.0  # An error that is the same for a weaker signal must leave this much.
_SHARE_OF_SPOT_CHECKS = 0.05  # Of the time that the graph itself takes.
_RARER = 3  # Each spot check waits this many times as many runs as the last.
_NEARLY = 0.999  # A tensor that has overflowed reads as its limit, or more.


class Margins:
    """`watched` are the tensors that were found short of room before."""

    def __init__(
        self, trials: Trials, passed: Trial, repair: Repair, watched: Collection[str]
    ) -> None:
        reference = self._reference = trials.reference
        graph, found = reference.graph, reference.survey
        self._sqnr_db = reference.sqnr_db(passed.results)
        rooms, edges = trials.rooms(passed.pieces, repair), passed.pieces.edges
        # HTP holds some values beyond half precision. If they matter, they have no room at all.
        beyond = [name for name, room in rooms.items() if room < 1]
        self._is_at_the_edge = bool(beyond) and reference.suffers_from(beyond, HARMLESS_DB)
        kept = (name for name in rooms if rooms[name] >= 1 or self._is_at_the_edge)
        self._rooms = {name: max(rooms[name], 1) for name in kept}
        known = [name for name in watched if name in self._rooms and name in edges]
        visible = {name: room for name, room in self._rooms.items() if name in edges}
        self._limits: dict[str, tuple[float, float]] = {}
        for name in (*known, *watches.short_of_room(graph, visible, known)):
            limit = (limit_of(graph.values[name]) or math.inf) * _NEARLY
            limit = found.largest(name) / _NEARLY if name in beyond else limit
            self._limits[name] = -limit, limit
        # A mask is at the limit on purpose, which only a session can look into.
        self.overflow_limits = {x: y for x, y in self._limits.items() if not reference.is_mask(x)}
        sizes: dict[str, int] = {}
        for origin, data, axis in reference.lookups:
            if origin in edges and (shape := found.shapes.get(data)):
                size = max(shape) if axis is None else shape[axis]
                sizes[origin] = min(size, sizes.get(origin, size))
        # An origin that is out of range now holds more than the indices, and so tells nothing.
        for name, size in sizes.items():
            least, most = found.ranges.get(name, (0, 0))
            if -size <= least <= most < size:
                self._limits[name] = -size, math.nextafter(size, 0)
        self.to_watch = watches.inside(graph, self._limits)

    def added_to(
        self,
        trust: Trust,
        readings: Mapping[Probe, Reading],
        watched: Collection[str],
        seconds: float,
    ) -> Trust:
        """The graph has outputs for the `watched` tensors. Its reference has taken `seconds`."""
        graph = self._reference.graph
        limits = {x: y for x, y in self._limits.items() if x in watched or x not in self.to_watch}
        down, up = self._slack(limits)
        # Any index is as good as another, within its limits. The rows that it picks are probed.
        indices = {each.origin for each in self._reference.lookups}.intersection(limits)
        ranges = [
            Range(x.flags, x.magnitude / _ANY_INDEX, x.magnitude * _ANY_INDEX)
            if probe.name in indices and not probe.rows
            else Range(x.flags, x.magnitude / down, x.magnitude * up)
            for probe, x in readings.items()
        ]
        was_spot_check = covers(trust.regions, [*readings.values()])
        return Trust(
            widened(trust.regions, ranges),
            {name: ends for name, ends in limits.items() if name not in graph.producers},
            {
                readout: ends
                for name, ends in limits.items()
                if name in graph.producers
                for readout in watches.readouts(graph, name)
            },
            trust.runs * _RARER if was_spot_check else trust.runs,
            (seconds + self._reference.survey.seconds) / _SHARE_OF_SPOT_CHECKS,
            sum(reading.fingerprint for reading in readings.values()),
        )

    def _slack(self, watched: Collection[str]) -> tuple[float, float]:
        """How many times smaller and larger the inputs may be. Tensors may go with their square."""
        graph, rooms = self._reference.graph, self._rooms
        above = min((room for name, room in rooms.items() if name not in watched), default=math.inf)
        sizes = (HALF_MAX / rooms[x] for x in rooms if limit_of(graph.values[x]) == HALF_MAX)
        below = min(filter(None, sizes), default=math.inf) / _LEAST_NORMAL
        by_error = 10 ** (min(self._sqnr_db - _LEAST_DB, 100) / 20)
        down = max(min(2 * math.sqrt(below), by_error, _MOST_DOWN), _LEAST_SLACK)
        up = max(min(math.sqrt(above), by_error, _MOST_UP), _LEAST_SLACK)
        return down, 1 if self._is_at_the_edge else up
