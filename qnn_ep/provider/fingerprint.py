"""A digest of everything that affects a plan."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qnn_ep import _native
from qnn_ep.qnn.tensor import Array
from qnn_ep.source import SourceGraph

_PLAIN = (type(None), bool, int, float, complex, str, bytes, Path, np.dtype, np.generic, range)


class Unstable(Exception):
    """Something cannot be told apart from its other states, so nothing may be cached."""


def fingerprint(*parts: object) -> str:
    digest = _Digest()
    digest.add(parts)
    return digest.hash.hexdigest()


@functools.cache
def package_state() -> str:
    """The version, and the files themselves, which change without it in a checkout."""
    files = [*Path(__file__).parents[1].rglob("*.py"), Path(_native.__file__)]
    return repr((_native.VERSION, sorted(map(file_state, files))))


def file_state(path: str | os.PathLike[str]) -> tuple[int, int]:
    status = Path(path).stat()
    return status.st_size, status.st_mtime_ns


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self._seen: dict[int, object] = {}

    def add(self, item: object) -> None:
        if isinstance(item, _PLAIN):
            self._text(item)
        elif isinstance(item, np.ndarray) and item.dtype != object:
            self._text((item.dtype, item.shape))
            self._bytes(item)
        elif isinstance(item, SourceGraph):
            self._graph(item)
        elif isinstance(item, tuple | list):
            self._text(len(item))
            for element in item:
                self.add(element)
        elif id(item) in self._seen:
            self._text(list(self._seen).index(id(item)))
        else:
            self._seen[id(item)] = item
            self.add(_contents(item))

    def _text(self, item: object) -> None:
        self.hash.update(f"{item!a};".encode())

    def _graph(self, graph: SourceGraph) -> None:
        self._text((graph.inputs, graph.outputs, sorted(graph.opsets.items()), graph.is_subgraph))
        nodes, values = graph.nodes, graph.values.values()
        self._text([(n.op, n.domain, n.version, n.name, n.provider) for n in nodes])
        self._text([(n.inputs, n.outputs, n.implicit_inputs, list(n.attributes)) for n in nodes])
        self._text([(v.name, v.element_type, v.shape, v.data is None) for v in values])
        self.add([attribute for node in nodes for attribute in node.attributes.values()])
        for value in values:
            if value.data is not None:
                self._bytes(np.asarray(value.array))

    def _bytes(self, array: Array) -> None:
        self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _contents(item: Any) -> object:
    """What an object's behaviour depends on. For a function: its code, and all that it names."""
    module = (
        item.__name__ if isinstance(item, types.ModuleType) else getattr(item, "__module__", "")
    )
    is_code = isinstance(item, types.ModuleType | types.FunctionType | type)
    if is_code and _is_installed(module or ""):
        version = getattr(sys.modules.get(module.partition(".")[0]), "__version__", "")
        return module, getattr(item, "__qualname__", ""), str(version)
    if isinstance(item, types.FunctionType):
        named = {n: item.__globals__[n] for n in _names(item.__code__) if n in item.__globals__}
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        return (
            item.__code__,
            item.__defaults__,
            item.__kwdefaults__,
            str(item.__annotations__),
            cells,
            named,
        )
    if isinstance(item, types.CodeType):
        return item.co_code, item.co_consts, item.co_names, item.co_varnames, item.co_argcount
    if isinstance(item, types.ModuleType | type):
        return {
            name: value
            for name, value in vars(item).items()
            if not name.startswith("__") or callable(value)
        }
    if isinstance(item, types.MethodType):
        return item.__func__, item.__self__
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, Mapping):
        return list(item.items())
    if isinstance(item, set | frozenset):
        return sorted(map(fingerprint, item))
    if dataclasses.is_dataclass(item):
        return [type(item), *(getattr(item, field.name) for field in dataclasses.fields(item))]
    try:
        return type(item), pickle.dumps(item)
    except Exception as error:  # Pickling fails in many ways.
        raise Unstable(f"a {type(item).__name__} that a builder uses cannot be compared") from error


def _is_installed(module: str) -> bool:
    """Code that changes only with its version: ours, Python's and numpy's."""
    return module.partition(".")[0] in ("qnn_ep", "numpy", "onnx", *sys.stdlib_module_names)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
