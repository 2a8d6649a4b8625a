"""A digest of everything that affects a plan."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from qnn_ep import _native
from qnn_ep.compiler.registry import Builder
from qnn_ep.ir.source import SourceGraph


def digest(*items: object) -> str:
    """Of graphs with their weights, and of settings whose `repr` shows all of them."""
    hasher = hashlib.sha256()
    for item in items:
        for chunk in _chunks(item):
            hasher.update(chunk)
    return hasher.hexdigest()


def builder_versions(builders: Iterable[Builder]) -> list[tuple[object, ...]]:
    return [(b.op, b.domain, b.since, b.quantized, b.version) for b in builders]


@functools.cache
def package_state() -> str:
    """The version, and the files themselves, which change without it in a checkout."""
    files = [*Path(__file__).parents[2].rglob("*.py"), Path(_native.__file__)]
    return repr((_native.VERSION, sorted(map(file_state, files))))


def file_state(path: str | os.PathLike[str]) -> tuple[int, int]:
    status = Path(path).stat()
    return status.st_size, status.st_mtime_ns


def _chunks(item: object) -> Iterator[bytes | memoryview]:
    """Of a graph, an array, or an attribute of any other kind."""
    if isinstance(item, SourceGraph):
        nodes, values = item.nodes, item.values.values()
        yield from _chunks(
            (item.inputs, item.outputs, sorted(item.opsets.items()), item.is_subgraph)
        )
        yield from _chunks([(n.op, n.domain, n.version, n.name, n.provider) for n in nodes])
        yield from _chunks([(n.inputs, n.outputs, n.implicit_inputs, *n.attributes) for n in nodes])
        yield from _chunks([(v.name, v.element_type, v.shape, v.data is None) for v in values])
        yield from _chunks(sorted(item.replaced))
        if item.cut_from:  # What reads a partition's outputs has a say in how it is lowered.
            yield from _chunks([(n.op, n.inputs, n.outputs) for n in item.cut_from.nodes])
        for node in nodes:
            for attribute in node.attributes.values():
                yield from _chunks(attribute)
        for value in values:
            if value.data is not None:
                yield from _chunks(value.array)
    elif isinstance(item, np.ndarray | memoryview):
        array = np.asarray(item)
        yield from _chunks((array.dtype.str, array.shape))
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    else:
        yield f"{item!a};".encode()
