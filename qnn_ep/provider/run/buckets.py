"""Decides when a dynamic partition gets a padded graph, and makes sure that none leaks."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from qnn_ep.compiler.padding.caches import cache_inputs
from qnn_ep.compiler.padding.observation import Observation, host_values, observe
from qnn_ep.compiler.padding.symbols import Symbols
from qnn_ep.compiler.partition.plan import Partition
from qnn_ep.errors import Unsupported
from qnn_ep.ir.source import SourceGraph, SourceNode, Value, array_value
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.ir.tensor import Array

if TYPE_CHECKING:
    from qnn_ep.compiler.padding.padding import Padding

# Two shapes may be all that there will be. A third says that they keep changing.
_EXACT_SHAPES = 2
# Of the runs that sizes are explained from, the first and the latest are kept.
_FIRST_KEPT, _LATEST_KEPT = 2, 4
# With few runs, unrelated sizes can look alike. So many refusals in a row are no accident.
_MOST_REFUSALS = 4
_SHORT_FLOATS = 1024
_LEAST_DB = 50  # Both graphs run on the CPU, so in float only the order of sums differs.
LEAK = "the padded graph differs"  # How a refusal starts if a rule is at fault.


@dataclass(eq=False)
class Bucketing:
    """`buckets` is the option `shape_buckets`."""

    model: SourceGraph
    partition: Partition
    buckets: Mapping[str, tuple[int, ...]]
    refusal: str = ""  # Why the latest shape got no padded graph.
    _refusals: int = 0
    _runs: list[Observation | Mapping[str, Value]] = field(default_factory=list)

    def padded(self, values: Mapping[str, Value]) -> Padding | None:
        """For inputs that no graph takes yet. None if they are to get one of their own."""
        graph = self.partition.subgraph(self.model, values, bake=False)
        if not self._runs and any(_buffer_rows(graph, node) for node in _grouped_attention(graph)):
            return self.attempt(values)  # It may have a buffer to crop.
        is_expected = self.buckets or cache_inputs(graph)
        if len(self._runs) < (1 if is_expected else _EXACT_SHAPES):
            self.note(values)
            return None
        if self._refusals >= _MOST_REFUSALS:
            return None
        return self.attempt(values)

    def note(self, values: Mapping[str, Value]) -> None:
        """Keep what it takes to observe this run later, should that be needed."""
        inputs = {name: values[name].tensor for name in self.partition.inputs}
        self._runs.append({name: _stand_in(name, array) for name, array in inputs.items()})

    def refuse(self, reason: str) -> None:
        self.refusal, self._refusals = reason, self._refusals + 1

    def accept(self) -> None:
        self.refusal, self._refusals = "", 0

    def attempt(
        self, values: Mapping[str, Value], *, even_if_needless: bool = False
    ) -> Padding | None:
        """None if it is refused, if the model fails on these, or if the caller pads already."""
        from qnn_ep.compiler.padding.walk import pad_graph

        graph = self.partition.subgraph(self.model, values, bake=False)
        for node in (node for node in graph.nodes if node.attributes.get("training_mode")):
            # Observing it would change its inputs, which the CPU provider updates in place.
            self.refuse(f"{node.op} '{node.label}': it takes statistics of the batch")
            return None
        host = host_values(graph, self.partition.keyed)
        earlier = (
            run if isinstance(run, Observation) else _observed(graph, host, {**values, **run})
            for run in self._runs
        )
        runs, now = list(filter(None, earlier)), _observed(graph, host, values)
        if now:
            runs = [*runs[:_FIRST_KEPT], *[*runs[_FIRST_KEPT:], now][-_LATEST_KEPT:]]
        self._runs = [*runs]
        if not now:
            return None
        symbols = Symbols(graph, host, runs)
        buckets = [symbols.bucket(self.buckets, point) for point in symbols.points]
        is_needless = [bucket.most for bucket in buckets] == symbols.points
        if is_needless and not (even_if_needless or _has_idle_rows(graph, now)):
            return None
        try:
            padding = pad_graph(graph, host, runs, symbols, buckets[-1])
            _check_for_leaks(graph, padding, values)
        except Unsupported as error:
            self.refuse(str(error))
            return None
        except Exception as error:  # A rule is at fault. The model still runs, shape by shape.
            logging.getLogger("qnn_ep").debug("padding failed", exc_info=True)
            self.refuse(f"{LEAK}, or is not valid: {' '.join(repr(error).split())}")
            return None
        return padding


def _grouped_attention(graph: SourceGraph) -> list[SourceNode]:
    return [node for node in graph.nodes if node.op == "GroupQueryAttention" and node.inputs[3]]


def _buffer_rows(graph: SourceGraph, attention: SourceNode) -> int:
    shape = graph.values[attention.inputs[3]].static_shape
    return shape[2] if shape else 0


def _has_idle_rows(graph: SourceGraph, run: Observation) -> bool:
    """Whether a cache is a buffer that is longer than its content. A padded graph crops it."""
    return any(
        node.inputs[6] in run.arrays
        and run.arrays[node.inputs[6]].item() < _buffer_rows(graph, node)
        for node in _grouped_attention(graph)
    )


def _stand_in(name: str, array: Array) -> Value:
    """A large float tensor holds no sizes, so zeros, which take no memory, can stand in for it."""
    value = array_value(name, array)
    if array.dtype.kind != "f" or array.size <= _SHORT_FLOATS:
        return replace(value, data=array.copy())
    shape, dtype = array.shape, array.dtype
    return replace(value, data=lambda: np.zeros(shape, dtype))


def _observed(
    graph: SourceGraph, host: set[str], values: Mapping[str, Value]
) -> Observation | None:
    try:
        return observe(graph, host, values)
    except ORT_ERRORS:
        return None


def _check_for_leaks(graph: SourceGraph, padding: Padding, values: Mapping[str, Value]) -> None:
    """The CPU provider runs both graphs. The self-check then holds the NPU to the padded one."""
    from qnn_ep.compiler.padding.host import UNMET
    from qnn_ep.provider.check.reference import Reference

    try:
        host, given = padding.start(values)
    except ORT_ERRORS as error:
        if UNMET not in str(error):
            raise
        raise Unsupported(
            "a value that follows from the shapes is out of the NPU's range"
        ) from None
    results = Reference(padding.graph, given).expected
    require_no_leak(graph, values, padding.finish(host, results))


def require_no_leak(
    graph: SourceGraph, values: Mapping[str, Value], results: Mapping[str, Array]
) -> None:
    """`results` are what the CPU provider makes of a padded form of the graph."""
    from qnn_ep.compiler.quantize.group_qdq import is_about_quantization
    from qnn_ep.provider.check.reference import Reference

    reference = Reference(graph, values, graph.producers.keys())
    if problem := reference.problem(results):
        raise Unsupported(f"{LEAK}: {problem}")
    is_float = not any(map(is_about_quantization, graph.nodes))
    if is_float and (sqnr_db := reference.sqnr_db(results)) < _LEAST_DB:
        raise Unsupported(f"{LEAK}: it has {sqnr_db:.1f} dB against the original")
