"""Loads the EPContext nodes of a compiled model, ours or Qualcomm's."""

from __future__ import annotations

import json
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path, PureWindowsPath

from qnn_ep import _native
from qnn_ep.backend import binary
from qnn_ep.backend.backend import Backend
from qnn_ep.backend.executable import Binary, Executable
from qnn_ep.backend.program import Port, Variant
from qnn_ep.compiler.partition.plan import Partition
from qnn_ep.errors import InputError
from qnn_ep.ir import chips
from qnn_ep.ir.source import SourceGraph, SourceNode, Value
from qnn_ep.provider.context.compatibility import Rating, rate_chip

SOURCE = "QNNExecutionProvider"
NOTES_KEY = "qnn_ep"
_SOURCES = (SOURCE.lower(), "qnn", _native.PROVIDER_NAME.lower())
_MAX_TEXT_BYTES = 4096  # For a path, or for the notes.


class _Graphs(dict[str, Executable]):
    """A dict that can be referred to weakly."""


# The binaries that sessions with `ep.share_ep_contexts` have loaded.
_shared: weakref.WeakValueDictionary[tuple[Path, int], _Graphs] = weakref.WeakValueDictionary()


def context_nodes(graph: SourceGraph) -> list[SourceNode]:
    return [
        node
        for node in graph.nodes
        if (node.op, node.domain, node.provider) == ("EPContext", "com.microsoft", "")
        and str(node.attributes.get("source")).lower() in _SOURCES
    ]


class ContextReader:
    """`stand_in_path` says where the binaries are, for a model that is a copy or bytes."""

    def __init__(self, backend: Backend, stand_in_path: Path | None, *, shares: bool) -> None:
        self._backend, self._stand_in_path, self._shares = backend, stand_in_path, shares
        self._loaded: list[_Graphs] = []
        self._spill_fill_bytes = 0

    def partitions(self, graph: SourceGraph, nodes: Sequence[SourceNode]) -> list[Partition]:
        self._spill_fill_bytes = max(int(node.attributes.get("max_size", 0)) for node in nodes)
        own = {n: self._load(graph, n) for n in nodes if n.attributes.get("main_context", 1)}
        self._loaded += own.values()
        partitions = []
        for node in nodes:
            executable = self._find(node, own.get(node, {}))
            inputs = _match(node, graph, node.reads, executable.inputs, "input")
            outputs = _match(node, graph, node.outputs, executable.outputs, "output")
            variant = Variant(
                replace(executable, inputs=inputs, outputs=outputs),
                {name: _port(node, graph.values[name], tensor) for name, tensor in inputs.items()},
                {name: _port(node, graph.values[name], tensor) for name, tensor in outputs.items()},
            )
            edge = tuple(node.reads), node.outputs
            partitions.append(Partition(executable.name, ((node,),), *edge, (variant,)))
        return partitions

    def _find(self, node: SourceNode, own: Mapping[str, Executable]) -> Executable:
        if len(own) == 1:
            return next(iter(own.values()))
        for graphs in (own, *self._loaded):
            for name in (node.attributes.get("partition_name", ""), node.name):
                if name in graphs:
                    return graphs[name]
        raise InputError(f"no context binary of the model has a graph for node '{node.label}'")

    def _load(self, graph: SourceGraph, node: SourceNode) -> _Graphs:
        content = node.attributes.get("ep_cache_context")
        if not content or not isinstance(content, bytes):
            raise InputError(f"node '{node.label}' has no ep_cache_context")
        if node.attributes.get("embed_mode", 1):
            what = f"the context binary in node '{node.label}'"
            return self._open(node, content, _embedded_reader(graph, node, content), what)
        path = _binary_path(
            _file_of(graph) or self._stand_in_path or graph.model_path, content, node
        )
        if self._stand_in_path and not path.exists():  # The model is a copy of that one.
            path = _binary_path(self._stand_in_path, content, node)
        read = binary.file_reader(path, "context binary")
        key = path.resolve(), path.stat().st_mtime_ns
        graphs = _shared.get(key) if self._shares else None
        graphs = graphs or self._open(node, read(), read, f"the context binary '{path}'")
        if self._shares:
            _shared[key] = graphs
        return graphs

    def _open(
        self, node: SourceNode, data: Binary, read: Callable[[], Binary], what: str
    ) -> _Graphs:
        notes = _notes(node)
        if len(data) != notes.get("size", len(data)):
            cause = f"it has {len(data)} bytes, and the model expects {notes['size']}"
            raise InputError(f"{what} is truncated, or belongs to another model: {cause}")
        if "crc32" in notes and zlib.crc32(data) != notes["crc32"]:
            raise InputError(f"{what} is damaged, or belongs to another model: wrong checksum")
        if isinstance(soc := notes.get("soc_model"), int):
            vtcm_mb = size if isinstance(size := notes.get("vtcm_mb"), int) else 0
            library, wanted = self._backend.library, chips.chip(soc)
            rating = rate_chip(library, soc, vtcm_mb=vtcm_mb)
            if library.chip and rating is Rating.UNSUPPORTED:
                raise InputError(
                    f"{what} was compiled for {wanted.name} (HTP v{wanted.architecture}), and this "
                    f"device is {library.chip.name} (v{library.chip.architecture}); compile again"
                )
            self._backend.adopt_chip(soc, vtcm_mb)
        sdk = str(node.attributes.get("ep_sdk_version", ""))[:64]
        return _Graphs(binary.load(self._backend, data, read, what, sdk, self._spill_fill_bytes))


