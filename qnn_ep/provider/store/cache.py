"""Keeps plans, with their compiled graphs, in the folder that `cache_dir` names.

An entry is one file: a line with a checksum of the rest, a line of JSON, then context binaries.
It is written atomically, and the self-check appends a line for each note, so processes need no
lock. Anything wrong with it makes it a miss.
"""

from __future__ import annotations

import json
import logging
import os
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qnn_ep._util.files import atomic_write
from qnn_ep._util.spill import mapper
from qnn_ep.backend import binary
from qnn_ep.backend.backend import Backend
from qnn_ep.backend.executable import Binary, OpRecord
from qnn_ep.backend.program import Port, Variant
from qnn_ep.compiler.partition.plan import Partition, Plan, Refusal, RefusedAt
from qnn_ep.compiler.partition.remedies import Repair
from qnn_ep.compiler.registry import Builder
from qnn_ep.errors import InputError, QnnWarning
from qnn_ep.ir.graph import Firing
from qnn_ep.ir.source import SourceGraph
from qnn_ep.options import Trait
from qnn_ep.provider.store.cache_limit import mark_used, tidy
from qnn_ep.provider.store.fingerprint import builder_versions, digest, file_state, package_state

_HEADER = "qnn_ep cache {:08x} {:016x} {:016x}\n"  # The checksum, the JSON's length, and the end.
_HEADER_BYTES = len(_HEADER.format(0, 0, 0))
_ALIGNMENT = 4096
_APPEND = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)  # No O_CREAT: it may be evicted.


class Cache:
    def __init__(self, folder: Path, backend: Backend, user_builders: Sequence[Builder]) -> None:
        self._folder, self._backend, self._builders = folder.absolute(), backend, user_builders

    def plan(self, graph: SourceGraph, context: object, make: Callable[[], Plan]) -> Plan:
        """The stored plan, or else the one that `make` returns. `context` is part of the key."""
        if unversioned := [builder.op for builder in self._builders if builder.version is None]:
            warnings.warn(
                f"cache_dir is not used, since the builder for {unversioned[0]} has no version; "
                "set `function.version`, and change it whenever the builder changes",
                QnnWarning,
                stacklevel=2,
            )
            return make()
        path = self._folder / f"{self._key(graph, context)}.qnn"
        if os.path.exists(path):  # noqa: PTH110 - pathlib raises if the folder is closed to us.
            try:
                return self.stored(path, graph)
            except (InputError, OSError, ValueError, LookupError, TypeError) as error:
                # Only the text is logged. A log handler that kept the exception would keep the
                # file mapped, and Windows could not replace it.
                logging.getLogger("qnn_ep").warning(
                    "rebuilding the cache entry %s: %s", path, str(error)
                )
        plan = make()
        if plan.is_provisional:
            return plan
        try:
            _write(path, plan, graph.model_path)
            tidy(path, self._backend.options.cache_limit_mb << 20)
        except (InputError, OSError) as error:
            warnings.warn(f"cache_dir is not used: {error}", QnnWarning, stacklevel=2)
        return _taking_notes(plan, path)

    def stored(self, entry: Path, graph: SourceGraph) -> Plan:
        plan = self._read(entry, graph)
        mark_used(entry)
        return _taking_notes(plan, entry)

    def _key(self, graph: SourceGraph, context: object) -> str:
        backend = self._backend
        packages = [Path(package.path) for package in backend.options.op_packages]
        return digest(
            graph,
            package_state(),
            backend.library.native.build_id,
            backend.target,
            backend.options.without(Trait.NOT_IN_KEY),
            [file_state(path) for path in packages if path.exists()],
            builder_versions(self._builders),
            context,
        )

    def _read(self, path: Path, graph: SourceGraph) -> Plan:
        read = mapper(path.open("rb"))
        data = read()
        header = bytes(data[:_HEADER_BYTES])
        length, end = _lengths(header)
        if header != _HEADER.format(zlib.crc32(data[_HEADER_BYTES:end]), length, end).encode():
            raise ValueError("wrong checksum")
        notes = _read_notes(bytes(data[end:]))
        index = json.loads(bytes(data[_HEADER_BYTES : _HEADER_BYTES + length]))
        base, nodes = _aligned(_HEADER_BYTES + length), graph.nodes

        def variant(record: Mapping[str, Any]) -> Variant:
            executable = None
            if record["size"]:
                place = slice(base + record["offset"], base + record["offset"] + record["size"])
                loaded = binary.load(self._backend, data[place], lambda: read()[place], str(path))
                ops = tuple(OpRecord(name, op, tuple(origin)) for name, op, origin in record["ops"])
                executable = replace(*loaded.values(), ops=ops, timeout=record["timeout"])
            return Variant(
                executable,
                {name: _read_port(*port) for name, port in record["inputs"].items()},
                {name: _read_port(*port) for name, port in record["outputs"].items()},
                tuple(map(Firing._make, record["trace"])),
                record["unoptimized_because"],
            )

        partitions = tuple(
            Partition(
                p["name"],
                tuple(tuple(nodes[i] for i in unit) for unit in p["units"]),
                tuple(p["inputs"]),
                tuple(p["outputs"]),
                tuple(map(variant, p["variants"])),
                p["is_dynamic"],
                frozenset(p["keyed"]),
                notes[p["name"]],
            )
            for p in index["partitions"]
        )
        refusals = tuple(
            Refusal(nodes[node], RefusedAt(stage), reason, None if cause is None else nodes[cause])
            for node, stage, reason, cause in index["refusals"]
        )
        return Plan(
            graph.without_data(),
            partitions,
            refusals,
            tuple(map(Repair.from_json, index["repairs"])),
        )


