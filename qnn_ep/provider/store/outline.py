"""A model file's outline, with which a warm start never reads the file itself.

It is a small ONNX model with the same inputs, outputs and metadata, in which each partition is one
node; and the graph that was planned, without its weights, for the names in messages and `state`.
"""

from __future__ import annotations

import base64
import json
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnxruntime as ort

from qnn_ep._util.files import atomic_write
from qnn_ep.backend.discovery import find_backend
from qnn_ep.compiler.partition.plan import Partition, Plan
from qnn_ep.compiler.registry import user_builders
from qnn_ep.errors import Error, InputError
from qnn_ep.ir.source import SourceGraph, SourceNode, Value, messages
from qnn_ep.ir.source.reading import read_value
from qnn_ep.options import Options, parse_options
from qnn_ep.provider.check.findings import runs_without_weights
from qnn_ep.provider.store import cache
from qnn_ep.provider.store.cache_limit import mark_used
from qnn_ep.provider.store.fingerprint import builder_versions, digest, package_state
from qnn_ep.provider.store.model_files import external_data
from qnn_ep.provider.store.weights import needs_weights_later, spilled_constants
from qnn_ep.saver import recording

_LOCATING_OPTIONS = ("cache_dir", "backend_path", "backend_type")


@dataclass(frozen=True)
class Outline:
    model: bytes
    graph: SourceGraph
    entry: Path  # In the cache. It has the plan of `graph`.
    files: Mapping[str, list[int]]  # The model's, each with the state that it had.

    # Has ONNX Runtime read the model itself, and calls the function with its graph.
    read_model: Callable[[Callable[[SourceGraph], None]], None] | None = None

    def completed(
        self, partitions: Sequence[Partition]
    ) -> dict[str, tuple[SourceGraph, Partition, Mapping[str, Value]]]:
        """Each partition in the model itself, with its constants. Raises InputError."""
        found = {}

        def take(graph: SourceGraph) -> None:
            real, model = (
                dict(zip(self.graph.nodes, graph.nodes, strict=True)),
                graph.without_data(),
            )
            for each in partitions:
                whole = replace(
                    each, units=tuple(tuple(map(real.__getitem__, x)) for x in each.units)
                )
                found[each.name] = model, whole, spilled_constants(graph, whole)

        if self.read_model and self._is_current:
            self.read_model(take)
        if not found or not self._is_current:
            raise InputError(f"'{self.graph.model_path}' has changed since the session was opened")
        return found

    @property
    def _is_current(self) -> bool:
        return all(_state(Path(file)) == state for file, state in self.files.items())


class OutlineFile:
    """Where the outline of a model is kept, for one set of options."""

    def __init__(self, model: Path, path: Path) -> None:
        self._model, self._path, self._since = model, path, time.time_ns()

    @classmethod
    def find(cls, model: Path, given: Mapping[str, str]) -> OutlineFile | None:
        """None if the session has no use for the cache."""
        locating = {k: v for k, v in given.items() if k.strip().lower() in _LOCATING_OPTIONS}
        options = parse_options(locating)
        if not options.cache_dir or recording.is_on():
            return None
        backend = find_backend(options.backend_path or options.backend_type or "htp")
        key = digest(
            [(path.absolute(), _state(path)) for path in (model, backend)],
            sorted(given.items()),
            builder_versions(user_builders()),
            package_state(),
            ort.__version__,
        )
        return cls(model, options.cache_dir.absolute() / f"{key}.outline")

    def read(self) -> Outline | None:
        """None if there is none, if a file has changed, or if a check needs the weights."""
        with suppress(OSError, ValueError, LookupError, zlib.error):
            record = json.loads(zlib.decompress(self._path.read_bytes()))
            entry = self._path.with_name(record["entry"])
            is_current = all(_state(Path(file)) == state for file, state in record["files"].items())
            notes, mode = cache.notes_in(entry), record["verify"]
            if is_current and all(
                runs_without_weights(notes[x], mode) for x in record["partitions"]
            ):
                mark_used(self._path)
                graph = _read_graph(record["graph"], self._model.absolute())
                files = record["files"] | {str(graph.model_path): _state(self._model)}
                return Outline(base64.b64decode(record["model"]), graph, entry, files)
        return None

    def write(self, plan: Plan, options: Options, opened: ort.InferenceSession) -> None:
        """If `plan`, the only one of the session `opened`, can do without the model's weights."""
        if not plan.entry or options.verify_mode == "always" or not _stands_alone(plan):
            return
        if opened.get_overridable_initializers():
            return
        # Such as a full disk, or a name that is not UTF-8. The next session is then only slower.
        with suppress(Error, OSError, ValueError, LookupError):
            files = [*external_data(self._model), *(Path(p.path) for p in options.op_packages)]
            states = {str(file.absolute()): _state(file) for file in files}
            if any(max(state[-2:]) >= self._since for state in states.values() if state):
                return  # It may have changed since ONNX Runtime read it.
            record = {
                "entry": plan.entry.name,
                "files": states,
                "partitions": [partition.name for partition in plan.partitions],
                "verify": options.verify_mode,
                "graph": _graph_record(plan.graph),
                "model": base64.b64encode(_small_model(plan, opened.get_modelmeta())).decode(),
            }
            with atomic_write(self._path, [plan.entry, self._model]) as partial:
                partial.write_bytes(zlib.compress(json.dumps(record).encode()))


