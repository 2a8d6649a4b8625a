"""Pads a graph node by node."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from qnn_ep.compiler.padding import rules  # noqa: F401 - importing it registers them.
from qnn_ep.compiler.padding.caches import SCATTERS, buffers
from qnn_ep.compiler.padding.layouts import Bucket, Scaled, size_at
from qnn_ep.compiler.padding.observation import Observation
from qnn_ep.compiler.padding.padder import Padder
from qnn_ep.compiler.padding.padding import Padding
from qnn_ep.compiler.padding.rules.caches import scatter_on_host
from qnn_ep.compiler.padding.rules.table import RULES, with_leading
from qnn_ep.compiler.padding.symbols import Symbols
from qnn_ep.compiler.registry import require
from qnn_ep.errors import Unsupported
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.ir.source.kinds import READS_ONLY_SHAPES
from qnn_ep.ir.source.slicing import computed_from, needed_for, part_of

_DOMAINS = ("", "com.microsoft")
_LEAST_HOST_OPSET = 9  # Shape arithmetic of an older one means the same in this.


class Unpaddable(Unsupported):
    """Padding could leak into `node`."""

    def __init__(self, node: SourceNode, cause: Unsupported) -> None:
        super().__init__(f"{node.op} '{node.label}': {cause}")
        self.node, self.cause = node, cause


def pad_graph(
    source: SourceGraph,
    of_sizes: Collection[str],
    observations: Sequence[Observation],
    symbols: Symbols,
    bucket: Bucket,
) -> Padding:
    """The graph at the bucket's sizes, with the host's part. Raises `Unsupported`."""
    p = Padder(source, of_sizes, observations, symbols, bucket)
    for node in source.nodes:
        p.label = node.label
        try:
            _visit(p, node, of_sizes)
        except Unsupported as error:
            raise Unpaddable(node, error) from None
    outputs = {name: p.assembled.get(name) or _output(p, name) for name in source.outputs}
    wanted = (*outputs.values(), *p.host.checks)
    read = {*wanted, *(name for node in needed_for(wanted, p.host.nodes) for name in node.reads)}
    results = {name: on_host for name, on_host in p.handed.items() if on_host in read}
    graph = _padded_graph(p, tuple(results))
    for name in graph.inputs:
        for flags in p.feeds[name].requirements:
            p.host.require(flags)
    for flags in (flags for name in source.inputs for flags in p.has_shape(name, p.layouts(name))):
        p.host.require(flags)
    p.host.close_requirements()
    feeds = {name: p.feeds[name].value for name in graph.inputs}
    checks = tuple(dict.fromkeys(p.host.checks))
    before, after = _host_graphs(p, (*feeds.values(), *outputs.values(), *checks), results.values())
    shapes = {
        name: (tuple(size_at(n, bucket.least) for n in layouts), bucket.shape(layouts))
        for name, layouts in zip(source.inputs, map(p.layouts, source.inputs), strict=True)
    }
    return Padding(shapes, before, graph, after, feeds | results, outputs, checks)


def _padded_graph(p: Padder, outputs: tuple[str, ...]) -> SourceGraph:
    nodes = needed_for(outputs, p.nodes)
    require(bool(nodes), "nothing is left for the NPU to compute")
    names = dict.fromkeys(name for node in nodes for name in (*node.reads, *node.outputs) if name)
    inputs = tuple(name for name in p.feeds if name in names)
    values = {name: p.values[name] for name in names}
    return replace(
        p.source, nodes=nodes, values=values, inputs=inputs, outputs=outputs, cut_from=None
    )


def _host_graphs(
    p: Padder, wanted: Sequence[str], results: Iterable[str]
) -> tuple[SourceGraph, SourceGraph]:
    """The nodes that can run before the padded graph, and those that need its `results`."""
    nodes = needed_for(wanted, p.host.nodes)
    late = computed_from(results, nodes)
    opsets = {**p.source.opsets, "": max(p.source.opsets.get("", 0), _LEAST_HOST_OPSET)}
    whole = replace(
        p.source,
        nodes=nodes,
        values=p.host.values,
        outputs=(*wanted,),
        opsets=opsets,
        cut_from=None,
    )
    return part_of(whole, set(nodes).difference(late)), part_of(whole, late)


def _visit(p: Padder, node: SourceNode, of_sizes: Collection[str]) -> None:
    made = [name for name in node.outputs if name]
    if node.op in READS_ONLY_SHAPES and not p.is_on_host(node.inputs[0]):
        p.host.adopt_shape(node, p.layouts(node.inputs[0]))
        return
    p.host.adopt(node)
    if all(name in of_sizes for name in made):
        return
    rule = RULES.get(node.op) if node.domain in _DOMAINS else None
    changing = (
        len(set(sizes)) > 1 for x in (*node.reads, *made) for sizes in p.symbols.histories(x)
    )
    has_buffer = node.op == "GroupQueryAttention"  # Its rule also crops a fixed one.
    is_plain = not (any(changing) or any(map(p.padded_axes, node.reads)) or has_buffer)
    if is_plain and all(p.is_fixed(name) for name in node.reads if name in of_sizes):
        rule = None
    (rule or _without_padding)(p, node)
    if not rule and node.op in SCATTERS and buffers(p.source, [node]):
        scatter_on_host(p, node)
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
            p.host.require(p.host.Greater(p.host.size(layout), 0))


def _output(p: Padder, name: str) -> str:
    maker = p.source.producers.get(name)
    is_input = maker and maker.op == "Identity" and maker.inputs[0] in p.source.inputs
    return p.on_host(maker.inputs[0] if maker and is_input else name)
