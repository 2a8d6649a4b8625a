"""The nodes that the options leave to the CPU provider."""

from __future__ import annotations

import re

from qnn_ep.compiler.partition.plan import OFFLOADED
from qnn_ep.compiler.quantize.group_qdq import DEQUANTIZE, QUANTIZE
from qnn_ep.ir.source import SourceGraph, SourceNode
from qnn_ep.options import Options


def kept_on_cpu(graph: SourceGraph, options: Options) -> dict[SourceNode, str]:
    """Each with the reason."""
    kept = {}
    if options.offload_graph_io_quantization and not graph.is_subgraph:
        edges = [n for name in graph.inputs for n in graph.readers[name] if n.op == QUANTIZE]
        edges += [n for y in graph.outputs if (n := graph.producers.get(y)) and n.op == DEQUANTIZE]
        kept = dict.fromkeys(edges, OFFLOADED)
    if options.cpu_nodes:
        exact = set(options.cpu_nodes)
        wild = re.compile("|".join(re.escape(n).replace(r"\*", ".*") for n in exact if "*" in n))
        for node in graph.nodes:
            if any(name in exact or wild.fullmatch(name) for name in (node.label, node.op)):
                kept[node] = "cpu_nodes keeps it on the CPU"
    return kept
