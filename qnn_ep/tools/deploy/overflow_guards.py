"""Keeps the guard's watches in a compiled file, so that an overflow fails the run and is named."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from qnn_ep.compiler.padding.host import FLOAT64, HostGraph, after_checks
from qnn_ep.compiler.padding.layouts import Bucket
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.provider.check import watches
from qnn_ep.tools.deploy.splicing import spliced, typed_values
from qnn_ep.tools.model.editing import OURS
from qnn_ep.tools.model.files import EditedModel
from qnn_ep.tools.model.graph import OnnxGraph


def with_guards(graph: OnnxGraph, limits: Mapping[str, Sequence[float]]) -> EditedModel:
    """`limits` has the least and the most that some tensors may hold."""
    # One output waits for the checks. Its maker hands over a value of another name.
    output = next(name for name in graph.outputs if name in graph.producers)
    unchecked, labels = f"{OURS}unchecked", {x: graph.producers[x].label for x in limits}
    renamed = {unchecked if name == output else name: name for name in limits}
    typed = typed_values(graph)
    typed[unchecked] = replace(typed[output], name=unchecked)

    inputs = tuple(dict.fromkeys([unchecked, *renamed]))
    makers = [SourceNode("", (), (name,)) for name in renamed]
    outline = SourceGraph(makers, typed, inputs, (), dict(graph.model.opset_imports))
    watched = watches.with_watches(outline, renamed)
    host = HostGraph(watched, Bucket((), ()), ())
    for name, original in renamed.items():
        least, most = (np.array(end, FLOAT64) for end in limits[original])
        for readout in watches.readouts(outline, name):
            x = host.cast(readout, FLOAT64)
            is_outside = host.Or(host.Less(x, least), host.Greater(x, most))
            message = f"the result of node '{labels[original]}' has left the NPU's range"
            host.check(host.Not(is_outside), message)
    result = after_checks(host, unchecked, host.checks)
    last = SourceNode("Identity", (result,), (output,), name=host.new_name())
    nodes = [*watched.nodes[len(makers) :], *host.nodes, last]
    part = replace(outline, nodes=nodes, values=host.values, outputs=(output,))
    return spliced(graph, (), {"guard": part}, [(output, unchecked)])
