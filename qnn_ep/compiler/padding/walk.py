"""Pads a graph node by node."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from qnn_ep.compiler.padding import rules  # noqa: F401 - importing it registers them.
from qnn_ep.compiler.padding.layouts import Bucket, Scaled
from qnn_ep.compiler.padding.observation import Observation
from qnn_ep.compiler.padding.padder import Padder
from qnn_ep.compiler.padding.padding import Compute, Padding
from qnn_ep.compiler.padding.rules.table import RULES, with_leading
from qnn_ep.compiler.padding.symbols import Symbols
from qnn_ep.compiler.registry import require
from qnn_ep.errors import Unsupported
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.ir.source.kinds import READS_ONLY_SHAPES
from qnn_ep.ir.source.slicing import needed_for

_DOMAINS = ("", "com.microsoft")


class Unpaddable(Unsupported):
    """Padding could leak into `node`."""

    def __init__(self, node: SourceNode, cause: Unsupported) -> None:
        super().__init__(f"{node.op} '{node.label}': {cause}")
        self.node = node


def pad_graph(
    source: SourceGraph,
    host: Collection[str],
    observations: Sequence[Observation],
    symbols: Symbols,
    bucket: Bucket,
) -> tuple[SourceGraph, Padding]:
    """The graph at the bucket's sizes. Raises `Unsupported`."""
    p = Padder(source, host, observations, symbols, bucket)
    for node in source.nodes:
        p.label = node.label
        try:
            _visit(p, node, host)
        except Unsupported as error:
            raise Unpaddable(node, error) from None
    outputs = {name: p.assembled.get(name) or _output(p, name) for name in source.outputs}
    handed_out = tuple(dict.fromkeys(name for _, names in outputs.values() for name in names))
    nodes = needed_for(handed_out, p.nodes)
    require(bool(nodes), "nothing is left for the NPU to compute")
    names = dict.fromkeys(name for node in nodes for name in (*node.reads, *node.outputs) if name)
    feeds = {name: feed for name, feed in p.feeds.items() if name in names}
    values = {name: p.values[name] for name in names}
    graph = replace(
        source, nodes=nodes, values=values, inputs=tuple(feeds), outputs=handed_out, cut_from=None
    )
    shapes, host_graph = p.host_graph.opened(p.host_reads)
    padding = Padding(
        bucket,
        symbols.axes,
        {name: p.layouts(name) for name in source.inputs},
        shapes,
        host_graph,
        list(p.guards.values()),
        feeds,
        {name: v for name, v in values.items() if v.is_constant and name not in source.values},
        {name: compute for name, (compute, _) in outputs.items()},
        p.padded_inputs,
        p.cut_outputs,
    )
    return graph, padding


def _visit(p: Padder, node: SourceNode, host: Collection[str]) -> None:
    made = [name for name in node.outputs if name]
    if node.op in READS_ONLY_SHAPES and not p.is_on_host(node.inputs[0]):
        p.host_graph.add_shape(node, p.layouts(node.inputs[0]))
        return
    p.host_graph.add(node)
    if all(name in host for name in made):
        return
    rule = RULES.get(node.op) if node.domain in _DOMAINS else None
    changing = (
        len(set(sizes)) > 1 for x in (*node.reads, *made) for sizes in p.symbols.histories(x)
    )
    has_buffer = node.op == "GroupQueryAttention"  # Its rule also crops a fixed one.
    is_plain = not (any(changing) or any(map(p.padded_axes, node.reads)) or has_buffer)
    if is_plain and all(p.is_fixed(name) for name in node.reads if name in host):
        rule = None
    (rule or _without_padding)(p, node)
    for name in (name for name in made if name in p.results):
        _confirm(p, name)


def _without_padding(p: Padder, node: SourceNode) -> None:
    """Any operator is right on operands that have none."""
    has_padding = any(map(p.padded_axes, node.reads))
    require(not has_padding, "there is no rule for it on a size that changes")
    require(not node.implicit_inputs, "it has subgraphs")
    outputs = (with_leading(p, name, ()) if name else () for name in node.outputs)
    p.keep(node, p.unpadded(node.inputs), *outputs)


def _confirm(p: Padder, name: str) -> None:
    layouts, seen = p.results[name].layouts, p.symbols.histories(name)
    require(list(map(p.symbols.history_of, layouts)) == seen, "its sizes follow no rule of ours")
    for layout, history in zip(layouts, seen, strict=True):
        p.symbols.learn(history, layout)
        if isinstance(layout, Scaled) and p.bucket.is_padded(layout):  # A window needs its span.
            p.guards["not empty", layout] = lambda run, n=layout: run.size(n) > 0  # type: ignore[misc]


def _output(p: Padder, name: str) -> tuple[Compute, list[str]]:
    if p.is_fed(name):
        return p.reader(name), []
    maker = p.source.producers[name]
    if maker.op == "Identity" and maker.inputs[0] in p.source.inputs:
        return p.reader(maker.inputs[0]), []
    y = p.handed_out(p.results[name])
    p.cut_outputs[name] = y.name, y.layouts
    return lambda run: run.cut(run.results[y.name], y.layouts), [y.name]