def _lengths(header: bytes) -> tuple[int, int]:
    """Of the JSON, and of all that comes before the notes."""
    length, end = (int(field, 16) for field in header.split()[3:])
    return length, end


def notes_in(entry: Path) -> Mapping[str, list[Any]]:
    with entry.open("rb") as file:
        file.seek(_lengths(file.read(_HEADER_BYTES))[1])
        return _read_notes(file.read())


def _taking_notes(plan: Plan, path: Path) -> Plan:
    for partition in plan.partitions:
        partition.add_note = partial(_append_note, path, partition.name)
    return replace(plan, entry=path)


def _note_line(text: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _append_note(path: Path, partition: str, note: object) -> None:
    """If the entry is gone or read-only, the next session checks again."""
    with suppress(OSError), os.fdopen(os.open(path, _APPEND), "ab", buffering=0) as file:
        file.write(_note_line(json.dumps([partition, note]).encode()))


def _read_notes(data: bytes) -> defaultdict[str, list[Any]]:
    """By partition. A note is any JSON."""
    notes = defaultdict(list)
    for line in data.splitlines(keepends=True):
        text = line.partition(b" ")[2].removesuffix(b"\n")
        if line != _note_line(text):
            raise ValueError("wrong checksum of a note")
        partition, note = json.loads(text)
        notes[partition].append(note)
    return notes


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def _read_port(shape: list[int], dtype: str, label: str, fixed: str | None) -> Port:
    data = None if fixed is None else bytes.fromhex(fixed)
    return Port(tuple(shape), np.dtype(dtype), label, data)


def _port_record(port: Port) -> tuple[Any, ...]:
    return port.shape, port.dtype.name, port.label, None if port.fixed is None else port.fixed.hex()


def _write(path: Path, plan: Plan, model: Path | None) -> None:
    from qnn_ep.provider.store.model_files import weight_sources

    position = {node: index for index, node in enumerate(plan.graph.nodes)}
    chunks: list[Binary] = []

    def variant(stored: Variant) -> dict[str, Any]:
        built = stored.executable
        data, offset = built.read_binary() if built else b"", sum(map(len, chunks))
        chunks.extend((data, bytes(_aligned(len(data)) - len(data))))
        return {
            "offset": offset,
            "size": len(data),
            "timeout": built.timeout if built else 0,
            "ops": [(op.name, op.type, op.origin) for op in built.ops] if built else [],
            "inputs": {name: _port_record(port) for name, port in stored.inputs.items()},
            "outputs": {name: _port_record(port) for name, port in stored.outputs.items()},
            "trace": stored.trace,
            "unoptimized_because": stored.unoptimized_because,
        }

    index = {
        "partitions": [
            {
                "name": p.name,
                "units": [[position[node] for node in unit] for unit in p.units],
                "inputs": p.inputs,
                "outputs": p.outputs,
                "variants": list(map(variant, p.variants)),
                "is_dynamic": p.is_dynamic,
                "keyed": sorted(p.keyed),
            }
            for p in plan.partitions
        ],
        "repairs": plan.repairs,
        "refusals": [
            (position[r.node], r.stage, r.reason, position[r.cause] if r.cause else None)
            for r in plan.refusals
        ],
    }
    text = json.dumps(index).encode()
    chunks.insert(0, text.ljust(_aligned(_HEADER_BYTES + len(text)) - _HEADER_BYTES))
    checksum = 0
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    with atomic_write(path, weight_sources(model)) as partial, partial.open("wb") as file:
        file.write(
            _HEADER.format(checksum, len(text), _HEADER_BYTES + sum(map(len, chunks))).encode()
        )
        file.writelines(chunks)
