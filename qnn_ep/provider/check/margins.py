"""How far a run that has passed is from failing, and so how much trust it earns."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.ir.tensor import HALF_MAX
from qnn_ep.provider.check import watches
from qnn_ep.provider.check.survey import limit_of
from qnn_ep.provider.check.trials import Trial, Trials
from qnn_ep.provider.check.trust import Reading, Trust, covers, widened

# Inputs are trusted from a sixteenth to twice the magnitude that was checked, if there is room.
_MOST_DOWN, _MOST_UP = 16.0, 2.0
_LEAST_DOWN, _LEAST_UP = 2.0, 1.25  # With less, ordinary variation would be checked all the time.
_LEAST_NORMAL = 2.0**-14  # Below this, half precision loses digits.
_LEAST_DB = 25.0  # An error that is the same for a weaker signal must leave this much.
_SHARE_OF_SPOT_CHECKS = 0.05  # Of the time that the graph itself takes.
_NEARLY = 0.999  # A tensor that has overflowed reads as its limit, or more.


class Margins:
    """`watched` are the tensors that were found short of room before."""

    def __init__(
        self, trials: Trials, passed: Trial, repair: Repair, watched: Collection[str]
    ) -> None:
        reference = self._reference = trials.reference
        graph, found = reference.graph, reference.survey
        self._sqnr_db = reference.sqnr_db(passed.results)
        self._rooms = trials.rooms(passed.pieces, repair)
        edges = passed.pieces.edges
        rooms = {name: room for name, room in self._rooms.items() if name in edges}
        known = [name for name in watched if rooms.get(name, 0) >= 1]
        self._limits: dict[str, tuple[float, float]] = {}
        for name in (*known, *watches.short_of_room(graph, rooms, known)):
            limit = (limit_of(graph.values[name]) or math.inf) * _NEARLY
            self._limits[name] = -limit, limit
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
        self, trust: Trust, readings: Sequence[Reading], watched: Collection[str], seconds: float
    ) -> Trust:
        """The graph has outputs for the `watched` tensors. Its reference has taken `seconds`."""
        graph = self._reference.graph
        limits = {x: y for x, y in self._limits.items() if x in watched or x not in self.to_watch}
        unseen = [room for name, room in self._rooms.items() if room >= 1 and name not in limits]
        floats = (x for x in self._rooms if limit_of(graph.values[x]) == HALF_MAX)
        small = [m for m in (HALF_MAX / self._rooms[x] for x in floats) if m >= _LEAST_NORMAL]
        # A square halves the room, in powers of two.
        by_error = 10 ** (min(self._sqnr_db - _LEAST_DB, 100) / 20)
        up = min(math.sqrt(min(unseen, default=math.inf)), by_error)
        down = min(2 * math.sqrt(min(small, default=math.inf) / _LEAST_NORMAL), by_error)
        up, down = np.clip([up, down], [_LEAST_UP, _LEAST_DOWN], [_MOST_UP, _MOST_DOWN]).tolist()
        was_spot_check = covers(trust.regions, readings)
        return Trust(
            widened(trust.regions, readings, down, up),
            {name: ends for name, ends in limits.items() if name not in graph.producers},
            {
                readout: ends
                for name, ends in limits.items()
                if name in graph.producers
                for readout in watches.readouts(graph, name)
            },
            trust.runs * 2 if was_spot_check else trust.runs,
            (seconds + self._reference.survey.seconds) / _SHARE_OF_SPOT_CHECKS,
            sum(reading.fingerprint for reading in readings),
        )