def _state(path: Path) -> list[int]:
    """A copy can keep the time of modification, but not that of the change or the inode."""
    try:
        status = path.stat()
    except OSError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _stands_alone(plan: Plan) -> bool:
    """Whether only a check needs large constants, and the outline can declare all its values."""
    graph = plan.graph
    if any(p.is_dynamic or needs_weights_later(graph, p) for p in plan.partitions):
        return False
    if not plan.partitions or any(node.provider for node in graph.nodes):
        return False
    nodes = _small_nodes(plan)
    names = (*graph.inputs, *graph.outputs, *(x for n in nodes for x in (*n.reads, *n.outputs)))
    values = [graph.values[name] for name in names if name]
    return all(v.dtype is not None and (v.data is not None or not v.is_constant) for v in values)


def _small_nodes(plan: Plan) -> list[SourceNode]:
    """The outline's nodes, in any order, since ONNX Runtime sorts them."""
    on_npu = {node for partition in plan.partitions for node in partition.nodes}
    return [*(n for n in plan.graph.nodes if n not in on_npu), *map(_stand_in, plan.partitions)]


def _stand_in(partition: Partition) -> SourceNode:
    edges = partition.inputs, partition.outputs
    return SourceNode("EPContext", *edges, {"source": "qnn_ep outline"}, "com.microsoft")


def _small_model(plan: Plan, meta: ort.ModelMetadata) -> bytes:
    graph, nodes = plan.graph, _small_nodes(plan)
    used = dict.fromkeys((*graph.outputs, *(name for node in nodes for name in node.reads)))
    constants = [graph.values[name] for name in used if graph.values[name].is_constant]
    inner = [y for p in plan.partitions for y in p.outputs if y not in graph.output_names]
    inputs, outputs, value_info = (
        [messages.declared_with_shape(graph.values[name]) for name in names]
        for names in (graph.inputs, graph.outputs, inner)
    )
    opsets = {"com.microsoft": 1, **graph.opsets}
    model = messages.model_class()(
        ir_version=10,
        opset_import=[{"domain": domain, "version": version} for domain, version in opsets.items()],
        producer_name=meta.producer_name,
        domain=meta.domain,
        doc_string=meta.description,
        model_version=meta.version,
        metadata_props=[{"key": k, "value": v} for k, v in meta.custom_metadata_map.items()],
        graph={
            "name": meta.graph_name,
            "doc_string": meta.graph_description,
            "node": [{"name": node.name, **messages.node_message(node)} for node in nodes],
            "input": inputs,
            "output": outputs,
            "value_info": value_info,
            "initializer": list(map(messages.initializer, constants)),
        },
    )
    return bytes(model.SerializeToString())


def _graph_record(graph: SourceGraph) -> dict[str, Any]:
    return {
        "name": graph.name,
        "edges": (graph.inputs, graph.outputs),
        "nodes": [(n.op, n.domain, n.name, n.inputs, n.outputs) for n in graph.nodes],
        "values": [(value.name, value.element_type) for value in graph.values.values()],
    }


def _read_graph(record: Mapping[str, Any], model: Path) -> SourceGraph:
    nodes = [
        SourceNode(op, tuple(inputs), tuple(outputs), domain=domain, name=name)
        for op, domain, name, inputs, outputs in record["nodes"]
    ]
    values = {name: read_value(name, kind, None, None) for name, kind in record["values"]}
    inputs, outputs = map(tuple, record["edges"])
    return SourceGraph(nodes, values, inputs, outputs, {}, record["name"], model_path=model)
