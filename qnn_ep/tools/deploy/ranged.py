"""Gives fixed shapes to a model whose sizes change: within ranges, or with its data, up to a bound.

It is padded as a session would pad it to a bucket. Nodes on the CPU pad, mask and cut. A node that
cannot be padded stays at its true size, and the stretches before and after it are padded apart.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import onnx_ir

from qnn_ep.compiler.padding.caches import SCATTERS
from qnn_ep.compiler.padding.host import HOST_NODES, OUT_OF_RANGE, UNMET
from qnn_ep.compiler.padding.layouts import Bucket
from qnn_ep.compiler.padding.observation import host_values, observe
from qnn_ep.compiler.padding.symbols import Symbols
from qnn_ep.compiler.padding.walk import Unpaddable, pad_graph
from qnn_ep.errors import BackendError, InputError, Unsupported
from qnn_ep.ir.source import SourceGraph, Value, array_value
from qnn_ep.ir.source.cpu import ORT_ERRORS, CpuGraph
from qnn_ep.ir.source.kinds import LAYERS, PRODUCTS
from qnn_ep.ir.source.slicing import computed_from
from qnn_ep.provider.run.buckets import require_no_leak
from qnn_ep.tools.deploy.sizes import Sizes
from qnn_ep.tools.deploy.splicing import source_graph, spliced, typed_values
from qnn_ep.tools.deploy.trial_runs import SIZED_BY_DATA, Bound, TrialRuns, trial_runs
from qnn_ep.tools.model.files import EditedModel
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode
from qnn_ep.tools.model.inputs import Feed

MOST_BOUND = 4096  # The model is run at the bound, which every later run takes the time of.
_MISMATCH: tuple[type[Exception], ...] = (*ORT_ERRORS, Unsupported)
_LEAST_OPSET = 9  # That of the host's nodes.


class Ranged(NamedTuple):
    model: EditedModel
    unpadded: dict[str, str]  # The nodes that keep their true sizes, each with the reason.


def ranged(graph: OnnxGraph, sizes: Sizes, sample: Feed, most_found: int | None) -> Ranged:
    """`most_found` bounds the last size that depends on data and has a layer after it."""
    if (opset := graph.model.opset_imports[""]) < _LEAST_OPSET:
        raise InputError(f"ranges and a bound need opset {_LEAST_OPSET}, and the model has {opset}")
    bound = None if most_found is None else _bound(graph, most_found)
    try:
        return _ranged(graph, sizes, sample, bound)
    except BackendError:
        if not bound:
            raise
    # Some nodes cannot be padded from 0 or 1. The file then fails such a run, and says so.
    return _ranged(graph, sizes, sample, bound._replace(least=2))


def _ranged(graph: OnnxGraph, sizes: Sizes, sample: Feed, bound: Bound | None) -> Ranged:
    runs, typed = trial_runs(graph, sizes, sample, bound), typed_values(graph)
    blocked = _never_padded(graph, bound)
    of_weights = graph.static - graph.from_shapes
    nodes = [node for node in graph.nodes if not of_weights.issuperset(node.outputs)]
    pending, parts, removed = _stretches(nodes, blocked), dict[str, SourceGraph](), list[OnnxNode]()
    has_layers = any(node.op in LAYERS for node in nodes)
    limits = ", ".join(
        filter(None, (str(sizes), bound and f"at most {bound.most} from '{bound.node.label}'"))
    )
    while pending:
        stretch = pending.pop(0)
        if has_layers and not any(node.op in LAYERS for node in stretch):
            continue
        try:
            if part := _padded(source_graph(graph, stretch, typed), runs):
                parts[str(len(parts))] = _with_limits_in_errors(part, limits)
                removed += stretch
        except Unpaddable as error:
            culprit = graph.by_label[error.node.name]
            blocked[culprit] = f"it cannot be padded: {error.cause}"
            pending[:0] = _stretches(stretch, [culprit]) if culprit in stretch else []
        except Unsupported as error:
            first = stretch[0].label
            raise BackendError(f"the nodes from '{first}' on cannot be padded: {error}") from None
    if not parts:
        reasons = (f"{node.op} '{node.label}': {why}" for node, why in blocked.items())
        raise BackendError(f"no layer can be padded: {next(reasons, 'no size of theirs changes')}")
    return Ranged(spliced(graph, removed, parts), {x.label: why for x, why in blocked.items()})


def _bound(graph: OnnxGraph, most: int) -> Bound:
    if not 2 < most <= MOST_BOUND:
        raise InputError(f"the bound must be from 3 to {MOST_BOUND}, not {most}")
    for node in reversed(_sized_by_data(graph)):
        if any(each.op in PRODUCTS for each in computed_from(node.outputs, graph.nodes)):
            return Bound(node, most)
    ops = ", ".join(SIZED_BY_DATA)
    raise InputError(f"the bound is of no use: no layer comes after a size from {ops}")


def _sized_by_data(graph: OnnxGraph) -> list[OnnxNode]:
    sizing = (*SIZED_BY_DATA, "Compress", "Unique")
    return [x for x in graph.nodes if x.op in sizing and not graph.static.issuperset(x.outputs)]


def _never_padded(graph: OnnxGraph, bound: Bound | None) -> dict[OnnxNode, str]:
    """No trial run could tell how large a size gets that depends on data."""
    sizing, blocked, open_sizes = _sized_by_data(graph), {}, set[str]()
    bounded = set(computed_from(bound.node.outputs, graph.nodes)) if bound else set()
    for node in graph.nodes:
        bodies = (isinstance(value, onnx_ir.Graph) for value in node.attributes.values())
        if node.is_random or any(bodies):
            blocked[node] = "it is random, or has a subgraph, and so cannot be padded"
        if node in sizing or (node not in bounded and not open_sizes.isdisjoint(node.reads)):
            blocked[node] = "its size depends on data" + "; see --bound" * (not bound)
            is_closed = node.op in SCATTERS and node.reads[0] not in open_sizes
            open_sizes.update(() if is_closed or (bound and node is bound.node) else node.outputs)
    return blocked


def _stretches(nodes: Iterable[OnnxNode], blocked: Collection[OnnxNode]) -> list[list[OnnxNode]]:
    """The other nodes, grouped by how many blocked ones they have to wait for."""
    levels: dict[str, int] = {}
    groups: dict[int, list[OnnxNode]] = {}
    for node in nodes:
        level = max((levels.get(name, 0) for name in node.reads), default=0)
        levels |= dict.fromkeys(node.outputs, level + (node in blocked))
        if node not in blocked:
            groups.setdefault(level, []).append(node)
    return [groups[level] for level in sorted(groups)]


def _padded(source: SourceGraph, runs: TrialRuns) -> SourceGraph | None:
    """None if its sizes do not change."""

    def values(feed: Feed) -> dict[str, Value]:
        arrays = runs.tensors(source.inputs, feed)
        return {**source.values, **{name: array_value(name, x) for name, x in arrays.items()}}

    least, most = values(runs.least), values(runs.most)
    if all(least[name].shape == most[name].shape for name in source.inputs):
        return None
    host = host_values(source, runs.graph.from_shapes.intersection(source.inputs))
    observations = [observe(source, host, values(feed)) for feed in runs.observed]
    symbols = Symbols(source, host, observations)
    ends = (tuple(x[name].tensor.shape[a] for name, a in symbols.axes) for x in (least, most))
    whole = pad_graph(source, host, observations, symbols, Bucket(*ends)).joined(source)
    on_cpu = CpuGraph(whole)
    for sizes, given in ((words, values(feed)) for words, feed in runs.checked.items()):
        try:
            require_no_leak(source, given, on_cpu.run({**whole.values, **given}))
        except _MISMATCH as error:
            why = UNMET if UNMET in str(error) else error
            raise Unsupported(f"at {sizes}, {why}; try narrower ranges") from None
    return whole


def _with_limits_in_errors(part: SourceGraph, limits: str) -> SourceGraph:
    """A failing node's name is all that a stock provider prints."""

    def can_fail(name: str) -> bool:
        return name.startswith(HOST_NODES) and (OUT_OF_RANGE in name or UNMET in name)

    suffix = f"; this file takes {limits}"
    nodes = [replace(x, name=x.name + suffix * can_fail(x.name)) for x in part.nodes]
    return replace(part, nodes=nodes)