def _file_of(graph: SourceGraph) -> Path | None:
    """ONNX Runtime makes up a path when it is told of a folder for external weights."""
    return graph.model_path if graph.model_path and graph.model_path.is_file() else None


def _notes(node: SourceNode) -> Mapping[str, object]:
    """What we wrote about the binary. The attribute is free text, and others may use it."""
    text = str(node.attributes.get("notes", ""))
    try:
        notes = json.loads(text)[NOTES_KEY] if len(text) <= _MAX_TEXT_BYTES else {}
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}
    return notes if isinstance(notes, dict) else {}


def _binary_path(model: Path | None, content: bytes, node: SourceNode) -> Path:
    if len(content) > _MAX_TEXT_BYTES or b"\0" in content:
        raise InputError(
            f"node '{node.label}' is not embedded, yet its ep_cache_context is no path"
        )
    name = content.decode(errors="surrogateescape")
    if model is None:
        raise InputError(
            f"the model was given as bytes, so '{name}' cannot be found; "
            "set the session key ep.context_file_path to the model's path"
        )
    relative = PureWindowsPath(name)  # Takes both kinds of slash.
    path = model.absolute().parent.joinpath(*relative.parts)
    # A download cache links the model and its binary alike into one other folder.
    homes = model.absolute().parent.resolve(), model.resolve().parent
    leads_out = relative.anchor or ".." in relative.parts
    if leads_out or not any(map(path.resolve().is_relative_to, homes)):
        raise InputError(
            f"the context binary '{name}' of node '{node.label}' is outside the model's folder"
        )
    return path


def _embedded_reader(graph: SourceGraph, node: SourceNode, content: bytes) -> Callable[[], Binary]:
    path = _file_of(graph)
    if path is None or graph.is_subgraph or path.suffix == ".ort":
        return lambda: content
    read_model, outputs = binary.file_reader(path.absolute(), "model"), node.outputs

    def read() -> bytes:
        import onnx

        nodes = onnx.load_model_from_string(bytes(read_model())).graph.node
        stored = next(other for other in nodes if tuple(other.output) == outputs)
        return bytes(onnx.helper.get_node_attr_value(stored, "ep_cache_context"))

    return read


def _match(
    node: SourceNode,
    graph: SourceGraph,
    names: Sequence[str],
    tensors: Mapping[str, _native.Tensor],
    side: str,
) -> dict[str, _native.Tensor]:
    """The graph's tensors under the node's names for them.

    Where Qualcomm's provider offloads a Q or DQ node, it names the tensor after the model's own
    input or output, on the far side of that node.
    """
    aliases = {}
    for name in names:
        neighbours = [graph.producers.get(name)] if side == "input" else graph.readers[name]
        for other in neighbours:
            if other and other.op in ("QuantizeLinear", "DequantizeLinear"):
                aliases[(other.inputs if side == "input" else other.outputs)[0]] = name
    aliases |= {name: name for name in names}
    if tensors.keys() <= aliases.keys():
        matched = {aliases[name]: tensor for name, tensor in tensors.items()}
    else:
        # Renamed, as by onnx.compose. Qualcomm's provider goes by their order too.
        is_in_place = all(
            old == new or old not in names for old, new in zip(tensors, names, strict=False)
        )
        fits = is_in_place and len(names) == len(tensors)
        matched = dict(zip(names, tensors.values(), strict=True)) if fits else {}
    if len(matched) != len(tensors) or (side == "output" and len(matched) != len(names)):
        raise InputError(
            f"node '{node.label}' has the {side}s {list(names)}, but its graph has {list(tensors)}"
        )
    return matched


def _port(node: SourceNode, value: Value, tensor: _native.Tensor) -> Port:
    shape = tuple(tensor.shape) if value.static_shape is None else value.static_shape
    label = f"tensor '{value.name}' (of node '{node.label}')"
    if value.dtype is None or prod(shape) != prod(tensor.shape):
        raise InputError(f"{label} is {value.dtype}{list(shape)}, but {tensor.shape} in its graph")
    return Port(shape, value.dtype, label)
