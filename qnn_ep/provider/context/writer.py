"""Writes partitions as EPContext nodes, in the form that Qualcomm's provider loads."""

from __future__ import annotations

import json
import threading
import warnings
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from qnn_ep import _native
from qnn_ep._util.files import Sources, atomic_write
from qnn_ep.backend.backend import Backend
from qnn_ep.compiler.partition.plan import Partition
from qnn_ep.errors import InputError, QnnWarning
from qnn_ep.provider.config import SessionConfig
from qnn_ep.provider.context.reader import NOTES_KEY, SOURCE
from qnn_ep.provider.store.model_files import weight_sources

FORMAT_VERSION = 1
_MAX_EMBEDDED_BYTES = 2**31 - 2**20  # Protobuf's limit, less room for the rest of the model.


class ContextNode(NamedTuple):
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, int | bytes]


@dataclass
class _Group:
    """The one context that a run of sessions with `ep.share_ep_contexts` compiles into."""

    context: _native.Context
    path: Path
    graphs: set[str] = field(default_factory=set)
    members: set[Path] = field(default_factory=set)  # Where each would have put its own binary.
    sources: list[Path | None] = field(default_factory=list)

    def write(self) -> None:
        _write(self.path, self.context.binary(), self.sources)


_group: _Group | None = None
_group_lock = threading.Lock()


class ContextWriter:
    def __init__(self, backend: Backend, config: SessionConfig) -> None:
        if config.shares_contexts and config.embeds_context:
            raise InputError(
                "ep.share_ep_contexts needs the binary beside the models, not embedded"
            )
        self._backend, self._config = backend, config
        self._written = self._embedded_bytes = 0
        self._group: _Group | None = None

    def write(self, partition: Partition, name: str, model_path: Path | None) -> ContextNode:
        """`name` is the fused node's, by which ONNX Runtime pairs the two."""
        executable = partition.variants[0].executable
        assert executable, "a portable partition has a graph"
        notes: dict[str, Any] = {"format": FORMAT_VERSION, "soc_model": self._backend.target.soc}
        if vtcm_mb := self._backend.target.known_vtcm_mb:
            notes["vtcm_mb"] = vtcm_mb
        attributes: dict[str, int | bytes] = {
            "source": SOURCE.encode(),
            "partition_name": executable.name.encode(),
            "ep_sdk_version": self._backend.library.native.build_id.encode(),
            "embed_mode": int(self._config.embeds_context),
        }
        if self._config.shares_contexts:
            attributes |= self._join_group(partition, name, model_path)
        else:
            data = bytes(executable.read_binary())
            notes |= {"size": len(data), "crc32": zlib.crc32(data)}
            attributes |= {"main_context": 1, "ep_cache_context": self._store(data, model_path)}
            if self._backend.options.enable_htp_spill_fill_buffer:
                attributes["max_size"] = self._backend.spill_fill_bytes(data)
        attributes["notes"] = json.dumps({NOTES_KEY: notes}).encode()
        self._written += 1
        return ContextNode(name, list(executable.inputs), list(executable.outputs), attributes)

    def finish(self) -> None:
        """The last session of a group writes the group's binary."""
        global _group
        with _group_lock:
            if self._config.shares_contexts and self._config.stops_sharing:
                self._group, _group = self._group or _group, None
                if self._group:
                    self._group.write()

    def _store(self, data: bytes, model_path: Path | None) -> bytes:
        if self._config.embeds_context:
            self._embedded_bytes += len(data)
            if self._embedded_bytes > _MAX_EMBEDDED_BYTES:
                raise InputError("an ONNX file cannot embed 2 GB; keep the binary beside the model")
            return data
        path = self._binary_path(model_path)
        _write(path, data, _sources(model_path))
        return path.name.encode(errors="surrogateescape")

    def _join_group(
        self, partition: Partition, name: str, model_path: Path | None
    ) -> dict[str, int | bytes]:
        global _group
        graph, path = partition.variants[0].graph, self._binary_path(model_path).absolute()
        assert graph, "the planner keeps the graphs of a session that shares contexts"
        with _group_lock, self._backend.selected():
            if not self._group:
                if _group and (path.parent != _group.path.parent or path in _group.members):
                    _end_unfinished(_group, path)
                    _group = None
                _group = _group or _Group(self._backend.new_context(shares_weights=True), path)
                _group.members.add(path)
                _group.sources += _sources(model_path)
            group = self._group = self._group or _group
            assert group
            name = _unused_name(group, name)
            try:
                self._backend.compile(graph, name, group.context)
            except BaseException:
                _group = None  # A failed graph stays in its context, and spoils it.
                raise
        if self._written:
            return {"partition_name": name.encode(), "main_context": 0}
        return {
            "partition_name": name.encode(),
            "main_context": 1,
            "ep_cache_context": group.path.name.encode(),
        }

    def _binary_path(self, model_path: Path | None) -> Path:
        model = self._config.compiled_model_path(model_path)
        if model is None:
            raise InputError("set ep.context_file_path, or embed the binary: the model has no path")
        number = f"_{self._written}" if self._written else ""
        return model.with_name(f"{model.stem}_qnn{number}.bin")


def _unused_name(group: _Group, name: str) -> str:
    """ONNX Runtime names a node after its model's path, so one model can come with a name twice."""
    if name in group.graphs:
        name = f"{name}_{len(group.graphs)}"
        warnings.warn(
            f"one model is compiled twice into '{group.path}'. Qualcomm's provider would take the "
            "first graph for both; for that provider, compile copies that have other file names",
            QnnWarning,
            stacklevel=2,
        )
    group.graphs.add(name)
    return name


def _end_unfinished(group: _Group, newcomer: Path) -> None:
    """A group whose last session failed or never came. Its models so far get their binary."""
    warnings.warn(
        f"the models that share '{group.path}' never had ep.stop_share_ep_contexts; that group "
        f"ends here, and a new one begins with '{newcomer}'. Models that share lie in one folder",
        QnnWarning,
        stacklevel=2,
    )
    if group.path.parent.is_dir():
        group.write()


def _sources(model: Path | None) -> Sources:
    """A model in memory says nothing of who may read it, and this file is made to be shipped."""
    return weight_sources(model) if model else ()


def _write(path: Path, data: bytes, sources: Sources) -> None:
    with atomic_write(path, sources) as partial:
        partial.write_bytes(data)
